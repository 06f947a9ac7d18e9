"""One unit of work that is a loop of launches."""

import numpy as np
import pytest

from tensmith.backends.abi import repeated
from tensmith.backends.cpu import assemble
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.graph.dtypes import FLOAT32
from tensmith.runtime import segment
from tensmith.schedule.storage import Buffer
from tests.backends.cpu.harness import compiled
from tests.support import parse


def rotations(work, target):
    """Starts from 0, 1, 2... Each turn rotates the elements by two and adds its number."""
    out = work.stores[0].buffer
    (count,), spare = out.shape, Buffer(FLOAT32, out.shape)
    start, rotate, add = (Emitter(target) for _ in range(3))
    start.pointer(out)[start.task] = start.task.to(FLOAT32)
    rotate.pointer(spare)[rotate.task] = rotate.pointer(out)[(rotate.task + 2) % rotate.size(count)]
    add.pointer(out)[add.task] = add.pointer(spare)[add.task] + add.turn.to(FLOAT32)
    return [start.finish(count), *repeated([rotate.finish(count), add.finish(count)], count - 1)]


@pytest.mark.parametrize("piece", [segment.PIECE_WORK, 10])
def test_launches_repeat_in_order_and_know_their_turn(monkeypatch, piece):
    monkeypatch.setattr(assemble, "generate", rotations)
    monkeypatch.setattr(segment, "PIECE_WORK", piece)
    model = compiled(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), INSTRUCTION_SETS["plain"])
    for n in (0, 1, 2, 101):
        expected = np.roll(np.arange(n), -2 * (n - 1)) + sum(range(n - 1))
        assert np.array_equal(model(np.zeros(n, np.float32)), expected)
