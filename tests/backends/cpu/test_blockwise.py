"""Weights in blocks of a few bits, and in 16 bits. The oracles are float64 NumPy and ONNX Runtime."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.microkernels import STEPS
from tensmith.compiler.entry import programs_for_file
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tests.backends.cpu.harness import (
    RUNNABLE,
    assert_computes,
    compiled,
    kinds,
    on_each_instruction_set,
    without_pairing,
)
from tests.backends.cpu.test_convolution import convolve
from tests.support import needs_triton, onnxruntime_outputs, parse, random

ROWS = [0, 1, 3, 4, 7, 11, 301]


def contributed(text, **arrays):
    model = parse(text, opset=21, **arrays)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def packed(codes, bits):
    """Along the last axis, the first in the lowest bits."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return (codes.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def n_bits(depth, columns, bits=4, block=32, zeros=None, level=0, scale_type=np.float32, groups=None, constant=True):
    """The model, its feeds other than `x`, and its weights in float64. A third of the codes are at an extreme."""
    generator, blocks, top = np.random.default_rng(depth), -(-depth // block), 2**bits
    codes = generator.integers(-top // 4, top + top // 4, (columns, blocks * block)).clip(0, top - 1)
    scales = random(columns, blocks).astype(scale_type).astype(np.float32)
    arrays, points = (
        {"b": packed(codes, bits).reshape(columns, blocks, -1), "s": scales},
        np.full(scales.shape, top // 2),
    )
    if zeros:
        points = generator.integers(0, top, scales.shape) + (0.375 if zeros == "float" else 0)
        arrays["z"] = points.astype(np.float32) if zeros == "float" else packed(points, bits)
    if groups is not None:
        arrays["g"] = groups.astype(np.int32)
    owner = np.arange(depth) // block if groups is None else groups
    weights = ((codes[:, :depth] - points[:, owner]) * scales[:, owner].astype(float)).T
    names = {np.dtype(np.float32): "float"}
    inputs = "".join(f", {names.get(a.dtype, a.dtype)}{list(a.shape)} {name}" for name, a in arrays.items())
    text = f"""g (float[n,{depth}] x {"" if constant else inputs}) => (float[n,{columns}] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}>
            (x, b, s, {"z" if zeros else '""'}, {'""' if groups is None else "g"}, bias) }}"""
    model = contributed(text, bias=np.zeros(columns, np.float32), **(arrays if constant else {}))
    return model, {} if constant else arrays, weights


@on_each_instruction_set
@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros", "scale_type"),
    [
        (2100, 4, 32, None, ml_dtypes.bfloat16),
        (37, 4, 16, "float", np.float32),
        (200, 2, 64, "packed", np.float16),
        (130, 8, 128, "packed", np.float32),
    ],
)
def test_blocks_of_codes(isa, depth, bits, block, zeros, scale_type):
    proto, _, weights = n_bits(depth, 83, bits, block, zeros, scale_type=scale_type)
    model = compiled(proto, isa)
    assert kinds(model) == ["MatMul blockwise"]
    for rows in ROWS:
        assert_computes(model, {"x": (x := random(rows, depth))}, x.astype(float) @ weights)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (2, "packed"), (8, None)])
@pytest.mark.parametrize("constant", [True, False])
def test_onnx_runtime_reads_the_codes_in_the_same_way(bits, zeros, constant):
    proto, feeds, _ = n_bits(96, 21, bits, 32, zeros, constant=constant)
    feeds["x"] = random(5, 96)
    assert_computes(compiled(proto, RUNNABLE[0]), feeds, onnxruntime_outputs(proto, feeds)[0])


@pytest.mark.parametrize(("groups", "kind"), [(np.arange(128) * 7 % 4, "blockwise"), (np.arange(128) % 3, "")])
def test_rows_may_name_their_groups(groups, kind):
    proto, _, weights = n_bits(128, 40, zeros="packed", groups=groups)
    model = compiled(proto, RUNNABLE[0])
    assert f"MatMul {kind}" in kinds(model)[-1]
    assert_computes(model, {"x": (x := random(3, 128))}, x.astype(float) @ weights)


def rounded(x, span):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % span)]).reshape(len(x), -(-x.shape[1] // span), span)
    top = np.abs(padded).max(-1, keepdims=True)
    whole = np.rint(padded * (np.float32(127) / top))
    return (whole * (top.astype(float) / 127)).reshape(len(x), padded.shape[1] * span)[:, : x.shape[1]]


@pytest.mark.parametrize("isa", [row for row in RUNNABLE if row.byte_step != "shifts"], ids=lambda row: row.name)
@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros"),
    [(600, 4, 32, None), (77, 4, 16, "packed"), (256, 2, 128, None), (70, 8, 32, "packed")],
)
def test_activations_are_rounded_where_the_file_allows(isa, depth, bits, block, zeros):
    proto, _, weights = n_bits(depth, 83, bits, block, zeros, level=4)
    model = compiled(proto, isa)
    rounds = bits < 8 or isa.byte_step != "words"
    assert kinds(model) == ["MatMul blockwise" + " int8" * rounds]
    for rows in ROWS:
        x = random(rows, depth)
        x[1::3] = np.sign(weights[:, 0]) + (weights[:, 0] == 0)  # The greatest sums that there can be.
        assert_computes(model, {"x": x}, (rounded(x, min(block, 32)) if rounds else x.astype(float)) @ weights)


@pytest.mark.parametrize(("step", "lanes"), [("vnni", 16), ("sdot", 4)])
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (8, "packed")])
def test_dot_products_of_other_processors_with_their_instruction_imitated(step, lanes, bits, zeros, monkeypatch):
    def imitation(total, a, b):
        for bit in range(0, 32, 8):
            x, y = (word.binary("shl", bit) for word in (a, b))
            total = total + (x.binary("lshr", 24) - STEPS[step].activation_offset) * y.binary("ashr", 24)
        return total

    monkeypatch.setitem(STEPS, step, STEPS[step]._replace(multiply_add=imitation))
    proto, _, weights = n_bits(77, 21, bits, 32, zeros, level=4)
    model = compiled(proto, replace(RUNNABLE[0], name=f"like_{step}", lanes=lanes, tile_rows=2, byte_step=step))
    assert kinds(model) == ["MatMul blockwise int8"]
    for rows in 1, 13:
        assert_computes(model, {"x": (x := random(rows, 77))}, rounded(x, 32) @ weights)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows", [4, 40])
def test_a_row_that_is_not_finite_stays_in_its_place(level, rows):
    proto, _, weights = n_bits(96, 40, level=level)
    x = random(rows, 96)
    x[0, 5], x[1, 90], x[2] = np.nan, np.inf, 0
    y = compiled(proto, RUNNABLE[0])(x)
    assert not np.isfinite(y[:2]).any() and not y[2].any()
    np.testing.assert_allclose(y[3:], x[3:] @ weights, atol=0.02 * np.abs(y[3:]).max())


@pytest.mark.parametrize("rows", [1, 40])
def test_a_huge_input_that_meets_a_zero_weight_changes_nothing(rows):
    proto, _, weights = n_bits(96, 200, zeros="packed")
    x = random(rows, 96)
    x[:, 7], ignoring = 1.7e9, weights[7] == 0
    assert ignoring.any()
    np.testing.assert_allclose(compiled(proto, RUNNABLE[0])(x)[:, ignoring], (x @ weights)[:, ignoring], atol=1e-3)


def test_plain_arithmetic_rounds_nothing_and_ignores_the_batch():
    proto, _, weights = n_bits(300, 40, level=4)
    model, x = tensmith.compile(proto, arithmetic="plain"), random(20, 300)
    assert_computes(model, {"x": x}, x.astype(float) @ weights)
    np.testing.assert_array_equal(model(x)[:1], model(x[:1]))


@pytest.mark.parametrize(
    "options", [pytest.param({"device": "triton-interpreter"}, marks=needs_triton), {"memory_limit": "2MB"}], ids=str
)
def test_other_ways_to_run(options):
    proto, _, weights = n_bits(64, 40, zeros="packed")
    x = random(9000 if "memory_limit" in options else 5, 64)
    np.testing.assert_allclose(tensmith.compile(proto, **options).run({"x": x})["y"], x @ weights, atol=1e-3)


@pytest.mark.parametrize("name", ["avx512vnni", "avx512", "neondot", "neonmatrix"])
def test_code_is_generated_for_other_processors(name):
    options = replace(Options(2), isa=INSTRUCTION_SETS[name])
    (program,) = programs_for_file(
        load_source(n_bits(64, 16, level=4, zeros="packed", scale_type=np.float16)[0]), options
    )
    assert [launch.kind for launch in program.main.steps[-1].launches] == ["MatMul blockwise int8"]


@on_each_instruction_set
@pytest.mark.parametrize(
    ("depth", "columns", "kind", "forward"), [(128, 50, 1, 1), (48, 21, 0, 1), (37, 9, 1, 1), (64, 33, 1, 0)]
)
def test_bitsandbytes_codes(isa, depth, columns, kind, forward):
    codes = np.random.default_rng(0).integers(0, 256, -(-depth * columns // 2)).astype(np.uint8)
    text = f"""g (float[n,k] x) => (float[n,m] y) {{ y = com.microsoft.MatMulBnb4
        <K={depth}, N={columns}, block_size=32, quant_type={kind}, transB=FORWARD>(x, b, s) }}"""
    ours, usual = (
        contributed(text.replace("FORWARD", str(n)), b=codes, s=random(-(-depth * columns // 32))) for n in (forward, 1)
    )
    # ONNX Runtime's CPU kernel is wrong without transB, so it only gives the weights.
    model, (weights,) = compiled(ours, isa), onnxruntime_outputs(usual, {"x": np.eye(depth, dtype=np.float32)})
    for rows in 1, 9:
        x = random(rows, depth if forward else columns)
        assert_computes(model, {"x": x}, x.astype(float) @ (weights if forward else weights.T))


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zeros", "axes"),
    [
        (np.uint8, 4, True, (0, 2)),
        (np.uint8, 2, False, (0, 2)),
        (np.uint8, 8, True, (0, 2)),
        (ml_dtypes.int4, 4, True, (2, 1)),
        (ml_dtypes.uint4, 4, False, (1, 2)),
        (ml_dtypes.float8_e4m3fn, 4, False, (0, 1)),
        (ml_dtypes.float4_e2m1fn, 4, False, (0, 2)),
    ],
)
def test_lookups_in_blocks(dtype, bits, has_zeros, axes):
    generator, shape = np.random.default_rng(0), [5, 37, 48]
    blocks = [-(-n // 16) if axis == axes[1] else n for axis, n in enumerate(shape)]

    def draw(shape):
        if dtype == np.uint8:
            return packed(generator.integers(0, 2**bits, shape), bits)
        return generator.integers(-8, 8, shape).astype(np.int8).astype(dtype)

    arrays = {"table": draw(shape), "s": random(*blocks)} | ({"z": draw(blocks)} if has_zeros else {})
    text = f"""g (int64[n,2] ids) => (float[a,b,c,d] y) {{ y = com.microsoft.GatherBlockQuantized
        <gather_axis={axes[0]}, quantize_axis={axes[1]}, block_size=16, bits={bits}>
        (table, ids, s {", z" * has_zeros}) }}"""
    proto, feeds = contributed(text, **arrays), {"ids": np.array([[0, 4], [-1, 2], [99, -99]])}
    assert_computes(compiled(proto, RUNNABLE[0]), feeds, onnxruntime_outputs(proto, feeds)[0])


def test_a_table_of_codes_that_is_also_multiplied_by_is_stored_once():
    codes, scales = np.random.default_rng(0).integers(0, 16, (8203, 256)), random(8203, 8)
    text = """g (int64[n] ids) => (y) <int64[2] flat = {8203, 128}> { table = Reshape(b, flat)
        e = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, s)
        y = com.microsoft.MatMulNBits<K=256, N=8203, block_size=32>(e, b, s) }"""
    model = compiled(contributed(text, b=packed(codes, 4).reshape(8203, 8, 16), s=scales), RUNNABLE[0])
    assert model._programs[0].weights.nbytes < 1.05 * (codes.size / 2 + scales.nbytes)
    table, ids = (codes - 8) * np.repeat(scales, 32, 1).astype(float), np.array([0, 8202, 4001])
    assert_computes(model, {"ids": ids}, table[ids] @ table.T)


def test_a_lookup_sees_the_codes_that_only_fill_a_product_s_last_block():
    codes, scales = np.random.default_rng(0).integers(0, 16, (203, 128)), random(203, 1)
    text = """g (int64[n] ids, float[n,40] x) => (y) <int64[2] flat = {203, 64}> { table = Reshape(b, flat)
        e = com.microsoft.GatherBlockQuantized<block_size=128>(table, ids, s)
        p = com.microsoft.MatMulNBits<K=40, N=203, block_size=128>(x, b, s)  y = Concat<axis=1>(p, e) }"""
    model = compiled(contributed(text, b=packed(codes, 4).reshape(203, 1, 64), s=scales), RUNNABLE[0])
    table, ids, x = (codes - 8) * scales.astype(float), np.array([0, 202, 41]), random(3, 40)
    assert_computes(model, {"ids": ids, "x": x}, np.hstack([x @ table[:, :40].T, table[ids]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("N=40", "N=41"), "its weights have 1280 elements"),
        (("bits=4", "bits=3"), "3 bits"),
        (("block_size=32", "block_size=0"), "block_size"),
        (("b, s)", "b, few)"), "scales cannot be of type int32"),
        (("b, s)", 'b, s, "", few)'), "g_idx must have 64"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(change, message):
    text = "g (float[n,64] x) => (y) { y = com.microsoft.MatMulNBits<K=64, N=40, bits=4, block_size=32>(x, b, s) }"
    with pytest.raises(tensmith.TensmithError, match=message):
        arrays = {"b": np.zeros((40, 2, 16), np.uint8), "s": random(40, 2), "few": np.zeros(5, np.int32)}
        tensmith.compile(contributed(text.replace(*change), **arrays))


def in_16_bits(dtype, *shape):
    return random(*shape).astype(dtype).astype(np.float32)


@on_each_instruction_set
@pytest.mark.parametrize(("dtype", "depth", "columns"), [(ml_dtypes.bfloat16, 2100, 83), (np.float16, 64, 1031)])
def test_weights_that_fit_16_bits_are_stored_so_and_take_no_scale(isa, dtype, depth, columns):
    w, gain = in_16_bits(dtype, depth, columns), random(columns)
    text = f"g (float[n,{depth}] x) => (y) {{ p = MatMul(x, w)  y = Mul(p, gain) }}"
    model = compiled(parse(text, w=w, gain=gain), isa)
    if isa.name != "plain" or dtype != np.float16:
        assert model._programs[0].weights.nbytes < 0.6 * w.nbytes
    for rows in ROWS:
        assert_computes(model, {"x": (x := random(rows, depth))}, x.astype(float) @ w * gain)


def test_16_bits_change_no_bit_of_the_answer():
    w, x = in_16_bits(ml_dtypes.bfloat16, 1100, 96), random(30, 1100)
    wide = w.copy()
    wide[-1, -1] += 1e-4
    models = [
        compiled(parse("g (float[n,1100] x) => (y) { y = MatMul(x, w) }", w=each), RUNNABLE[0], arithmetic="plain")
        for each in (w, wide)
    ]
    assert models[0]._programs[0].weights.nbytes * 2 == models[1]._programs[0].weights.nbytes
    for rows in 1, 30:
        np.testing.assert_array_equal(*(model(x[:rows])[:, :-1] for model in models))


def test_filters_and_tied_tables_in_16_bits():
    table, w = in_16_bits(np.float16, 2051, 128), in_16_bits(ml_dtypes.bfloat16, 70, 64, 3, 3)
    text = "g (int64[n] ids) => (y) { e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"
    model, ids = compiled(parse(text, table=table), RUNNABLE[0]), np.array([2050, 0, 17])
    assert model._programs[0].weights.nbytes < 0.55 * table.nbytes
    assert_computes(model, {"ids": ids}, table[ids].astype(float) @ table.T)
    text = "g (float[1,64,h,v] x) => (y) { y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w) }"
    model = compiled(parse(text, w=w), without_pairing(RUNNABLE[0]))
    assert model._programs[0].weights.nbytes < 0.6 * w.nbytes
    for side in 3, 31:
        assert_computes(model, {"x": (x := random(1, 64, side, side))}, convolve(x, w, strides=(2, 2)))


@pytest.mark.parametrize(("method", "depth", "columns"), [("Strassen", 384, 352), ("paired", 385, 349)])
def test_fast_methods_for_many_rows_keep_their_weights_in_16_bits(method, depth, columns):
    isa = replace(RUNNABLE[0], name="paired", pairs=True) if method == "paired" else without_pairing(RUNNABLE[0])
    w = in_16_bits(np.float16, depth, columns) * np.float32(2) ** (np.arange(depth, dtype=np.float32)[:, None] % 5)
    many, any_number = (
        compiled(parse(f"g (float[n,{rows},{depth}] x) => (y) {{ y = MatMul(x, w) }}", w=w), isa) for rows in (601, "m")
    )
    assert (kinds(many)[-1], kinds(any_number)) == (f"MatMul {method}", ["MatMul direct"])
    assert many._programs[0].weights.nbytes < 0.55 * w.nbytes
    x = random(2, 601, depth)
    x[0, 7] *= 1e6
    expected = x.astype(float) @ w
    assert (np.linalg.norm(many(x) - expected, axis=2) < 1e-5 * np.linalg.norm(expected, axis=2)).all()
