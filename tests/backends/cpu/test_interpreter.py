"""The interpreter's arithmetic and a planner's tables, against Python's."""

import itertools

import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.assemble import pool_code
from tensmith.backends.cpu.script.writer import Writer
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.runtime import call as layout
from tensmith.runtime.memory import aligned_bytes
from tensmith.runtime.pool import shared_pool
from tensmith.runtime.system import host_architecture
from tests.support import calls_made, parse, random

ORDINARY = [0, 1, -1, 2, -7, 13, 2**24 + 1, 2**40 + 3]
EXTREME = [2**63 - 1, -(2**63), 2**63, -(2**64) - 5, 2**127 - 1, -(2**127)]
OPERANDS = {"nonnegative": 1, "zero": 1, "select": 3, "scaled": 3}


def interpreted(op, operands):
    """None where it gives up."""
    w = Writer()
    out = w.compute(op, *map(w.cell, operands)).word
    code, initial = w.finish()
    memory = aligned_bytes(len(initial)).view(np.int64)
    memory[:] = np.frombuffer(initial, np.int64)
    shared_pool(pool_code(host_architecture())).interpret(memory.ctypes.data, code, None)
    found = int.from_bytes(memory[out : out + 2].tobytes(), "little", signed=True)
    return found if memory[layout.STOPPED] == layout.FINISHED else None


@pytest.mark.parametrize("op", OPERATIONS)
def test_each_operation_agrees_with_python_or_gives_up(op):
    for operands in itertools.product(ORDINARY + EXTREME, repeat=OPERANDS.get(op, 2)):
        if op == "scaled" and (operands[2] == 0 or min(operands) < 0):
            continue
        if (found := interpreted(op, operands)) is None:
            assert set(operands) & set(EXTREME) or OPERATIONS[op](*operands) >= 2**63, operands
        else:
            assert found == OPERATIONS[op](*operands), operands


def test_a_planner_fills_the_table_that_python_would_with_a_fixed_effort():
    layers = " ".join(f"a{n} = Conv<strides=[1, 2]>(x{n}, k) x{n + 1} = Softmax<axis=2>(a{n})" for n in range(4))
    model = tensmith.compile(parse(f"g (float[n, 8, h, w] x0) => (x4) {{ {layers} }}", k=random(8, 8, 2, 1)))
    (loaded,) = model._executors[0].segments.values()
    for sizes in itertools.product([3, 5, 1031], repeat=len(loaded.segment.tape.symbols) - 1):
        numbers = iter(n + 2 for n in sizes)
        symbols = tuple(model.threads if "<" in name else next(numbers) for name in loaded.segment.tape.symbols)
        (table, *rest), (expected, *others) = loaded._planner(symbols), loaded._planned_in_python(symbols)
        assert np.array_equal(table, expected) and rest == others
    small = tuple(model.threads if "<" in name else 9 for name in loaded.segment.tape.symbols)
    assert calls_made(loaded.new_plan, small) < 25
