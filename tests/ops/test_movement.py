import itertools

import numpy as np
import pytest

from tensmith.errors import InputError, ModelError
from tests.support import check, one_node, parse, random, reference_outputs

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


def sliced(x, start, end, step):
    """Unlike in NumPy, a backward slice that starts before the axis takes its first element."""
    start = max(start + len(x) if start < 0 else start, 0)
    return x[start:end:step]


def test_slices_with_bounds_given_at_run_time_clamp_as_specified():
    model, _ = one_node("Slice", [random(5), ints(0), ints(1), ints(0), ints(1)], fed=5, dynamic=(0,))
    bounds = [LOWEST, -7, -5, -1, 0, 2, 5, 9, HIGHEST]
    cases = itertools.product([0, 1, 5], bounds, bounds, [1, 3, -1, -2, HIGHEST, LOWEST])
    feeds = [{"x0": random(n), "x1": ints(a), "x2": ints(b), "x3": ints(-1), "x4": ints(c)} for n, a, b, c in cases]
    check(model, *feeds, oracle=lambda _, f: [sliced(f["x0"], *(f[name].item() for name in ("x1", "x2", "x4")))])


@pytest.mark.parametrize(
    "bounds", [(1, -1, 1), (-2, HIGHEST, 1), (0, 3, 2), (-1, LOWEST, -1), (3, 0, -2), (2, 100, 3), (-1, HIGHEST, -1)]
)
def test_fixed_slices_of_a_dynamic_axis_are_right_when_it_is_short(bounds):
    start, end, step = bounds
    model, _ = one_node("Slice", [random(5, 2), ints(start), ints(end), ints(0), ints(step)])
    check(model, *({"x0": random(n, 3)} for n in (19, 4, 2, 1, 0)), oracle=lambda _, f: [sliced(f["x0"], *bounds)])


@pytest.mark.parametrize(
    ("op", "shape", "choices"),
    [
        ("Reshape", (2, 3, 4), [(4, 6), (0, -1), (-1, 1), (24, 1)]),
        ("Squeeze", (1, 3, 1, 1), [(0, 2), (-1, 0), (3, 2)]),
        ("Unsqueeze", (3, 5), [(0, 1), (3, 1), (-1, -2)]),
        ("Expand", (3, 1), [(2, 1, 7), (1, 3, 1), (1, 1, 0)]),
        ("Tile", (3, 2), [(1, 1), (2, 9), (0, 3)]),
        ("Pad", (3, 2), [(1, 2, 0, 9), (-1, 0, 1, -1)]),
        ("CenterCropPad", (5, 4), [(2, 7), (8, 1)]),
    ],
)
def test_parameters_given_at_run_time_need_no_fallback(op, shape, choices):
    model, feeds = one_node(op, [random(*shape), ints(*choices[0])], fed=2, dynamic=(0,))
    check(model, *(feeds | {"x1": ints(*choice)} for choice in choices))


@pytest.mark.parametrize(
    ("op", "good", "bad", "message"),
    [
        ("Reshape", (3, 2), (4, 2), "6 elements cannot be reshaped"),
        ("Reshape", (3, 2), (-2, -3), "negative"),
        ("Reshape", (3, 2), (-1, -1), "only one"),
        ("Expand", (2, 3), (-2, 3), "negative"),
        ("Tile", (1, 2), (-1, -1), "cannot repeat"),
        ("Unsqueeze", (0, 1), (1, 1), "twice"),
        ("Unsqueeze", (0, 1), (0, 4), "axis 4 is out of range"),
        ("Pad", (0, 0, 0, 1), (-2, 0, -1, 0), "cropping"),
    ],
)
def test_a_bad_parameter_names_the_node_and_leaves_the_model_usable(op, good, bad, message):
    model, feeds = one_node(op, [random(2, 3), ints(*good)], fed=2, dynamic=False)
    compiled = check(model, feeds)
    with pytest.raises(InputError, match=f"node.*{message}"):
        compiled.run(feeds | {"x1": ints(*bad)})
    assert compiled.run(feeds)["y0"].size >= 6


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_crops_first_and_may_be_wider_than_the_axis(mode):
    model, _ = one_node("Pad", [random(2, 3, 4), ints(7, -1, 2, 3), None, ints(-1, 1)], mode=mode)

    def padded(_, feeds):
        return [np.pad(feeds["x0"][:, 1:], [(0, 0), (0, 3), (7, 2)], mode)]

    check(model, {"x0": random(2, 4, 19)}, {"x0": random(1, 2, 1)}, {"x0": random(1, 3, 3)}, oracle=padded)


def test_an_uneven_split_leaves_the_last_part_short():
    model, _ = one_node("Split", [random(2, 9)], outputs=3, axis=-1, num_outputs=3)
    check(model, *({"x0": random(2, n)} for n in (9, 11, 7)))


def test_squeeze_without_axes_follows_the_sizes_of_each_call():
    model, _ = one_node("Squeeze", [random(2, 3)])
    check(model, *({"x0": random(*shape)} for shape in [(2, 3), (1, 3), (1, 1), (4, 5)]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_ranges_run_in_both_directions_or_not_at_all(dtype):
    model, _ = one_node("Range", [dtype(0)] * 3, fed=3)
    triples = [(0, 10, 3), (10, -4.5, -1.5), (3, 3, 1), (5, 0, 2)]
    check(model, *({f"x{n}": np.array(v).astype(dtype) for n, v in enumerate(triple)} for triple in triples))


@pytest.mark.parametrize(("op", "mode"), list(itertools.product(["DepthToSpace", "SpaceToDepth"], ["DCR", "CRD"])))
def test_blocks_move_between_depth_and_space(op, mode):
    model, feeds = one_node(op, [random(2, 18, 3, 6)], blocksize=3, mode=mode, opset=28)
    check(model, feeds, {"x0": random(1, 9, 6, 21)}, oracle=reference_outputs)


def test_triangles_and_identity_matrices_follow_a_dynamic_shape():
    text = """g (float[n, m] x, int64 k) => (a, b, c) {
        a = Trilu(x, k)
        b = Trilu<upper=0>(x, k)
        c = EyeLike<k=-1, dtype=7>(x)
    }"""
    check(parse(text), *({"x": random(*shape), "k": np.array(k)} for shape, k in [((4, 19), 2), ((5, 1), -1)]))


def test_a_range_that_never_ends_is_refused():
    model, feeds = one_node("Range", [np.float32(0), np.float32(2), np.float32(0.5)], fed=3)
    compiled = check(model, feeds)
    for endless in ({"x2": np.array(0, np.float32)}, {"x1": np.array(np.inf, np.float32)}):
        with pytest.raises(InputError, match="not finite"):
            compiled.run(feeds | endless)


@pytest.mark.parametrize("axis", [-3, 3])
def test_flatten_refuses_an_axis_that_the_tensor_lacks(axis):
    with pytest.raises(ModelError, match=f"axis {axis} is out of range"):
        check(one_node("Flatten", [random(2, 3)], axis=axis)[0])
