"""What onnx.reference computes is either compared with ONNX Runtime here, or announced."""

import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, shape_inference

import tensmith
from tensmith.runtime.fallback import Evaluator
from tensmith.runtime.trust import TRUSTED
from tests.support import assert_same, check, one_node, onnxruntime_outputs, parse, random

HOSTILE = np.float32([[0, -0.0, np.nan, np.inf, -np.inf], [1e30, -1e-30, 0.5, -2.5, 500]])
FINITE = random(4, 6) * 5
FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
SMALL = [*FLOAT8, ml_dtypes.int4, ml_dtypes.uint4]
BOOLS = random(3, 5, dtype=bool)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def quantizing(data_of):
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint4, np.int8):
        zero = 0 if dtype in FLOAT8 else 1
        yield [data_of(dtype), np.float32(0.3), np.array(zero).astype(dtype)], {}
        yield [data_of(dtype), abs(random(4)), np.full(4, zero).astype(dtype)], {"axis": 0}
        yield [data_of(dtype), abs(random(4, 2)), np.full((4, 2), zero).astype(dtype)], {"axis": -1, "block_size": 3}


UNARY = [([HOSTILE], {}), ([np.float64(3)], {}), ([random(0, 2)], {})]
BINARY = [([HOSTILE, HOSTILE[::-1, :1]], {}), ([random(3, dtype=np.int32), np.int32(2)], {})]
# The inputs and attributes of each node to try.
CASES = {
    **dict.fromkeys(["Abs", "Exp", "Neg", "Relu", "Sqrt"], UNARY),
    **dict.fromkeys(["Add", "Greater", "Less", "Mul", "Sub"], BINARY),
    **{op: [([BOOLS, BOOLS[1]], {})] for op in ("And", "Or")},
    "Not": [([BOOLS], {})],
    "MatMul": [([random(*a), random(*b)], {}) for a in [(3,), (2, 1, 5, 3)] for b in [(3,), (3, 0), (4, 3, 2)]],
    "Det": [([random(*shape)], {}) for shape in [(1, 1), (5, 5), (2, 3, 4, 4)]] + [([np.ones((3, 3), "f")], {})],
    "MelWeightMatrix": [
        ([bins, length, 8192, np.float32(low), np.float32(4000)], {"output_datatype": code(dtype)})
        for bins, length, low, dtype in [(8, 16, 0, np.float32), (23, 400, 20, np.float64), (40, 512, 125, np.float32)]
    ],
    "Cast": [([FINITE * 40], {"to": code(dtype), "saturate": flag}) for dtype in FLOAT8 for flag in (0, 1)]
    + [([random(7, dtype=np.uint8) % 8], {"to": code(dtype)}) for dtype in SMALL]
    + [([FINITE], {"to": code(dtype)}) for dtype in (ml_dtypes.int4, ml_dtypes.uint4)]
    + [([abs(FINITE).astype(dtype)], {"to": code(to)}) for dtype in SMALL for to in (np.float16, np.int32)]
    + [([FINITE], {"to": code(to)}) for to in (np.int8, np.int64, bool, np.float16, ml_dtypes.bfloat16)],
    "CastLike": [([FINITE * 40, np.zeros(1, dtype)], {"saturate": flag}) for dtype in FLOAT8 for flag in (0, 1)],
    "QuantizeLinear": [
        *quantizing(lambda dtype: FINITE),
        ([FINITE, np.float32(0.005), np.zeros((), FLOAT8[0])], {"saturate": 0}),
        ([FINITE, np.float32(0.5)], {"output_dtype": TensorProto.INT4}),
    ],
    "DequantizeLinear": [*quantizing(lambda dtype: abs(FINITE / 2).astype(dtype))],
}


def test_the_trusted_operators_are_those_with_cases():
    assert set(CASES) == set(TRUSTED)


@pytest.mark.parametrize("op", sorted(TRUSTED))
def test_a_trusted_operator_agrees_with_onnx_runtime_over_its_attributes(op):
    assert {name for _, attributes in CASES[op] for name in attributes} == set(TRUSTED[op])
    for inputs, attributes in CASES[op]:
        model, feeds = one_node(op, inputs, fed=len(inputs), **attributes)
        (actual,) = Evaluator(shape_inference.infer_shapes(model).SerializeToString())(list(feeds.values()))
        # ONNX Runtime's Python interface lacks the small types, so they go in as constants and come out as floats.
        model = one_node(op, inputs, fed=0, **attributes)[0]
        model.graph.node.append(helper.make_node("Cast", ["y0"], ["y"], to=TensorProto.FLOAT))
        model.graph.output[0].name = "y"
        assert_same(np.asarray(actual).astype(np.float32), onnxruntime_outputs(model, {})[0])


def momentum(fed):
    model, feeds = one_node(
        "Momentum",
        [np.float32(0.1), np.int64(1), random(3), random(3), random(3)],
        fed=fed,
        outputs=2,
        domain="ai.onnx.preview.training",
        alpha=0.9,
        beta=0.1,
        mode="standard",
        norm_coefficient=0.0,
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.preview.training", 1))
    return model, feeds


@pytest.mark.parametrize("fed", [0, 5], ids=["folded", "run"])
def test_any_other_operator_is_named_wherever_the_model_comes_from(fed, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path))
    model, feeds = momentum(fed)
    makers = [lambda: tensmith.compile(model)] * 2
    makers += [lambda: tensmith.load(tmp_path / "m.tsm"), lambda: pickle.loads(pickle.dumps(compiled))]
    for make in makers:
        with pytest.warns(UserWarning, match='leaves "Momentum" to onnx.reference') as caught:
            compiled = make()
            compiled.run(feeds)
        assert len(caught) == 1
        compiled.save(tmp_path / "m.tsm")


def test_an_attribute_that_no_case_covers_is_not_trusted():
    model, _ = one_node("Cast", [FINITE], opset=24, to=TensorProto.FLOAT8E8M0, round_mode="down")
    with pytest.warns(UserWarning, match='"Cast"'):
        tensmith.compile(model)


def test_a_step_from_an_older_file_is_compiled_if_it_can_be_and_else_named():
    model, feeds = momentum(5)
    with pytest.warns(UserWarning, match='"Momentum"'):
        Evaluator(model.SerializeToString())(list(feeds.values()))
    model, feeds = one_node("Normalizer", [-abs(FINITE)], domain="ai.onnx.ml")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    assert_same(Evaluator(model.SerializeToString())([feeds["x0"]])[0], onnxruntime_outputs(model, feeds)[0])


def test_native_operators_on_values_of_unknown_rank_run_in_our_own_code():
    model = parse(
        """g (float[] x, int64[K] axes) => (normal, standard, total) {
            normal = BatchNormalization(x, scale, bias, mean, variance)
            bright = Add(x, offset)
            standard = MeanVarianceNormalization <axes = [0]> (bright)
            total = ReduceSum <keepdims = 0> (x, axes)
        }""",
        13,
        scale=random(3),
        bias=random(3, seed=1),
        mean=random(3, seed=2),
        variance=abs(random(3)),
        offset=np.float32(250),
    )
    model.graph.input[0].type.tensor_type.ClearField("shape")

    def oracle(model, feeds):
        normal, _, total = onnxruntime_outputs(model, feeds)
        bright = (feeds["x"] + np.float32(250)).astype(float)
        return normal, np.float32((bright - bright.mean(0)) / bright.std(0)), total

    feed_sets = [
        {"x": random(*shape) / 10, "axes": np.array(axes)} for shape, axes in [((7, 3), [0]), ((5, 3, 2), [0, 2])]
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled = check(model, *feed_sets, oracle=oracle, strict=False)
    with pytest.raises(tensmith.InputError, match="BatchNormalization"):
        compiled.run({"x": random(2, 4), "axes": np.array([0])})
