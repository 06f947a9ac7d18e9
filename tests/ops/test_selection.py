import numpy as np
import onnx
import pytest

import tensmith
from tests.support import assert_same, check, one_node, parse, random


@pytest.mark.parametrize("dtype", ["float", "double", "int64", "int32", "float16"])
def test_top_k_keeps_ties_in_order(dtype):
    model = parse(
        f"""g (int64[A, B] n, int64[1] k) => (a, i, b, j, c, m) {{
            x = Cast <to = {getattr(onnx.TensorProto, dtype.upper())}> (n)
            a, i = TopK(x, k)  b, j = TopK <largest = 0> (x, k)  c, m = TopK <axis = 0> (x, two) }}""",
        two=[2],
    )
    rising, wide = np.arange(600).reshape(2, -1), (random(70, 131) * 300).astype(np.int64)
    cases = [(random(3, 67, dtype=np.int64), k) for k in (0, 1, 7, 67)] + [(rising, 33), (-rising, 33), (wide, 5)]
    check(model, *({"n": n, "k": np.array([k])} for n, k in cases), rtol=0, atol=0)


@pytest.mark.parametrize(
    "row",
    [
        np.float32([0, np.inf, -0.0, np.nan, -np.inf, 1e-45, 0, -1e-45] * 9),
        np.int64([-(2**63), 2**63 - 1, 0, -1, 2**63 - 2] * 9),
        np.uint8([255, 0, 128, 127] * 19),
        np.int8([-128, 0, 127, -1] * 19),
    ],
)
def test_top_k_orders_extreme_values(row):
    ranks = np.unique(row, return_inverse=True)[1]  # NaN is the largest, and the two zeros are one.
    for largest in (0, 1):
        model, feeds = one_node("TopK", [row, [30]], outputs=2, largest=largest)
        order = np.argsort(-ranks if largest else ranks, kind="stable")[:30]
        check(model, feeds, oracle=lambda *_, order=order: [row[order], order], rtol=0, atol=0)


def test_top_k_refuses_a_count_out_of_range():
    compiled = tensmith.compile(one_node("TopK", [random(5), [3]], fed=2, dynamic=(0,), outputs=2)[0])
    for k in (6, -1, 2**62):
        with pytest.raises(tensmith.InputError, match=f'node "node": k is {k}, but the axis has 5'):
            compiled(random(5), np.array([k]))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    nms = f"NonMaxSuppression <center_point_box = {centred}>"
    model = parse(
        f"""g (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] most, float[1] overlap) => (a, b, c, d) {{
            a = {nms}(boxes, scores)  b = {nms}(boxes, scores, four)
            c = {nms}(boxes, scores, most, overlap, least)  d = {nms}(boxes, scores, all, overlap) }}""",
        four=[4],
        all=[2**31 - 1],
        least=np.float32([0.25]),
    )

    def feeds(batch, classes, count, most, overlap):
        # Quarters give ties in score, boxes without area, and overlaps that equal the threshold.
        boxes, scores = (np.round(random(*shape) * 4) / 4 for shape in [(batch, count, 4), (batch, classes, count)])
        return {"boxes": boxes, "scores": scores, "most": np.array([most]), "overlap": np.float32([overlap])}

    cases = [(2, 3, 101, 500, 0.25), (1, 1, 1, 1, 0.5), (1, 2, 0, 3, 0.5), (3, 1, 331, 9, 0), (1, 2, 64, -1, 1)]
    check(model, *(feeds(*case) for case in cases))


def test_boxes_must_go_with_their_scores():
    compiled = tensmith.compile(one_node("NonMaxSuppression", [random(1, 5, 4), random(1, 2, 5), [3]], fed=2)[0])
    for boxes in (random(1, 4, 4), random(2, 5, 4), random(1, 5, 3)):
        with pytest.raises(tensmith.InputError, match="must be equal"):
            compiled(boxes, random(1, 2, 5))


SIZED_BY_VALUES = """g (float[N, M, 3] x, bool[K] keep) => (y, flat, last, places, none) {
    rows = Compress <axis = 0> (x, keep)  y = MatMul(rows, w)
    flat = Compress(x, keep)  last = Compress <axis = -1> (x, ends)
    r = Relu(x)  places = NonZero(r)  none = NonZero(keep) }"""


@pytest.mark.parametrize("options", [{}, {"memory_limit": 1 << 24}, {"arithmetic": "plain"}])
def test_kernels_follow_a_size_that_depends_on_values(options):
    model = parse(SIZED_BY_VALUES, w=random(3, 4), ends=[True, False, True])
    cases = [(7, 7, 3), (7, 5, 0), (67, 67, 67), (1, 1, 1)]
    check(model, *({"x": random(n, 5, 3), "keep": np.arange(k) < true} for n, k, true in cases), **options)


def test_non_zero_of_odd_values_and_shapes():
    compiled = tensmith.compile(
        parse("g (float[N] x, float s) => (y, z) { y = NonZero(x) z = NonZero(s) }"), strict=True
    )
    y, z = compiled(np.float32([-0.0, np.nan, 0, 1e-45, np.inf]), np.float32(2))
    assert_same(y, [[1, 3, 4]])
    assert [v.shape for v in (z, *compiled(random(0), np.float32(0)))] == [(0, 1), (1, 0), (0, 0)]
