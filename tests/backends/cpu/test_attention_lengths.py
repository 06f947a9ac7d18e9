import numpy as np
import pytest

from tests.backends.cpu.harness import assert_computes, compiled, kinds, on_each_instruction_set
from tests.support import check, parse, random


@pytest.mark.parametrize("keys", [1, 2, 4, 17, 18, 20])
def test_a_fixed_number_of_keys_that_leaves_a_short_last_vector(keys):
    model = parse(
        f"""g (float[2, 3, 8] q, float[2, 8, {keys}] k, float[2, {keys}, 8] v) => (float[2, 3, 8] y) {{
            scores = MatMul(q, k)
            weights = Softmax(scores)
            y = MatMul(weights, v) }}"""
    )
    check(model, {"q": random(2, 3, 8), "k": random(2, 8, keys), "v": random(2, keys, 8, seed=1)})


def attention(q, k, v, mask):
    k, v = (np.repeat(x.astype(float), q.shape[1] // k.shape[1], 1) for x in (k, v))
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return np.where(np.isneginf(mask).all(-1, keepdims=True), 0, weights / weights.sum(-1, keepdims=True) @ v)


def masked_attention(isa, heads, groups, depth, width):
    text = f"""g (float[b,{heads},m,{depth}] q, float[b,{groups},n,{depth}] k, float[b,{groups},n,{width}] v,
        float[b,1,m,n] mask) => (y) {{ y = Attention(q, k, v, mask) }}"""
    return compiled(parse(text, opset=23), isa)


def operands(heads, groups, depth, width, queries, keys):
    shapes = {"q": (heads, queries, depth), "k": (groups, keys, depth), "v": (groups, keys, width)}
    return {name: random(2, *shape, seed=ord(name)) for name, shape in shapes.items()}


@on_each_instruction_set
@pytest.mark.parametrize("sizes", [(6, 2, 64, 64), (3, 3, 13, 70), (5, 1, 8, 1)])
def test_a_few_queries_against_a_long_cache(isa, sizes):
    model = masked_attention(isa, *sizes)
    assert "FusedAttention step" in kinds(model)
    for queries, keys in (1, 1), (1, 31), (2, 97), (4, 1543), (1, 2049), (5, 70):
        feeds, mask = operands(*sizes, queries, keys), random(2, 1, queries, keys)
        mask[0, ..., : keys * 2 // 3] = mask[1, 0, 1:2] = -np.inf  # Whole stretches, and a whole row.
        assert_computes(model, feeds | {"mask": mask}, attention(*feeds.values(), mask))


@on_each_instruction_set
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -1e30, -1e25, -1e4])
def test_masked_keys_are_skipped_only_where_that_changes_nothing(isa, masked):
    model, feeds = masked_attention(isa, 4, 2, 16, 24), operands(4, 2, 16, 24, 150, 211)
    gap = np.arange(211) - np.arange(61, 211)[:, None]
    mask = np.where(np.stack([gap <= 0, (gap <= 0) & (gap > -40)])[:, None], 0, masked).astype(np.float32)
    if masked != -1e4:  # There float32 rounds the scores.
        mask[0, 0, 30] = masked
    assert_computes(model, feeds | {"mask": mask}, attention(*feeds.values(), mask))
    feeds["v"][0, 0, 200, 0] = np.nan
    np.testing.assert_array_equal(
        np.isnan(model(*feeds.values(), mask))[0, 0, :30], np.isnan(attention(*feeds.values(), mask))[0, 0, :30]
    )
