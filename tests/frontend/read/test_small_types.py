"""Casts from and to the types of 2 to 8 bits, against NumPy's."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import tensmith
from tensmith.graph.dtypes import SMALL, SMALL_INTEGERS
from tests.frontend.read.ml.nodes import node, side_by_side
from tests.support import needs_new_onnx, one_node, parse, random

TYPES = sorted(SMALL, key=str)
FLOATS = [dtype for dtype in TYPES if dtype not in SMALL_INTEGERS and dtype != ml_dtypes.float8_e8m0fnu]


def casts(feeds, wanted, **options):
    nodes = [node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(to)), **more) for name, to, more in wanted]
    return tensmith.compile(side_by_side(nodes, feeds, opset=24), strict=True, **options)


def assert_equal(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


@needs_new_onnx
def test_every_number_is_decoded_also_by_a_built_file(tmp_path):
    feeds = {str(dtype): np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32).astype(dtype) for dtype in TYPES}
    wanted = [(name, np.float32, {}) for name in feeds] + [("int4", np.int64, {}), ("float8_e5m2", np.float16, {})]
    wanted += [("int4", ml_dtypes.float8_e4m3fn, {})]
    casts(feeds, wanted).save(tmp_path / "casts.tsm")
    for actual, (name, to, _) in zip(tensmith.load(tmp_path / "casts.tsm").run(feeds).values(), wanted, strict=True):
        assert_equal(actual, feeds[name].astype(np.float32).astype(to))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floats_round_to_the_nearest_and_saturate_unless_told_not_to():
    halves = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    x = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    wanted = [("x", to, {"saturate": flag}) for to in FLOATS for flag in (0, 1)]
    model = casts({"x": x}, wanted)
    for given in (x, x[:0]):
        for actual, (_, to, more) in zip(model(given), wanted, strict=True):
            most = float(ml_dtypes.finfo(to).max) if more["saturate"] else np.inf
            assert_equal(actual, np.clip(given, -most, most).astype(to))


@needs_new_onnx
def test_integers_are_rounded_and_keep_their_low_bits():
    feeds = {"whole": np.arange(-300, 300), "half": np.arange(-20, 20, 0.25, np.float16)}
    wanted = [(name, to, {}) for name in feeds for to in TYPES if to in SMALL_INTEGERS]
    for actual, (name, to, _) in zip(casts(feeds, wanted).run(feeds).values(), wanted, strict=True):
        assert actual.tobytes() == np.rint(feeds[name]).astype(int).astype(to).tobytes()


@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.uint2])
def test_quantizing_to_two_bits_saturates(dtype):
    text = "g (float[N] x) => (float[N] y) { q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }"
    x, kind = np.float32([*random(20), 1e10, -1e10, np.inf]), ml_dtypes.iinfo(dtype)
    model = tensmith.compile(parse(text, 25, scale=np.float32(0.5), zero=np.ones((), dtype)), strict=True)
    assert_equal(model(x), (np.clip(np.rint(x * 2) + 1, kind.min, kind.max) - 1) / 2)


def test_a_round_trip_survives_optimizing():
    text = (
        "g (float[N] x) => (float[N] y) { a = Cast<to=17>(x) b = Cast<to=1>(a) c = Cast<to=22>(b) y = Cast<to=1>(c) }"
    )
    model, x = parse(text, 21), random(40) * 3
    for form in (model, tensmith.optimize(model, seconds=0).model):
        expected = (
            np.rint(x.astype(ml_dtypes.float8_e4m3fn).astype(float))
            .astype(int)
            .astype(ml_dtypes.int4)
            .astype(np.float32)
        )
        assert_equal(tensmith.compile(form, strict=True)(x), expected)


@pytest.mark.parametrize("options", [{}, {"memory_limit": 2**26}], ids=str)
def test_cast_like_heeds_its_attributes(options):
    x = np.float32([[1.1, -1000], [0, 1e9]])
    model, feeds = one_node("CastLike", [x, np.zeros(1, ml_dtypes.float8_e4m3fn)], fed=2, saturate=0)
    assert_equal(tensmith.compile(model, **options).run(feeds)["y0"], x.astype(ml_dtypes.float8_e4m3fn))
