"""Products in int16 and bfloat16, against float64."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.plan import Planned
from tensmith.compiler import stages
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tests.backends.cpu import emulation
from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds
from tests.backends.cpu.test_attention_lengths import attention, masked_attention, operands
from tests.backends.cpu.test_convolution import convolve
from tests.support import one_node, parse, random

ROWS = [*emulation.here("zen4"), *(row for row in RUNNABLE if not row.name.startswith("zen"))]
# Each step once for each width.
STEPS = {
    f"{step.step}-{row.lanes}": replace(row, precision=step.precision, narrow_steps=(step, *row.narrow_steps))
    for row in ROWS
    for step in row.narrow_steps
}


def with_steps(precision=None):
    chosen = {name: row for name, row in STEPS.items() if precision in (None, row.precision)}
    return pytest.mark.parametrize("isa", chosen.values(), ids=chosen.keys())


each_precision, in_int16, in_bfloat16 = with_steps(), with_steps("int16"), with_steps("bf16")
ERRORS = {"int16": 2.5e-4, "bf16": 3e-3}


def product_with(w, isa):
    model = compiled(
        parse(f"g (float[n,{len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w),
        isa,
        without_methods=("Strassen", "paired"),
    )
    assert kinds(model) == [f"MatMul {isa.precision}"]
    return model


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@each_precision
@pytest.mark.parametrize(("depth", "columns"), [(67, 200), (256, 83), (2311, 97)])
def test_products(isa, depth, columns):
    w = random(depth, columns)
    model = product_with(w, isa)
    for rows in 0, 1, 7, 401:
        x = random(rows, depth)
        assert_computes(model, {"x": x}, x.astype(float) @ w, 2 * ERRORS[isa.precision])
    assert row_errors(model(x), x.astype(float) @ w).mean() < ERRORS[isa.precision]
    if isa.precision == "bf16":
        left, right = (each.astype(ml_dtypes.bfloat16).astype(float) for each in (x, w))
        assert_computes(model, {"x": x}, left @ right)


@each_precision
def test_a_convolution_keeps_nan_in_its_windows(isa):
    x, w, window = random(2, 37, 21, 17), random(130, 37, 3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 2]}
    model = compiled(one_node("Conv", [x, w], dynamic=False, **window)[0], isa)
    assert f"Conv {isa.precision}" in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x, w, **window), 2 * ERRORS[isa.precision])
    x[0, 3, 4, 5], x[1, 36, 20, 16] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.isfinite(model(x)), np.isfinite(convolve(x, w, **window)))


@pytest.mark.parametrize(
    ("step", "method", "shape", "taps"),
    [
        ("int16_paired-16", "F(2,3)", (1, 131, 15, 14), (3, 3)),
        ("int16_paired-16", "F(4,3) 1-D", (2, 100, 301), (7,)),
        ("bf16_dot-16", "F(4,3)", (1, 270, 27, 26), (3, 3)),
        ("int16-8", "F(4,3) 1-D", (1, 515, 7, 7), (3, 3)),
    ],
)
def test_winograd_in_int16_keeps_wild_values_in_their_windows(step, method, shape, taps):
    if not (isa := STEPS.get(step)):
        pytest.skip("it takes an x86 processor")
    units = np.float32(10) ** random(shape[1], *[1] * len(taps))
    x, w = random(*shape) * units, random(192, shape[1], *taps) / units
    window = {"pads": [1, 1] * len(taps), "strides": [1] * len(taps), "dilations": [1] * len(taps)}
    model = compiled(one_node("Conv", [x, w], dynamic=False, **window)[0], isa)
    assert f"Conv Winograd {method} int16" in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x, w, **window), 4 * ERRORS[isa.precision])
    x[..., 9:] *= 1e6
    x[0, 3, ..., 5], x[-1, -1, ..., -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        found, expected = (np.moveaxis(y, 1, -1) for y in (model(x), convolve(x, w, **window)))
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
        assert np.nanmax(row_errors(found, expected)) < 8 * ERRORS[isa.precision]


LAYERS = """g (float[n,40,h,v] x) => (y{kept}) {{
    a = Conv(x, expand)  b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(b, filter)  d = Relu(c)
    e = Conv(d, mix)  f = Transpose<perm = [0, 2, 3, 1]>(e)  g = LayerNormalization(f, gain)
    y = MatMul(g, last)
}}"""


@in_bfloat16
def test_storing_a_tensor_in_bfloat16_changes_no_answer(isa, monkeypatch):
    shapes = {"expand": (330, 40, 1, 1), "filter": (96, 330, 3, 3), "mix": (130, 96, 1, 1), "last": (130, 70)}
    weights = {name: random(*shape) / 8 for name, shape in shapes.items()} | {"gain": random(130)}
    stored, narrowed = [], stages.with_narrow_buffers

    def noting(schedule, target):
        changed = narrowed(schedule, target)
        layers = changed.each_kernel(lambda kernel: isinstance(kernel.work, Planned) and kernel.work.plan.layer)
        stored.append([layer.given == ml_dtypes.bfloat16 for layer in layers if layer])
        return changed

    monkeypatch.setattr(stages, "with_narrow_buffers", noting)
    protos = [parse(LAYERS.format(kept=kept), **weights) for kept in ("", ", d")]
    model, with_output = (compiled(proto, isa) for proto in protos)
    assert [each[1:] for each in stored] == [[True, True, True], [True, False, True]]
    monkeypatch.setattr(stages, "with_narrow_buffers", lambda schedule, _: schedule)
    in_floats, exact = compiled(protos[0], isa), compiled(protos[0], RUNNABLE[0])
    for x in random(2, 40, 23, 18), random(1, 40, 1, 3):
        assert_computes(model, {"x": x}, exact(x), 4 * ERRORS["bf16"])
        # The sums go in another order, so a few numbers round the other way.
        assert np.median(row_errors(model(x), in_floats(x))) < ERRORS["bf16"] / 4
        assert with_output(x)[1].dtype == np.float32
        x[0, 0, 0, 0] = np.nan
        np.testing.assert_array_equal(np.isnan(model(x)), np.isnan(exact(x)))


@each_precision
def test_a_block_of_layers_runs_in_bands(isa):
    weights = {"wide": random(288, 48, 1, 1), "each": random(288, 1, 3, 3), "thin": random(48, 288, 1, 1)}
    proto = parse(
        """g (float[1,48,40,41] x) => (y) {
            a = Conv(x, wide)  b = Relu(a)  c = Conv<group = 288, pads = [1, 1, 1, 1]>(b, each)  d = Relu(c)
            y = Conv(d, thin)
        }""",
        **weights,
    )
    isa, x = replace(isa, cache=1 << 20), random(1, 48, 40, 41)
    model = compiled(proto, isa)
    assert any("in bands" in kind for kind in kinds(model))
    assert_computes(model, {"x": x}, compiled(proto, RUNNABLE[0])(x), 4 * ERRORS[isa.precision])


@in_int16
def test_int16_never_overflows_and_keeps_each_row_to_its_own_scale(isa):
    w = random(512, 96)
    # Rows along a column reach the bound of Cauchy and Schwarz. A lone element is the largest that there can be.
    x = np.concatenate([w.T, -w.T, np.eye(512, dtype=np.float32)[::37], random(9, 512)])
    x[-9:] *= np.float32([1e-33, 1e-25, 1e-15, 1e-11, 1, 1e15, 1e19, 1e25, 1e35])[:, None]
    model = product_with(w, isa)
    assert row_errors(model(x), x.astype(float) @ w).max() < ERRORS["int16"]
    assert not model(np.zeros((3, 512), np.float32)).any()


@in_int16
def test_int16_holds_the_sum_of_a_lone_input_and_a_lone_weight(isa):
    x = np.concatenate([np.eye(300), -np.eye(300)], dtype=np.float32)
    w = random(300, 300) / 25 + x[:300] * np.sign(random(300))
    assert_computes(product_with(w, isa), {"x": x}, x.astype(float) @ w, ERRORS["int16"])


@in_int16
def test_int16_lets_units_drop_out_and_ignores_what_the_weights_do(isa):
    units = np.float32(10) ** np.linspace(-6, 6, 300, dtype=np.float32)
    x, w = random(20, 300) * units, random(300, 96) / units[:, None]
    x[:, 7], w[7] = 1.7e9, 0
    assert row_errors(product_with(w, isa)(x), x.astype(float) @ w).max() < 2 * ERRORS["int16"]


@each_precision
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (71, 21)])
def test_attention(isa, depth, width):
    model = masked_attention(isa, 4, 2, depth, width)
    assert f"FusedAttention {isa.precision}" in kinds(model)
    for queries, keys in (5, 1), (31, 257), (60, 700):
        feeds, gap = (
            operands(4, 2, depth, width, queries, keys),
            np.arange(keys) - np.arange(keys - queries, keys)[:, None],
        )
        mask = np.where(np.stack([gap <= 0, (gap <= 0) & (gap > -99)])[:, None], 0, -np.inf).astype(np.float32)
        assert_computes(model, feeds | {"mask": mask}, attention(*feeds.values(), mask), 4 * ERRORS[isa.precision])


@each_precision
def test_counts_and_thin_layers_stay_float32(isa):
    for w in np.abs(random(300, 96)).round(), random(4, 8):
        model = compiled(parse(f"g (float[n,{len(w)}] x) => (y) {{ y = MatMul(x, w) }}", w=w), isa)
        assert isa.precision not in kinds(model)[-1]


def test_a_processor_that_would_not_gain_gives_float32():
    proto, x = parse("g (float[n,300] x) => (y) { y = MatMul(x, w) }", w=random(300, 96)), random(70, 300)
    usual, *others = (compiled(proto, replace(RUNNABLE[-1], precision=name))(x) for name in ("fp32", "bf16", "int16"))
    np.testing.assert_array_equal(others, [usual, usual])


@pytest.mark.parametrize(("name", "precision"), [("zen4", "bf16"), ("zen5", "int16"), ("avxvnni", "int16")])
def test_code_is_generated_for_other_processors(name, precision):
    source = load_source(parse("g (float[64,256] x) => (y) { y = MatMul(x, w) }", w=random(256, 128)))
    program = stages.build_program(source, Options(2, isa=replace(INSTRUCTION_SETS[name], precision=precision)))
    assert [launch.kind for launch in program.main.steps[-1].launches] == [f"MatMul {precision}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "fp16"}, '"bf16", "int16"'), ({"precision": "int16", "arithmetic": "plain"}, "keeps float32")],
)
def test_a_precision_that_cannot_be_is_refused(options, message):
    with pytest.raises(tensmith.InputError, match=message):
        tensmith.compile(parse("g (float[n] x) => (y) { y = Neg(x) }"), **options)
