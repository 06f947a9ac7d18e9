import itertools

import numpy as np
import pytest

import tensmith
from tensmith.errors import InputError
from tests.support import check, one_node, onnxruntime_outputs, parse, random, reference_outputs

MAPPINGS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
IMAGES = [{"x0": random(*shape)} for shape in [(2, 3, 7, 10), (1, 1, 2, 1), (1, 2, 19, 6)]]


def scales(*spatial):
    return np.array([1, 1, *spatial], np.float32)


@pytest.mark.parametrize(("mapping", "rounding"), [*zip(MAPPINGS * 2, ROUNDINGS * 3, strict=False)])
def test_nearest_picks_the_pixels_that_onnxruntime_picks(mapping, rounding):
    style = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
    check(one_node("Resize", [random(1, 1, 1, 1), None, scales(0.6, 3)], **style)[0], *IMAGES)


@pytest.mark.parametrize(("mapping", "mode"), [*zip(MAPPINGS * 2, ["linear", "cubic"] * 5, strict=True)])
def test_interpolation_uses_the_given_scale_and_not_the_rounded_size(mapping, mode):
    style = {"coordinate_transformation_mode": mapping, "mode": mode}
    check(one_node("Resize", [random(1, 1, 1, 1), None, scales(0.75, 1.7)], **style)[0], *IMAGES)


@pytest.mark.parametrize(
    "style",
    [
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"},
        {"mode": "cubic", "keep_aspect_ratio_policy": "not_smaller", "antialias": 1},
    ],
)
def test_sizes_given_at_run_time(style):
    model, _ = one_node(
        "Resize", [random(1, 1, 1, 1), None, None, np.array([1, 1])], fed=4, dynamic=(0,), axes=[3, 2], **style
    )
    feeds = [{"x0": random(1, 2, 13, 17), "x3": np.array(size)} for size in [(3, 4), (20, 5), (17, 13)]]
    compiled = check(model, *feeds, oracle=reference_outputs)
    for bad in [{"x3": np.array([-3, -4])}, {"x0": random(1, 2, 0, 17)}][
        : 1 + ("keep_aspect_ratio_policy" not in style)
    ]:
        with pytest.raises(InputError, match='"node"'):
            compiled.run(feeds[0] | bad)


def test_scales_given_at_run_time():
    model, _ = one_node("Resize", [random(1, 1, 1, 1), None, scales(1, 1)], fed=3, dynamic=(0,), mode="linear")
    check(model, *(IMAGES[0] | {"x2": scales(*pair)} for pair in [(2, 2), (0.4, 1.3)]))


def test_a_crop_beyond_the_image_extrapolates():
    inputs = [random(1, 2, 5, 7), np.array([-0.23, 0.3, 0.8, 1.3], np.float32), None, np.array([6, 9])]
    style = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    check(*one_node("Resize", inputs, fed=2, dynamic=(0,), axes=[2, 3], **style), oracle=reference_outputs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets_sample_from_the_corner(mode):
    x = random(1, 2, 5, 7)
    check(*one_node("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5]))
    check(*one_node("Resize", [x, scales(0.7, 2.5)], opset=10, mode=mode))


def test_bytes_are_rounded_and_do_not_wrap():
    x = np.array([[[[0, 255, 255, 0, 3]]]], np.uint8)
    check(*one_node("Resize", [x, None, scales(1, 3)], mode="cubic"), oracle=reference_outputs)


@pytest.mark.parametrize(
    ("mode", "padding"), list(itertools.product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"]))
)
def test_grid_sampling_inside_and_outside_the_image(mode, padding):
    style = {"mode": mode, "padding_mode": padding, "align_corners": (len(mode) + len(padding)) % 2}
    check(*one_node("GridSample", [random(2, 3, 5, 4), 1.5 * random(2, 3, 11, 2)], fed=2, **style), atol=1e-4)


def test_a_grid_that_is_not_finite_reads_no_stray_memory():
    model, feeds = one_node("GridSample", [random(1, 1, 3, 3), random(1, 1, 3, 2)], fed=2, mode="nearest")
    wild = np.array([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0]]]], np.float32)
    assert not check(model, feeds).run(feeds | {"x1": wild})["y0"].any()


@pytest.mark.parametrize("channels_last", [False, True])
def test_many_boxes_and_channels_in_either_layout(channels_last):
    source = "Conv(x, w)" if channels_last else "Identity(x)"
    model = parse(
        f"""g (float[2, 43, H, W] x, float[N, 4] boxes, int64[N] images) => (y, z) {{ f = {source}
            a = RoiAlign <output_height = 3, output_width = 2> (f, boxes, images)  y = Relu(a)
            z = RoiAlign <mode = "max", sampling_ratio = 3, output_width = 5> (f, boxes, images) }}""",
        w=random(43, 43, 1, 1) / 7,
    )
    corners = random(11, 2) * 6 + 5
    feeds = {"x": random(2, 43, 13, 17), "boxes": np.hstack([corners, corners + abs(random(11, 2, seed=1)) * 9])}
    feeds["images"] = np.arange(11) % 2
    check(model, feeds, oracle=onnxruntime_outputs)
    wild = feeds | {"boxes": np.float32([[np.nan, 0, 1, 1], [0, 0, -1e30, -np.inf]]), "images": np.arange(2)}
    assert not tensmith.compile(model).run(wild)["y"].any()


@pytest.mark.parametrize(("mode", "ratio", "opset"), [("avg", 0, 16), ("avg", 2, 10), ("max", 0, 16)])
def test_boxes_are_pooled_into_bins(mode, ratio, opset):
    boxes = np.array([[0, 0, 17, 9], [3.5, 2.2, 4, 30], [-6, -5, 8, 3]], np.float32)
    style = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    model, feeds = one_node("RoiAlign", [random(2, 3, 7, 9), boxes, np.array([1, 0, 1])], fed=3, opset=opset, **style)
    none = feeds | {"x1": boxes[:0], "x2": feeds["x2"][:0]}
    with pytest.raises(InputError, match=r'"node".* 2 '):
        check(model, feeds, none, oracle=onnxruntime_outputs).run(feeds | {"x2": np.array([0, 2, 0])})
