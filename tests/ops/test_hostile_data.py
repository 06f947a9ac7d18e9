"""Operators on data that a careless formula gets wrong, on the CPU and in Triton's interpreter."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tensmith
from tests.support import assert_same, one_node, random, reference_outputs

F = np.float32
NO_DATA = (np.nan, np.inf, -9999999)


@pytest.fixture(params=["cpu", "triton-interpreter"])
def compiled(request):
    if request.param != "cpu":
        pytest.importorskip("triton")

    def function(op, *inputs, **attributes):
        model, _ = one_node(op, inputs, dynamic=False, **attributes)
        return tensmith.compile(model, device=request.param, strict=True)

    return function


def standardized(x, axes, epsilon):
    centred = x - x.mean(axes, float, keepdims=True)
    return (centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)).astype(F)


@pytest.mark.parametrize(
    ("op", "parameters", "attributes", "axes", "epsilon"),
    [
        ("MeanVarianceNormalization", 0, {}, (0, 2, 3), 1e-18),
        ("MeanVarianceNormalization", 0, {"axes": [-1]}, (3,), 1e-18),
        ("LayerNormalization", 37, {}, (3,), 1e-5),
        ("InstanceNormalization", 3, {}, (2, 3), 1e-5),
        ("GroupNormalization", 3, {"num_groups": 3}, (2, 3), 1e-5),
    ],
)
def test_norms_lose_nothing_to_a_large_offset_or_a_blank_channel(compiled, op, parameters, attributes, axes, epsilon):
    x = 25000 + random(2, 3, 29, 37)
    x[:, 1] = 12345.678
    affine = (np.ones(parameters, F), np.zeros(parameters, F)) if parameters else ()
    y = compiled(op, x, *affine, **attributes)(x)
    assert_same(y, standardized(x, axes, epsilon), atol=np.spacing(F(25000)))  # The mean is a float32.
    assert not y[:, 1].any()


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("ReduceMean", {}), ("GlobalAveragePool", {}), ("AveragePool", {"kernel_shape": [7, 7], "pads": [3] * 4})],
)
def test_a_whole_mean_is_whole(compiled, op, attributes):
    x = np.arange(0, 256, 15, dtype=F).reshape(1, -1, 1, 1) + np.zeros((7, 41), F)
    y = compiled(op, x, *([[2, 3]] if op == "ReduceMean" else []), **attributes)(x)
    assert (y == x[:, :, :1, :1]).all()


def test_a_pooled_sum_of_whole_numbers_is_whole(compiled):
    x = random(1, 2, 40, 40, dtype=np.int32) * 17
    y = compiled("LpPool", x.astype(F), kernel_shape=[7, 7], p=1)(x.astype(F))
    assert (y == sliding_window_view(abs(x), (7, 7), (2, 3)).sum((4, 5))).all()


@pytest.mark.parametrize("size", [(17, 23), (4, 3)])
@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_keeps_an_even_area_exactly(compiled, mode, antialias, size):
    x = np.arange(0, 256, 5, dtype=F).reshape(1, -1, 1, 1) + np.zeros((7, 10), F)
    y = compiled("Resize", x, None, None, [*x.shape[:2], *size], mode=mode, antialias=antialias)(x)
    assert (y == x[:, :, :1, :1]).all()


def _grid(n):
    return np.stack(np.meshgrid(*[np.linspace(-1, 1, n, dtype=F)] * 2), -1)[None]


_CORNERS = {"coordinate_transformation_mode": "align_corners"}
_POSITIVE = 1 + abs(random(2, 2, 4, 4))
WINDOWED = {
    "linear Resize": ("Resize", [None, None, [1, 2, 17, 17]], {"mode": "linear", **_CORNERS}),
    "cubic Resize": ("Resize", [None, None, [1, 2, 17, 17]], {"mode": "cubic", **_CORNERS}),
    "antialiased Resize": ("Resize", [None, None, [1, 2, 3, 3]], {"mode": "linear", "antialias": 1}),
    "GridSample": ("GridSample", [_grid(17)], {"align_corners": 1}),
    "RoiAlign": ("RoiAlign", [F([[0, 0, 9, 9]]), [0]], {"output_height": 9, "output_width": 9, "sampling_ratio": 1}),
    "DeformConv": ("DeformConv", [_POSITIVE[:, :, :2, :2], np.zeros((1, 8, 8, 8), F)], {}),
    "AveragePool": ("AveragePool", [], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
    "Conv": ("Conv", [_POSITIVE[:, :, :3, :3]], {"pads": [1] * 4, "strides": [2, 2]}),
    "ConvTranspose by phases": ("ConvTranspose", [_POSITIVE], {"strides": [2, 2], "pads": [1] * 4}),
    "ConvTranspose by patches": ("ConvTranspose", [_POSITIVE], {"strides": [3, 3]}),
    "CumSum": ("CumSum", [3], {"exclusive": 1}),
    "Einsum": ("Einsum", [], {"equation": "ncii->nci"}),
    "Trilu": ("Trilu", [], {}),
    "Gather": ("Gather", [[0, 1, 8]], {"axis": 2}),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_a_no_data_pixel_stays_in_its_windows(compiled, name):
    op, rest, attributes = WINDOWED[name]
    x, wide = random(1, 2, 9, 9), [a.astype(float) if getattr(a, "dtype", 0) == F else a for a in rest]

    def exact(x):
        return reference_outputs(*one_node(op, [x, *wide], **attributes))[0]

    moved = x.astype(float)
    moved[..., 6, 2] = 1e3
    expected = exact(x.astype(float))
    outside, function = exact(moved) == expected, compiled(op, x, *rest, **attributes)
    assert outside.mean() > 0.4
    for value in NO_DATA:
        x[..., 6, 2] = value
        assert_same(function(x)[outside], expected[outside].astype(F))
