import numpy as np
import pytest

import tensmith
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import onnxruntime_outputs, random

BATCH, TOKENS, HEADS, DEPTH, HELD = 2, 5, 3, 8, 2
WIDTH = HEADS * DEPTH


def masks(keys):
    ones = np.ones((BATCH, keys), np.int32)
    ones[1, ::2] = 0
    return (
        np.int32([keys, 3]),
        np.int32([keys - 1, 4, 0, 2]),
        ones,
        random(BATCH, TOKENS, keys, dtype=bool).astype(np.int32) | ones[:, None],
    )


def projection(width=3 * WIDTH):
    return Fed(random(BATCH, TOKENS, 7), 0, 1), random(7, width) / 2, random(width)


def test_attention():
    nodes, past = Nodes(), Fed(random(2, BATCH, HEADS, HELD, DEPTH), 1, 3)
    for mask in masks(TOKENS):
        nodes.add("Attention", *projection(), Fed(mask, 0), num_heads=HEADS)
    bias = Fed(random(1, HEADS, TOKENS, TOKENS))
    options = {"num_heads": HEADS, "unidirectional": 1, "scale": 0.2, "mask_filter_value": -2.0}
    nodes.add("Attention", *projection(), Fed(masks(HELD + TOKENS)[2]), past, outputs=2, **options)
    nodes.add("Attention", *projection(), Fed(masks(TOKENS)[0]), None, bias, **options)
    nodes.add("Attention", *projection(2 * WIDTH + 15), num_heads=HEADS, qkv_hidden_sizes=[WIDTH, WIDTH, 15])
    nodes.add("Attention", *projection(), Fed(np.int32([0, 0])), num_heads=HEADS, mask_filter_value=-3e38)
    nodes.check()


def test_what_only_the_gpu_kernel_of_attention_takes():
    """A buffer for the past, a mask for the longest sequence and rotation, against the operators that they replace."""
    x, weights, bias = projection()
    room, total = 9, HELD + TOKENS
    buffer, mask = random(2, BATCH, HEADS, room, DEPTH), np.tril(np.ones((BATCH, 1, room, room), np.int32))
    plain, angles = Nodes(), np.arange(room)[:, None] * 10000.0 ** -(np.arange(2) / 2)
    q, k, v = np.split(x.array @ weights + bias, 3, axis=2)
    tables, part = (
        (np.float32(np.cos(angles)), np.float32(np.sin(angles))),
        {"rotary_embedding_dim": 4, "num_heads": HEADS},
    )
    q, k = (plain.add("RotaryEmbedding", Fed(a), [HELD], *tables, shown=False, **part) for a in (q, k))
    plain.add(
        "MultiHeadAttention",
        q,
        k,
        v,
        None,
        None,
        None,
        *buffer[..., :HELD, :],
        outputs=3,
        num_heads=HEADS,
        unidirectional=1,
    )
    y, *present = onnxruntime_outputs(plain.model, plain.feeds)
    nodes, expected = Nodes(), buffer.copy()
    expected[..., :total, :] = present
    inputs = x, weights, bias, Fed(mask), Fed(buffer), None, Fed(np.int32([HELD]))
    nodes.add("Attention", *inputs, outputs=2, do_rotary=1, past_present_share_buffer=1, **part)
    nodes.check(expected=[y, expected])


def test_multi_head_attention():
    nodes, keys = Nodes(), 7
    q, k, v = Fed(random(BATCH, TOKENS, WIDTH), 0, 1), Fed(random(BATCH, keys, WIDTH)), Fed(random(BATCH, keys, 15))
    for mask in (masks(keys)[0], np.int32([keys, 3, 0, 5, 10, 0, 7, 10]), *masks(keys)[2:]):
        nodes.add("MultiHeadAttention", q, k, v, random(2 * WIDTH + 15), Fed(mask), num_heads=HEADS)
    cached = [Fed(random(BATCH, HEADS, keys, DEPTH, seed=seed)) for seed in (0, 1)]
    nodes.add("MultiHeadAttention", q, *cached, random(3 * WIDTH), num_heads=HEADS, scale=0.3)
    new, bias = [Fed(random(BATCH, TOKENS, WIDTH, seed=seed)) for seed in (1, 2)], Fed(random(BATCH, 1, TOKENS, 12))
    nodes.add("MultiHeadAttention", q, *new, None, None, bias, *cached, outputs=4, num_heads=HEADS, unidirectional=1)
    nodes.add("MultiHeadAttention", q, *new, outputs=3, num_heads=HEADS, unidirectional=1)
    nodes.add("MultiHeadAttention", Fed(random(BATCH, 1, WIDTH), 1), k, k, num_heads=HEADS, unidirectional=1)
    nodes.check()


def test_packed_layouts_give_what_separate_tensors_do():
    packed, plain, nodes = random(BATCH, TOKENS, HEADS, 3, DEPTH), Nodes(), Nodes()
    q, k, v = (Fed(packed[:, :, :, n].reshape(BATCH, TOKENS, WIDTH)) for n in range(3))
    plain.add("MultiHeadAttention", q, k, v, num_heads=HEADS)
    nodes.add("MultiHeadAttention", Fed(packed), num_heads=HEADS)
    nodes.add("MultiHeadAttention", q, Fed(packed[:, :, :, 1:]), num_heads=HEADS)
    nodes.check(expected=onnxruntime_outputs(plain.model, plain.feeds) * 2)


def test_decoding_into_a_buffer_with_beams():
    nodes, rows, room, held = Nodes(), 4, 9, 4
    q, k, v = (Fed(random(rows, 1, WIDTH, seed=seed)) for seed in range(3))
    cache = [Fed(random(rows, HEADS, room, DEPTH, seed=seed)) for seed in (0, 1)]
    count, sources = nodes.name(Fed(np.int32([held]))), Fed(random(2, 2, room, dtype=bool).astype(np.int32))
    mask, bias = Fed(np.int32([[1, 0, 1, 1, 1]] * rows)), Fed(random(1, HEADS, 1, held + 1))
    shared = {"num_heads": HEADS, "past_present_share_buffer": 1, "outputs": 3}
    op = "DecoderMaskedMultiHeadAttention"
    nodes.add(op, q, k, v, mask, bias, *cache, count, None, None, random(3 * WIDTH), **shared)
    nodes.add(op, q, k, v, None, None, *cache, count, np.int32([2]), sources, **shared)
    nodes.add(op, q, *cache, outputs=(True, False, False, True), num_heads=HEADS, output_qk=1)
    compiled = nodes.check()
    with pytest.raises(tensmith.InputError, match="9 past tokens and 1 new ones do not fit"):
        compiled.run(nodes.feeds | {count: np.int32([room])})


def test_embedding_layer():
    nodes = Nodes()
    ids, segments = (
        nodes.name(Fed(random(BATCH, TOKENS, dtype=kind).astype(np.int32), 0, 1)) for kind in (np.uint8, bool)
    )
    words, places, kinds, norm = random(10, 13), random(6, 13), random(2, 13), (random(13), random(13, seed=1))
    op = "EmbedLayerNormalization"
    nodes.add(op, ids, segments, words, places, kinds, *norm, Fed(masks(TOKENS)[2]), outputs=3, epsilon=0.1)
    nodes.add(op, ids, None, words, places, None, *norm, None, Fed(np.int32([[5, 0, 1, 1, 2]])), outputs=2)
    compiled = nodes.check()
    with pytest.raises(tensmith.InputError, match="index -1 is out of range"):
        compiled.run(nodes.feeds | {ids: np.full((BATCH, TOKENS), -1, np.int32)})


def test_multimodal_rotary_embedding():
    nodes, ids = Nodes(), Fed(random(3, BATCH, TOKENS, dtype=np.uint8).astype(np.int64))
    tables = random(10, 6), random(10, 6, seed=1)
    nodes.add(
        "MRotaryEmbedding",
        Fed(random(BATCH, TOKENS, 24), 0, 1),
        ids,
        *tables,
        mrope_section=[1, 3, 2],
        scale=2.0,
        num_heads=2,
    )
    part = {"rotary_embedding_dim": 12, "num_heads": 2, "interleaved": 1, "mrope_layout": 1}
    nodes.add("MRotaryEmbedding", Fed(random(BATCH, 2, TOKENS, 16)), ids, *tables, mrope_section=[3, 2, 1], **part)
    nodes.check()
