"""Each model runs in the smallest limit that it accepts, where tiles are smallest, and is held to ONNX Runtime."""

import numpy as np
import pytest

import tensmith
from tests.support import assert_same, onnxruntime_outputs, parse, random
from tests.tiling.models import MODELS, SAME, WEIGHTS, C, check_tiled, model_of, smallest_limit


@pytest.mark.parametrize("name", MODELS)
def test_tiles_give_the_untiled_result(name):
    assert check_tiled(model_of(MODELS[name]), {"x": random(2, C, 53, 67)}).tiling.tiles > 1


@pytest.mark.parametrize("name", ["strides, dilation and a skip", "resizing"])
def test_a_model_of_fixed_shape_is_tiled_too(name):
    tiling = check_tiled(model_of(MODELS[name], f"float[2, {C}, 41, 50] x"), {"x": random(2, C, 41, 50)}).tiling
    assert tiling.tiles > 1 and tiling.batch_parts == 2


def test_audio_is_cut_along_its_length():
    body = """a = Conv<dilations = [5], pads = [15, 15]>(x, line) b = InstanceNormalization(a, s, s)
        y = ConvTranspose<strides = [3]>(b, line)"""
    model = model_of(body, f"float[1, {C}, length] x", "float[?, ?, ?] y")
    assert check_tiled(model, {"x": random(1, C, 5003)}).tiling.tiles > 4


def test_outputs_of_every_kind_and_an_input_without_a_plane():
    body = f"""a = {SAME}(x, w) b = Add(a, shift) y = Conv<strides = [2, 2]>(b, v) z = Relu(b) top = GlobalMaxPool(y)
        again = Identity(y) all = ReduceL2<keepdims = 0>(z) same = Identity(shift)"""
    outputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in ("y", "z", "top", "again", "same")) + ", float all"
    model = model_of(body, f"float[n, {C}, h, wide] x, float[n, {C}, 1, 1] shift", outputs)
    check_tiled(model, {"x": random(2, C, 37, 45), "shift": random(2, C, 1, 1)})


def test_statistics_survive_a_mean_of_thousands():
    model, x = model_of("y = GroupNormalization<num_groups = 1>(x, s, s)"), random(1, C, 90, 70) + 4000
    compiled, scale = tensmith.compile(model, memory_limit="5kB", threads=1), WEIGHTS["s"][:, None, None]
    wide = x.astype(float)
    assert_same(compiled(x), np.float32((wide - wide.mean()) / wide.std() * scale + scale), atol=5e-4)


def test_a_dropout_mask_does_not_depend_on_the_tiles():
    model, feeds = model_of(f"a = {SAME}(x, w) b = Dropout(a, half, on) y = {SAME}(b, v)"), {"x": random(2, C, 39, 41)}
    tiled = tensmith.compile(model, memory_limit=smallest_limit(model, feeds), seed=5)
    assert_same(tiled.run(feeds)["y"], tensmith.compile(model, seed=5).run(feeds)["y"], atol=1e-4)
    assert tiled.tiling.tiles > 1


def test_other_sizes_run_on_the_same_program():
    model = model_of(MODELS["norms"])
    compiled = check_tiled(model, {"x": random(1, C, 70, 70)}, "400kB")
    for shape in ((1, C, 1, 301), (3, C, 2, 2), (0, C, 9, 9), (1, C, 130, 17)):
        x = random(*shape)
        assert_same(compiled(x), onnxruntime_outputs(model, {"x": x})[0] if x.size else x, atol=1e-3)


def test_integer_convolutions_are_padded_with_their_zero_point_only_at_the_edges():
    model = parse(
        f"g (uint8[n, {C}, h, wide] x) => (int32[?, ?, ?, ?] y) {{ a = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero) "
        "b = Cast<to = 2>(a) y = ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>(b, w, zero) }",
        w=random(C, C, 3, 3, dtype=np.int8),
        zero=np.uint8(3),
    )
    assert check_tiled(model, {"x": random(1, C, 45, 50, dtype=np.uint8)}).tiling.tiles > 1
