"""Convolution and pooling against float64 NumPy, on seeded geometries and awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest

from tensmith.backends.cpu.halves import readable
from tensmith.backends.cpu.methods.winograd import Winograd
from tensmith.backends.cpu.methods.winograd_remade import Remade
from tests.backends.cpu.harness import RUNNABLE, assert_computes, compiled, kinds, on_each_instruction_set, prefer
from tests.support import one_node, parse, random


def windows(x, kernel, strides, dilations, pads, fill=0.0):
    """(batch, channels, *positions, *kernel)"""
    axes = len(kernel)
    padded = np.pad(
        x.astype(float), [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)], constant_values=fill
    )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return view[(slice(None), slice(None), *(slice(None, None, step) for step in (*strides, *dilations)))]


def convolve(x, w, strides=(1, 1), dilations=(1, 1), pads=(1, 1, 1, 1), group=1):
    seen = windows(x, w.shape[2:], strides, dilations, pads)
    positions = seen.shape[2 : x.ndim]
    seen = seen.reshape(len(x), group, w.shape[1], np.prod(positions), w[0, 0].size)
    y = np.einsum("ngcpt,gfct->ngfp", seen, w.reshape(group, -1, w.shape[1], w[0, 0].size), optimize=True)
    return y.reshape(len(x), len(w), *positions)


def geometry(generator):
    axes = generator.choice([1, 2, 2, 2, 3])
    kernel = generator.choice([1, 2, 3, 3, 5] if axes < 3 else [1, 2, 3], axes).tolist()
    strides, dilations = (generator.choice([1, 1, 2, 3], axes).tolist() for _ in range(2))
    pads = [int(generator.integers(0, k)) for k in kernel * 2]
    return kernel, {"strides": strides, "dilations": dilations, "pads": pads}


def inputs(generator, channels, kernel, dilations):
    for batch in (1, 3, 0):
        extents = [(k - 1) * d + 1 + int(generator.integers(0, 9)) for k, d in zip(kernel, dilations, strict=True)]
        yield random(batch, channels, *extents)


@pytest.mark.parametrize("seed", range(24))
def test_convolution_of_any_geometry(seed):
    generator = np.random.default_rng(seed)
    kernel, window = geometry(generator)
    group, depth, each = [
        (1, 3, 17),
        (1, 19, 65),
        (3, 5, 7),
        (21, 1, 1),
        (1, 32, 1),
        (4, 1, 2),
        (64, 1, 1),
        (1, 9, 100),
    ][seed % 8]
    w, bias = random(group * each, depth, *kernel), random(group * each)
    samples = list(inputs(generator, group * depth, kernel, window["dilations"]))
    weights_are_fed = seed % 5 == 4
    proto, _ = one_node("Conv", [samples[0], w, bias], fed=1 + weights_are_fed, dynamic=(0,), group=group, **window)
    model = compiled(proto, RUNNABLE[seed % len(RUNNABLE)])
    for x in samples:
        expected = convolve(x, w, group=group, **window) + bias.reshape(-1, *[1] * len(kernel))
        assert_computes(model, {"x0": x, **({"x1": w} if weights_are_fed else {})}, expected)


@pytest.mark.parametrize("seed", range(10))
def test_groups_that_are_narrower_than_a_vector(seed):
    generator, isa = np.random.default_rng(seed), RUNNABLE[seed % len(RUNNABLE)]
    kernel, window = geometry(generator)
    group, depth = int(generator.choice([2, 3, 13])), min(2 << seed % 3, isa.lanes // 2)
    w = random(group * depth, depth, *kernel)
    samples, weights_are_fed = list(inputs(generator, group * depth, kernel, window["dilations"])), seed % 4 == 3
    proto, _ = one_node("Conv", [samples[0], w], fed=1 + weights_are_fed, dynamic=(0,), group=group, **window)
    model = compiled(proto, isa)
    assert "Conv depthwise" in kinds(model)
    for x in samples:
        feeds = {"x0": x, **({"x1": w} if weights_are_fed else {})}
        assert_computes(model, feeds, convolve(x, w, group=group, **window))


@on_each_instruction_set
@pytest.mark.parametrize(
    ("form", "channels", "filters", "pads"),
    [
        (Winograd(2, 2), 19, 70, (1, 0, 2, 1)),
        (Winograd(4, 2), 32, 33, (1, 1, 1, 1)),
        (Remade(2, 2), 131, 33, (1, 1, 1, 1)),
        (Remade(4, 2), 67, 70, (1, 0, 2, 1)),
    ],
)
def test_winograd_with_bias_residual_and_activation_is_one_kernel(isa, form, channels, filters, pads, monkeypatch):
    prefer(monkeypatch, form)
    w, bias = random(filters, channels, 3, 3), random(filters)
    text = f"""g (float[n,{channels},h,w] x, float[n,{filters},i,j] r) => (y) {{
        c = Conv<pads={list(pads)}>(x, w, b)  s = Add(c, r)  y = Relu(s) }}"""
    model = compiled(parse(text, w=w, b=bias), isa)
    assert [kind for kind in kinds(model) if "copy" not in kind] == [f"Conv {form.name}"]
    for batch, height, width in [(1, 3, 3), (2, 7, 13), (5, 17, 22), (0, 4, 4)]:
        x = random(batch, channels, height, width)
        plain = convolve(x, w, pads=pads) + bias[:, None, None]
        residual = random(*plain.shape)
        assert_computes(model, {"x": x, "r": residual}, np.maximum(plain + residual, 0))


@pytest.mark.parametrize(
    ("form", "kernel", "strides", "dilations"),
    [
        ((4, 1), [11], [1], [5]),
        ((4, 1), [2, 7], [2, 1], [3, 1]),
        ((4, 2), [5, 4], [1, 1], [2, 1]),
        ((2, 2), [2, 3, 3], [2, 1, 1], [1, 1, 3]),
    ],
)
def test_winograd_on_long_and_dilated_kernels(form, kernel, strides, dilations, monkeypatch):
    prefer(monkeypatch, Winograd(*form))
    w, window = (
        random(70, 19, *kernel),
        {"strides": strides, "dilations": dilations, "pads": [1, 0, 2][: len(kernel)] * 2},
    )
    samples = list(inputs(np.random.default_rng(0), 19, [k + 6 for k in kernel], dilations))
    model = compiled(one_node("Conv", [samples[0], w], **window)[0], RUNNABLE[0])
    assert any("Winograd" in kind for kind in kinds(model))
    for x in samples:
        assert_computes(model, {"x0": x}, convolve(x, w, **window))


def test_the_algorithm_follows_the_batch_without_compiling():
    w = random(256, 256, 3, 3)
    model = compiled(
        parse("g (float[n,256,7,7] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=w),
        replace(RUNNABLE[0], fetch_cost=14),
        shapes={"x": (1, 256, 7, 7)},
    )
    assert sum("Winograd" in kind for kind in set(kinds(model))) == 2
    for batch in (1, 9):
        x = random(batch, 256, 7, 7)
        assert_computes(model, {"x": x}, convolve(x, w))
    assert len(model._executors) == 1


@on_each_instruction_set
def test_a_deep_convolution_takes_several_passes(isa):
    x, w = random(1, 601, 9, 8), random(70, 601, 3, 3)
    model = compiled(one_node("Conv", [x, w], strides=[2, 2], pads=[1, 1, 1, 1])[0], isa)
    assert_computes(model, {"x0": x}, convolve(x, w, strides=(2, 2)))


@pytest.mark.parametrize("seed", range(12))
def test_pooling_of_any_geometry_in_either_layout(seed):
    generator = np.random.default_rng(seed)
    kernel, window = geometry(generator)
    op, channels, taps = ("MaxPool", "AveragePool")[seed % 2], (1, 19, 64)[seed % 3], tuple(range(-len(kernel), 0))
    axes = ",".join("hwd"[: len(kernel)])
    attributes = ", ".join(f"{name}={value}" for name, value in {"kernel_shape": kernel, **window}.items())
    # After a convolution, here one that mixes channels, the pool runs channels-last.
    mix = random(channels, channels, *[1] * len(kernel)) if seed % 4 > 1 else None
    first = "c = Identity(x)" if mix is None else "c = Conv(x, mix)"
    text = f"g (float[n,{channels},{axes}] x) => (y) {{ {first}  y = {op}<{attributes}>(c) }}"
    model = compiled(parse(text, opset=19, **({} if mix is None else {"mix": mix})), RUNNABLE[seed % len(RUNNABLE)])
    for x in inputs(generator, channels, kernel, window["dilations"]):
        mixed = x if mix is None else np.einsum("nc...,fc->nf...", x.astype(float), mix.reshape(channels, channels))
        seen = np.ma.masked_invalid(windows(mixed, kernel, fill=np.nan, **window))
        if not seen.mask.all(taps).any():  # A window of nothing but padding has no defined value.
            assert_computes(model, {"x": x}, (seen.max(taps) if op == "MaxPool" else seen.mean(taps)).data)


@on_each_instruction_set
def test_a_large_strided_convolution_runs_by_a_fast_method(isa):
    x, w = random(2, 64, 15, 17), random(192, 64, 3, 3)
    model = compiled(one_node("Conv", [x, w], strides=[2, 2], pads=[1, 1, 1, 1])[0], replace(isa, strassen_fetch=0))
    assert ("Conv paired" if isa.pairs else "Conv Strassen") in kinds(model)
    assert_computes(model, {"x0": x}, convolve(x, w, strides=(2, 2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_beyond_the_allowance_winograd_keeps_the_plain_weights(dtype, monkeypatch):
    monkeypatch.setattr("tensmith.backends.cpu.plan.MOST_GROWTH", 0)
    x, w = random(1, 200, 24, 24), random(192, 200, 3, 3, seed=1).astype(dtype)
    model = compiled(one_node("Conv", [x, w.astype(np.float32)], pads=[2] * 4, dilations=[2, 2])[0], RUNNABLE[0])
    assert "Conv Winograd F(4,3) remade" in kinds(model)
    assert len(model._programs[0].weights) < 1.05 * w.size * readable(w.dtype, RUNNABLE[0]).itemsize
    x[0, 150, 9, 9] = 1e6  # The tiles that hold it run plainly, on the same weights.
    error = model(x) - convolve(x, w, pads=[2] * 4, dilations=[2, 2])
    assert (np.abs(error) < 1e-5 * convolve(np.abs(x), np.abs(w), pads=[2] * 4, dilations=[2, 2])).all()


@pytest.mark.parametrize(("form", "most"), [(Winograd(4, 1), 7e-7), (Winograd(4, 2), 1.6e-6), (Remade(4, 2), 1.6e-6)])
def test_winograd_rounds_little_and_without_bias(form, most, monkeypatch):
    prefer(monkeypatch, form)
    x, w = random(1, 384, 32, 32), random(64, 384, 3, 3, seed=1)
    expected = convolve(x, w)
    error = compiled(one_node("Conv", [x, w], pads=[1, 1, 1, 1])[0], RUNNABLE[0])(x) - expected
    assert np.linalg.norm(error) < most * np.linalg.norm(expected)
    assert abs(np.vdot(error, expected)) < 1e-8 * np.vdot(expected, expected)
