import numpy as np
import pytest

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import Source
from tests.frontend.read.contributed.nodes import Fed, Nodes
from tests.support import assert_same, onnxruntime_outputs, random

HEADS, SHARED, DEPTH = 4, 2, 32
COS, SIN = (wave(random(20, DEPTH // 2)) for wave in (np.cos, np.sin))


def add_attention(nodes, lengths, tokens, held, total=None, packed=False, extra=(), outputs=3, **attributes):
    batch = len(lengths)
    q, k, v = (random(batch, tokens, n * DEPTH, seed=seed) for seed, n in enumerate((HEADS, SHARED, SHARED)))
    new = [Fed(np.concatenate([q, k, v], 2)), None, None] if packed else map(Fed, (q, k, v))
    past = (None if held is None else Fed(random(batch, SHARED, held, DEPTH, seed=seed)) for seed in (0, 1))
    counts = Fed(np.int32(lengths) - 1), np.int32(total or max(lengths))
    heads = {"num_heads": HEADS, "kv_num_heads": SHARED}
    nodes.add("GroupQueryAttention", *new, *past, *counts, *extra, outputs=outputs, **heads, **attributes)


@pytest.mark.parametrize(
    ("lengths", "tokens", "held"),
    [([5, 2], 5, None), ([8], 3, 5), ([7, 3, 5], 1, 6), ([7, 4], 1, 11)],
    ids=["padded prompt", "more tokens", "ragged step", "long buffer"],
)
def test_every_attribute_and_input(lengths, tokens, held):
    nodes, batch, total = Nodes(), len(lengths), max(lengths)
    ids = Fed(random(batch, tokens, dtype=np.uint8).astype(np.int64))
    bias, sinks = Fed(random(1, HEADS, tokens, total)), random(HEADS)
    for options in (
        {"packed": True, "extra": (COS, SIN), "do_rotary": 1, "local_window_size": 3},
        {"extra": (COS[:, :8], SIN[:, :8], ids, bias), "do_rotary": 1, "rotary_interleaved": 1, "scale": 0.3},
        {"softcap": 1.5, "smooth_softmax": 1, "outputs": 4, "qk_output": 1},
        {"extra": (None, None, None, bias, sinks), "outputs": 4, "qk_output": 2},
        {"causal": 0},
    ):
        add_attention(nodes, lengths, tokens, held, **options)
    nodes.check()


def decoder():
    """As ONNX Runtime's builder writes it, with the lengths taken from a mask."""
    nodes = Nodes()
    x, mask = nodes.name(Fed(random(1, 1, 8 * DEPTH), 0, 1)), nodes.name(Fed(np.ones((1, 1), np.int32), 0, 1))
    past = [nodes.name(Fed(random(1, SHARED, 0, DEPTH), 0, 2)) for _ in "kv"]
    hidden = {"domain": "", "shown": False}
    last = nodes.add("Sub", nodes.add("ReduceSum", mask, [1], keepdims=0, **hidden), np.int32([1]), **hidden)
    total = nodes.add("Cast", nodes.add("Gather", nodes.add("Shape", mask, **hidden), 1, **hidden), to=6, **hidden)
    inputs = x, None, None, *past, last, total, COS, SIN
    nodes.add("GroupQueryAttention", *inputs, outputs=3, num_heads=HEADS, kv_num_heads=SHARED, do_rotary=1)
    return nodes


def step(lengths, tokens, held, total):
    mask = (np.arange(total) < np.int32(lengths)[:, None]).astype(np.int32)
    past = (random(len(lengths), SHARED, held, DEPTH, seed=seed) for seed in (0, 1))
    return dict(zip(("x0", "x1", "x2", "x3"), (random(len(lengths), tokens, 8 * DEPTH), mask, *past), strict=True))


def test_the_usual_step_appends_to_the_cache_in_one_call():
    nodes = decoder()
    graph = import_graph(Source(nodes.model))
    (attention,) = (node for node in graph.nodes if node.op == "FusedAttention")
    assert tuple(attention.inputs[1:3]) == graph.outputs[1:]
    assert [(v.node.op, v.node.inputs[0].name) for v in graph.outputs[1:]] == [("Concat", "x2"), ("Concat", "x3")]
    assert not any(definition.from_elements for definition in graph.definitions)


def test_unusual_steps_get_programs_of_their_own(tmp_path):
    nodes = decoder()
    usual = step([6], 6, 0, 6), step([4], 6, 0, 6), step([7], 1, 6, 7), step([9], 3, 6, 9)
    unusual = step([5], 1, 6, 7), step([7, 2], 1, 6, 7), step([4], 1, 11, 11), step([6], 2, 11, 6), step([3], 3, 11, 3)
    nodes.check(*usual, *unusual, *usual)
    tensmith.compile(nodes.model).save(tmp_path / "decoder.tsm")
    built = tensmith.load(tmp_path / "decoder.tsm")
    for feeds in (usual[2], *unusual):
        for actual, expected in zip(built.run(feeds).values(), onnxruntime_outputs(nodes.model, feeds), strict=True):
            assert_same(actual, expected)
    for feeds in (step([0], 1, 6, 7), step([9], 1, 6, 9), step([21], 1, 20, 21)):
        with pytest.raises(tensmith.InputError, match="GroupQueryAttention"):
            built.run(feeds)


def test_rotary_embedding():
    nodes, ids = Nodes(), Fed(random(2, 5, dtype=np.uint8).astype(np.int64))
    for positions in (ids, Fed([3])):
        for x in (Fed(random(2, 5, 3 * DEPTH), 0, 1), Fed(random(2, 3, 5, DEPTH))):
            nodes.add("RotaryEmbedding", x, positions, COS, SIN, scale=2.0)
            part = {"rotary_embedding_dim": 12, "num_heads": 3, "interleaved": 1}
            nodes.add("RotaryEmbedding", x, positions, COS[:, :6], SIN[:, :6], **part)
            nodes.add("RotaryEmbedding", x, positions, COS, SIN, **part)
    nodes.check()


def test_a_sliding_cache_keeps_only_the_latest_tokens():
    nodes = Nodes()
    for total, tokens, room in ((2, 2, 5), (7, 7, 3), (9, 2, 5), (11, 1, 3)):
        extra = COS, SIN, None, Fed(random(1, HEADS, tokens, total))
        add_attention(
            nodes, [total], tokens, room, extra=extra, do_rotary=1, sliding_window_cache=1, local_window_size=3
        )
    add_attention(nodes, [2, 10], 1, 5, sliding_window_cache=1, local_window_size=3)
    ours = tensmith.compile(nodes.model, strict=True).run(nodes.feeds).values()
    for actual, expected in zip(ours, onnxruntime_outputs(nodes.model, nodes.feeds), strict=True):
        filled = actual.any(axis=-1)  # The other rows of a cache are unspecified.
        assert filled[..., :2].all()
        assert_same(actual[filled], expected[filled])


def test_chunks_that_are_padded_at_their_ends():
    nodes, counts, lengths = Nodes(), [4, 2], [7, 3]
    add_attention(nodes, lengths, 4, 9, total=9, extra=(COS, SIN, *[None] * 7, Fed(np.int32(counts))), do_rotary=1)
    ours = tensmith.compile(nodes.model, strict=True).run(nodes.feeds).values()
    for actual, expected in zip(ours, onnxruntime_outputs(nodes.model, nodes.feeds), strict=True):
        for row, real in enumerate(counts if actual.ndim == 3 else lengths):
            assert_same(actual[row, ..., :real, :], expected[row, ..., :real, :])


def test_norms_of_queries_and_keys():
    """Only ONNX Runtime's GPU kernel has them, so its CPU gets them as nodes of their own."""
    fused, apart, weights = Nodes(), Nodes(), (random(DEPTH), random(DEPTH, seed=1))
    add_attention(fused, [5], 5, None, extra=(*[None] * 7, *weights), qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    add_attention(apart, [5], 5, None)
    for name, weight, epsilon in zip(("x0", "x1"), weights, (0.5, 0.25), strict=True):
        x = apart.feeds[name].reshape(1, 5, -1, DEPTH)
        apart.feeds[name] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight).reshape(1, 5, -1)
    fused.check(expected=onnxruntime_outputs(apart.model, apart.feeds))


def test_quantized_caches():
    nodes = Nodes()
    for bits, kind, scale in ((8, "PER_TENSOR", [0.02]), (4, "PER_CHANNEL", 0.2 + abs(random(1, SHARED, 1, DEPTH)))):
        past = random(1, SHARED, 4, DEPTH * bits // 8, dtype=np.int8 if bits == 8 else np.uint8) * 13
        new = (Fed(random(1, 2, n * DEPTH, seed=seed)) for seed, n in enumerate((HEADS, SHARED, SHARED)))
        inputs = (
            *new,
            Fed(past),
            Fed(past[:, ::-1]),
            Fed(np.int32([5])),
            np.int32(6),
            *[None] * 5,
            *[np.float32(scale)] * 2,
        )
        style = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
        nodes.add("GroupQueryAttention", *inputs, outputs=3, num_heads=HEADS, kv_num_heads=SHARED, **style)
    nodes.check()


def test_block_sparse_attention():
    """ONNX Runtime runs it only in place, so it is compared with full attention under the same mask."""
    rows, columns = np.int32([[0, 1, 3, 5], [0, 1, 2, 4]]), np.int32([[0, 0, 1, 1, 2], [0, 1, 0, 2, -1]])
    blocks = np.array([[[1, 0, 0], [1, 1, 0], [0, 1, 1]], [[1, 0, 0], [0, 1, 0], [1, 0, 1]]] * 2)
    bias = np.float32(np.where(np.kron(blocks, np.ones((4, 4))), 0, -1e30))[None]
    sparse, dense = Nodes(), Nodes()
    for total, tokens in ((11, 11), (10, 1)):
        add_attention(
            dense, [total], tokens, 12, extra=(COS, SIN, None, bias[..., total - tokens : total, :total]), do_rotary=1
        )
        given = [Fed(dense.feeds[name]) for name in dense.graph.node[-1].input[:5]]
        inputs = *given, rows, columns, np.int32([total]), Fed(np.int32([total])), COS, SIN
        heads = {"num_heads": HEADS, "kv_num_heads": SHARED}
        sparse.add("SparseAttention", *inputs, outputs=3, sparse_block_size=4, do_rotary=1, **heads)
    sparse.check(expected=onnxruntime_outputs(dense.model, dense.feeds))
