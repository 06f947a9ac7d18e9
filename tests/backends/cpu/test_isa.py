"""Every row of the instruction-set table generates object code, whether or not this processor can run it."""

import pytest

from tensmith.backends.cpu.isa import INSTRUCTION_SETS, best_for_host
from tensmith.compiler.stages import build_program
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tests.support import parse, random

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
EVERY_KIND_OF_KERNEL = """g (float[n,3,h,w] x) => (y) {
    a = Conv<strides=[2,2], pads=[1,1,1,1]>(x, stem)  b = Conv<pads=[1,1,1,1]>(a, square)  c = Sigmoid(b)
    d = Conv<group=32, pads=[1,1,1,1]>(c, separate)  e = MaxPool<kernel_shape=[2,2]>(d)  f = GlobalAveragePool(e)
    g = Flatten(f)  p = MatMul(g, head)  y = Softmax(p) }"""


@pytest.mark.parametrize(
    "isa", [row for row in INSTRUCTION_SETS.values() if row.architecture], ids=lambda row: row.name
)
def test_object_code_is_generated_for(isa):
    weights = {"stem": (32, 3, 3, 3), "square": (32, 32, 3, 3), "separate": (32, 1, 3, 3), "head": (32, 10)}
    model = parse(EVERY_KIND_OF_KERNEL, **{name: random(*shape) for name, shape in weights.items()})
    program = build_program(load_source(model), Options(2, isa=isa), lambda *_: None)
    assert len(program.objects) >= 7
    for code in (*program.objects, program.pool):
        if code.startswith(b"\x7fELF"):
            assert int.from_bytes(code[18:20], "little") == ELF_MACHINES[isa.architecture]


EVERY_OWN_KERNEL = """g (float[1,n,4] x) => (top, kept, spectrum, pooled, states) {
    top, places = TopK(x, two)  t = Transpose<perm=[0,2,1]>(x)  kept = NonMaxSuppression(x, t, two)
    flat = Flatten(x)  spectrum = STFT(flat, step, window)  image = Unsqueeze(t, two)
    pooled = RoiAlign<sampling_ratio=2>(image, box, zero)  states = LSTM<hidden_size=3>(x, w, r) }"""


@pytest.mark.parametrize("name", ["avx512", "neon", "plain"])
def test_hand_written_kernels_are_generated_for_other_widths(name):
    numbers = {"two": [2], "zero": [0], "step": 2, "window": random(66), "box": random(1, 4)}
    model = parse(EVERY_OWN_KERNEL, **numbers, w=random(1, 12, 4), r=random(1, 12, 3))
    program = build_program(load_source(model), Options(2, isa=INSTRUCTION_SETS[name]), lambda *_: None)
    assert len(program.objects) >= 7 and not program.fallbacks


def test_the_host_gets_the_widest_row_that_it_can_run():
    assert best_for_host().lanes == max(row.lanes for row in INSTRUCTION_SETS.values() if row.runs_here())
