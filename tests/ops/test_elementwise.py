import numpy as np
import pytest

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tests.support import check, needs_new_onnx, one_node, parse, random, reference_outputs

SPECIAL = np.array([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, 1, -1, 30, -30, 200, -200, np.inf, -np.inf, np.nan], np.float32)


def side_by_side(expressions, types="float[n] x", opset=21):
    """One model with an output for each expression, because compiling costs more than running."""
    outputs = ", ".join(f"y{place}" for place in range(len(expressions)))
    body = "\n".join(f"y{place} = {text}" for place, text in enumerate(expressions))
    return parse(f"g ({types}) => ({outputs}) {{ {body} }}", opset)


def test_functions_of_one_float_match_numpy_on_special_values():
    names = "Abs Neg Sign Floor Ceil Round Sqrt Exp Log Reciprocal Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh"
    model = side_by_side([f"{name}(x)" for name in [*names.split(), "Acosh", "Atanh", "Erf", "IsNaN", "IsInf"]])
    with np.errstate(all="ignore"):
        check(model, {"x": SPECIAL}, {"x": random(37)}, {"x": random(0)}, oracle=reference_outputs)


def test_activations_match_onnxruntime_far_from_zero():
    plain = "Relu Sigmoid Softplus Softsign Mish Gelu HardSwish HardSigmoid Selu Elu Celu LeakyRelu ThresholdedRelu"
    tuned = ['Gelu<approximate="tanh">', "Celu<alpha=2.0>", "Elu<alpha=0.3>", "Shrink<bias=0.2, lambd=0.7>"]
    model = side_by_side([f"{name}(x)" for name in plain.split() + tuned])
    check(model, {"x": SPECIAL[:-3]}, {"x": 4 * random(101)})


def test_activations_pass_nan_on():
    names = "Relu Sigmoid Softplus Softsign Mish Gelu HardSwish HardSigmoid Selu Elu Celu LeakyRelu"
    outputs = tensmith.compile(side_by_side([f"{name}(x)" for name in names.split()])).run({"x": SPECIAL[-1:]})
    assert np.isnan(list(outputs.values())).all()


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int32", "uint32", *(pytest.param(x, marks=needs_new_onnx) for x in ("int64", "uint64"))]
)
def test_integer_arithmetic_wraps_and_keeps_its_signs(dtype):
    names = "Add Sub Mul Div Mod Mod<fmod=1> Max Min Less GreaterOrEqual Equal BitwiseAnd BitwiseOr BitwiseXor"
    model = side_by_side([f"{name}(a, b)" for name in names.split()], f"{dtype}[n, 1] a, {dtype}[m] b")
    limits = np.iinfo(dtype)
    values = np.array([limits.min + 1, limits.max, limits.max // 3, 1, 2, 7], dtype)
    values = np.concatenate([values, -values[2:]]) if limits.min else values
    check(model, {"a": values[:, None], "b": values}, oracle=reference_outputs)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_shift_by_the_whole_width_moves_every_bit_out(dtype):
    shifts = [f'BitShift<direction="{side}">(a, b)' for side in ("LEFT", "RIGHT")]
    model = side_by_side(shifts, f"{dtype}[n, 1] a, {dtype}[m] b", opset=28)
    feeds = {"a": np.array([[1], [100], [-7]]).astype(dtype), "b": np.array([0, 3, 7, 8, 31, 32, 99], dtype)}
    check(model, feeds, oracle=reference_outputs)


def test_powers_are_rounded_as_in_float64():
    odd = np.float32(
        [0, 1e-45, 1e-39, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 3, 10, 2**24 - 1, 2**24, 3e38, np.inf, np.nan]
    )
    x, y = (v.ravel() for v in np.meshgrid(*[np.concatenate([odd, -odd, np.arange(4, 12, dtype=np.float32)])] * 2))
    x, y = np.concatenate([x, np.exp(random(5000) * 9)]), np.concatenate([y, random(5000, seed=1) * 4])
    model, feeds = one_node("Pow", [x, y], fed=2)
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(float), y.astype(float))
        expected = exact.astype(np.float32)
    found = check(model, feeds, oracle=lambda *_: [expected], rtol=1.2e-7, atol=1.5e-45).run(feeds)["y0"]
    held = expected == exact
    assert found[held].tobytes() == expected[held].tobytes()


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1, 0, 1.7])
def test_constant_powers_keep_their_special_cases(exponent):
    model, feeds = one_node("Pow", [SPECIAL, np.float32(exponent)])
    with np.errstate(all="ignore"):
        check(model, feeds, oracle=lambda *_: [np.power(SPECIAL, np.full_like(SPECIAL, exponent))])


def test_a_size_that_turns_out_to_be_one_broadcasts():
    model = side_by_side(["Sum(a, b, a)", "Mean(a, b)", "PRelu(a, a)"], "float[n, m] a, float[k, l] b")
    shapes = [((3, 17), (3, 17)), ((1, 17), (3, 1)), ((0, 5), (1, 5))]
    compiled = check(model, *({"a": random(*a), "b": random(*b, seed=1)} for a, b in shapes))
    with pytest.raises(tensmith.errors.InputError, match="cannot be broadcast"):
        compiled.run({"a": random(3, 17), "b": random(2, 17)})


@pytest.mark.parametrize(
    ("rounding", "arithmetic", "number"),
    [("Ceil", "Div", 3), ("Floor", "Mul", 0.7), ("Floor", "Mul", 2), ("Identity", "Sub", 7.5), ("Ceil", "Mul", 0.5)],
)
def test_sizes_computed_in_floats_fold_and_keep_their_rounding(rounding, arithmetic, number):
    text = f"""g (float[n] x) => (y) {{
        shape = Shape(x)
        real = Cast<to=1>(shape)
        scaled = {arithmetic}(real, number)
        whole = {rounding}(scaled)
        y = Cast<to=7>(whole)
    }}"""
    model = parse(text, number=np.float32(number))
    assert import_graph(load_source(model)).outputs[0].is_symbolic
    check(model, *({"x": random(n)} for n in (0, 1, 7, 9, 10, 20, 30, 90, 1001)))
