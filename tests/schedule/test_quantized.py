"""Dynamically quantized layers, spelled as ONNX Runtime's quantizer spells them."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.stages import build_program
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tests.backends.cpu.harness import kinds
from tests.frontend.read.contributed.test_integer import codes, scales
from tests.support import assert_same, check, one_node, parse, random, reference_outputs


def siblings(dtype):
    """Three layers whose results are used as they are, and a fourth with an epilogue."""
    text, weights = "a, s, z = DynamicQuantizeLinear(x)\n", {}
    for name, width in zip("qkvg", (64, 19, 96, 80), strict=True):
        text += f"""{name}i = MatMulInteger(a, {name}w, z, {name}z)  {name}f = Cast<to=1>({name}i)
            {name}m = Mul(s, {name}s)  {name} = Mul({name}f, {name}m)\n"""
        shape = () if name == "k" else (width,)
        weights |= {f"{name}w": codes(200, width, dtype=dtype), f"{name}s": scales(*shape)}
        weights[f"{name}z"] = codes(*shape, dtype=dtype)
    text = f"g (float[n,t,200] x) => (biased, k, v, gate) {{ {text} biased = Add(bias, q)  gate = Relu(g) }}"
    return parse(text, bias=random(64), **weights)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_sibling_layers_are_one_product(dtype):
    feeds = ({"x": random(*shape, 200)} for shape in [(1, 1), (3, 47)])
    model = check(siblings(dtype), *feeds, oracle=reference_outputs)
    assert sum(kind.startswith("Byte") for kind in kinds(model)) == 2 and "Mul" not in kinds(model)
    assert model(random(2, 0, 200))[1].shape == (2, 0, 19)


@pytest.mark.parametrize(
    "options", [{"arithmetic": "plain"}, {"memory_limit": "4MB"}, {"device": "triton-interpreter"}]
)
def test_dynamic_layers_with_other_options(options):
    if "device" in options:
        pytest.importorskip("triton")
    model, feeds = siblings(np.uint8), {"x": random(2, 3000 if "memory_limit" in options else 9, 200)}
    found = tensmith.compile(model, strict=True, **options).run(feeds)
    for actual, expected in zip(found.values(), reference_outputs(model, feeds), strict=True):
        assert_same(np.asarray(actual), expected)


@pytest.mark.parametrize("name", [name for name, row in INSTRUCTION_SETS.items() if row.architecture])
def test_integer_kernels_are_generated_for(name):
    model = one_node("MatMulInteger", [codes(64, 256), codes(256, 128, dtype=np.int8)], dynamic=False)[0]
    assert build_program(load_source(model), Options(2, isa=INSTRUCTION_SETS[name])).objects


@pytest.mark.parametrize("shape", [(), (37,), (2, 33, 5)])
def test_dynamic_quantization_rounds_halves_to_even(shape):
    x = np.resize(np.array([-31, 224, *np.arange(-30, 200) + 0.5], np.float32), shape)
    model, feeds = one_node("DynamicQuantizeLinear", [x], outputs=3, dynamic=False)
    check(model, feeds, *({"x0": np.asarray(x * np.float32(unit))} for unit in (1e30, 1e-30)))
