"""Each way to cut a layer into blocks, at sizes where the costs choose it."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.gpu_check.checks import launched, relative_error
from benchmarks.gpu_check.kernels import SPREAD_CASES, Case, normal, whole
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.methods.choice import PRODUCT_METHODS, plan_layer
from tensmith.backends.triton.methods.method import Extents
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT16
from tensmith.runtime.device.vendors import VENDORS, Hardware
from tests.backends.cpu.test_blockwise import n_bits
from tests.backends.triton.harness import compiled, guarded_device, outputs, run_by
from tests.support import assert_same, one_node, onnxruntime_outputs

F = np.float32


def integers(*shape, seed=0):
    """Their products and sums are exact in every precision."""
    return np.round(normal(*shape, scale=2, seed=seed))


def test_a_split_product_is_exact_on_whole_numbers_and_keeps_rows_apart():
    x, w, bias = integers(19, 3001), integers(3001, 35), integers(35)
    x[3, 3000], x[4, 0] = np.nan, np.inf
    case = Case("p = MatMul(x, w)  y = Add(p, b)", {"x": x}, {"w": w, "b": bias})
    with np.errstate(invalid="ignore"):
        assert_same(run_by("split", case.model(), case.feeds, precision="fp16"), F(x @ w.astype(float) + bias), 0, 0)


def test_a_split_convolution_of_bytes_is_exact():
    x, w = whole(0, 256, 1, 640, 3, 5, dtype=np.uint8), whole(-128, 128, 20, 640, 3, 3, dtype=np.int8)
    windows = sliding_window_view(np.pad(x - 7.0, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    found = run_by("split", *one_node("ConvInteger", [x, w, np.uint8(7)], dynamic=False, pads=[1] * 4))
    assert_same(found, np.einsum("ncijab,fcab->nfij", windows, w).astype(np.int32))


@pytest.mark.parametrize(
    ("depth", "columns", "precision", "method"),
    [(301, 37, "fp32", "by rows"), (17, 1, "fp16", "by rows"), (40_001, 3, "bf16", "by rows split")],
)
def test_one_row_is_multiplied_lane_by_lane(depth, columns, precision, method):
    x, w = integers(2, 1, depth), integers(2, depth, columns)
    x[1, 0, -1] = np.nan
    assert_same(run_by(method, *one_node("MatMul", [x, w], dynamic=False), precision=precision), x @ w, 0, 0)


CODES = {160: {"zeros": "packed"}, 77: {}, 64: {"bits": 2, "block": 16}, 128: {"bits": 8, "block": 128}}


@pytest.mark.parametrize(("rows", "method"), [(1, "by rows"), (35, "x")])
@pytest.mark.parametrize("depth", CODES)
def test_codes_are_decoded_in_the_kernel(rows, method, depth):
    (proto, _, weights), x = n_bits(depth, 37, **CODES[depth]), normal(rows, depth)
    relative_error(run_by(method, proto, {"x": x}, cores=3), F(x @ weights), 1e-6)


def test_codes_stay_compressed_on_the_device():
    model = compiled(n_bits(256, 64)[0], guarded_device("fp16")[0])
    (loaded,) = model._executors[0].segments.values()
    assert len(loaded.engine.weights) < 256 * 64 * 3 // 4


def test_every_number_of_rows_gets_exactly_one_method():
    case = Case("y = MatMul(x, w)", {"x": integers(1, 200)}, {"w": integers(200, 130)})
    device, bands = guarded_device("fp16")
    model, used = compiled(case.model(), device), set()
    for rows in (0, 1, 17, 257):
        assert_same(model(x := integers(rows, 200)), x @ case.weights["w"], 0, 0)
        assert len(launched(model)) == (rows > 0)
        used.update(launched(model))
    assert len(used) > 2
    bands.assert_intact()


def test_a_large_batch_is_not_split_and_takes_no_memory_for_it():
    target, batch = Target(Hardware(VENDORS["cuda"], 132), "fp16", symbols={"n": 1}), sizes.symbol("n")
    plan = plan_layer(PRODUCT_METHODS, Extents(1, 49 * batch, 512, 4608, FLOAT16, is_convolution=True), target)
    for n, splits in (1, True), (512, False):
        (chosen,) = (each for each in plan.variants if sizes.evaluate(each.condition, {"n": n}.get))
        assert (chosen.tiling.parts > 1) == splits
    assert "times as long" in plan.choice.declined["128x128"]
    model = compiled(SPREAD_CASES["deep matmul"].model(), guarded_device("fp16", 132)[0])
    (loaded,) = model._executors[0].segments.values()
    assert loaded.plan((1,)).arena > loaded.plan((1000,)).arena == 0


@pytest.mark.parametrize("options", [{"arithmetic": "plain"}, {"without_methods": [m.name for m in PRODUCT_METHODS]}])
def test_plain_arithmetic_and_the_tuner_can_rule_methods_out(options):
    program = compiled(SPREAD_CASES["deep matmul"].model(), guarded_device("fp16", 132)[0], **options)._programs[0]
    assert [launch.kind for launch in program.main.steps[-1].launches] == ["MatMul 64x64"]


def test_attention_in_stretches_survives_masked_stretches_and_shared_heads():
    q, k, v = normal(1, 6, 2, 24, scale=3), normal(1, 2, 701, 24), normal(1, 2, 701, 10)
    keep = np.stack([np.arange(701) >= 400, np.zeros(701, bool)])
    scores = np.where(keep[0], q[..., :1, :].astype(float) @ k.repeat(3, 1).swapaxes(2, 3) / 24**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    k[..., :400, :], v[..., :400, :] = np.nan, -9999999
    y = run_by("split", *one_node("Attention", [q, k, v, keep], fed=4, dynamic=False, opset=23), cores=10)
    assert_same(y[..., :1, :], F(weights / weights.sum(-1, keepdims=True) @ v.repeat(3, 1)))
    assert not y[..., 1, :].any()


def nearest_tf32(x):
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11).astype(F)


@pytest.mark.parametrize("fed", [1, 2])
def test_tf32_rounds_both_operands_to_the_nearest(fed):
    x, diagonal = normal(70, 32), np.abs(normal(32))
    x[0, :2], diagonal[:2] = (1 + 2**-11, 1 + 3 * 2**-11), (1 + 3 * 2**-11, 1 + 2**-11)  # Halves go to even.
    x[1, 0] = np.uint32(0x7FFFFFFF).view(F)  # The NaN that a card makes.
    (y,) = outputs(*one_node("MatMul", [x, np.diag(diagonal)], fed=fed, dynamic=False), precision="tf32", cores=1)
    assert np.isnan(y[1]).all()
    assert_same(np.delete(y, 1, 0), np.delete(nearest_tf32(x) * nearest_tf32(diagonal), 1, 0), 0, 0)


def test_tf32_attention_has_no_bias():
    q, k, v = normal(1, 1, 64, 32), normal(1, 1, 64, 32, seed=1), 1 + np.abs(normal(1, 1, 64, 32))
    model, feeds = one_node("Attention", [q, k, v], fed=3, dynamic=False, opset=23)
    ratios = outputs(model, feeds, precision="tf32", cores=1)[0] / onnxruntime_outputs(model, feeds)[0]
    assert abs(ratios.mean() - 1) < 5e-5 < ratios.std()  # Truncation would make it 6e-4.
