"""Compiling is slow, so by default each kind of kernel gets one tile on each architecture. `make cubins` takes all."""

import itertools
import os
import re

import pytest

from benchmarks.gpu_check.kernels import CASES, SPREAD_CASES, four_bits
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.assemble import assemble
from tensmith.backends.triton.methods import choice
from tensmith.backends.weight_store import WeightStore
from tensmith.graph.dtypes import FLOAT32
from tensmith.runtime.device.kernels import KernelSource
from tensmith.runtime.device.vendors import PRECISIONS, VENDORS, Hardware
from tensmith.runtime.program import Segment
from tensmith.runtime.spool import Spool
from tensmith.runtime.workers import Workers
from tensmith.schedule.scheduler import schedule
from tensmith.torch.norm_graphs import TYPICAL_SIZES, Variant, forward_graph
from tests.backends.triton.cubins import CARDS, compile_kernel, program_for

EVERYTHING = bool(os.environ.get("TENSMITH_ALL_CUBINS"))
# The precision in which products are compiled for each architecture, unless it is in all of them.
USUAL = {61: "fp32", 80: "fp16", 90: "bf16"}
BUILDS = [
    (name, architecture, precision)
    for name, case in CASES.items()
    for architecture, usual in USUAL.items()
    for precision in (PRECISIONS if EVERYTHING and case.product == "float" and architecture >= 80 else [usual])
]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def fitting(encoded, architecture, **options):
    cubin = compile_kernel(encoded, architecture, **options)
    assert cubin.shared <= CARDS[architecture][0] and not cubin.spilled
    return cubin


@pytest.mark.parametrize(("name", "architecture", "precision"), BUILDS)
def test_kernels_fit_the_card_and_products_use_its_tensor_cores(name, architecture, precision):
    case = CASES[name]
    # With one core to occupy, the tiles are the largest there are.
    for cores in (1, None) if EVERYTHING else (1,):
        program = program_for(case.model(), architecture, precision, cores)
        sources = sorted(program.objects, key=lambda source: (b"tl.dot" in source, len(source)), reverse=True)
        for source in sources if EVERYTHING else sources[:1]:
            products = re.findall(r"(?:wgmma\.mma_async|mma)\.sync\S*", fitting(source, architecture).ptx)
            operands = "s8" if case.product == "int8" else {"fp16": "f16", "fp32": None}.get(precision, precision)
            if case.product and operands and architecture >= 80 and (b"tl.dot" in source or source is sources[0]):
                assert products and all(f".{operands}.{operands}" in product for product in products)
            else:
                assert not products


@pytest.mark.parametrize("name", SPREAD_CASES)
def test_kernels_that_spread_little_work_fit_the_card(name):
    case, builds = SPREAD_CASES[name], [(a, p) for a in (80, 90) for p in PRECISIONS] if EVERYTHING else [(90, "fp16")]
    for architecture, precision in builds:
        program = program_for(case.model(), architecture, precision)
        sources = {KernelSource.decoded(source).name: source for source in program.objects}
        (segment,) = (step for step in program.main.steps if isinstance(step, Segment))
        own = [sources[launch.function] for launch in segment.launches if case.method in launch.kind]
        assert own
        for source in program.objects if EVERYTHING else own[:1]:
            fitting(source, architecture)


@pytest.mark.skipif(not EVERYTHING, reason="it takes minutes")
@pytest.mark.parametrize("method", [m.name for m in choice.PRODUCT_METHODS if m.name not in ("wide tiles", "loops")])
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_method_fits_the_card_whatever_the_costs_say(method, architecture, monkeypatch):
    monkeypatch.setattr(choice, "PLAIN", ())
    monkeypatch.setattr(choice, "MOST_VARIANTS", 1)
    others = tuple(m.name for m in choice.PRODUCT_METHODS if m.name != method)
    cases = [SPREAD_CASES["deep matmul"], four_bits(67, 2048, 136)]
    cases += [] if "rows" in method else [SPREAD_CASES["deep convolution"]]
    for case, precision in itertools.product(cases, ["tf32", "fp16"] + ["fp32"] * (not method.startswith("128"))):
        program = program_for(case.model(), architecture, precision, without_methods=others)
        fitting(max(program.objects, key=lambda source: b"for n" in source), architecture)


@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_float32_is_never_quietly_tf32(name):
    assert ".tf32" not in fitting(program_for(CASES[name].model(), 80, cores=1).objects[0], 80).ptx


def test_the_64_bit_form_compiles_too():
    assert "mma.sync" in fitting(program_for(CASES["convolution"].model(), 80, "tf32").objects[0], 80, wide=True).ptx


@pytest.mark.parametrize("architecture", CARDS)
def test_a_norm_with_dropout_is_one_kernel_of_wide_loads(architecture):
    graph = forward_graph(Variant(64, FLOAT32, False, 1e-5, True, True, False, (128, 128)))
    target = Target(Hardware(VENDORS["cuda"], CARDS[architecture][1]), symbols=TYPICAL_SIZES)
    with Workers() as workers:
        program = assemble(schedule(graph), target, WeightStore(Spool(), workers))
    (segment,) = (step for step in program.main.steps if isinstance(step, Segment))
    assert [launch.kind for launch in segment.launches if launch.kind != "Reciprocal"] == ["Standardize"]
    ptx = fitting(program.objects[-1], architecture).ptx
    # A call of Philox has ten products. One call finds the first counter, and each other serves a store of four.
    products = len(re.findall(r"mul\.\w+\.\w+\s.*(?:3528905107|-766062189)", ptx))
    assert "ld.global.v4" in ptx and products == 10 * (1 + ptx.count("st.global.v4"))
