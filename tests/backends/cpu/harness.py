"""Runs models on a chosen instruction set, with guard bands round every buffer and poison in unwritten memory."""

from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest

from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.entry import compile_model
from tensmith.options import Options
from tensmith.runtime import segment
from tensmith.runtime.memory import aligned_bytes

RUNNABLE = [row for row in INSTRUCTION_SETS.values() if row.runs_here()]


def on_rows_that_differ_in(*fields):
    """Of the instruction sets that the host can run and that are alike in those fields, only the best."""
    best = {attrgetter(*fields)(row): row for row in reversed(RUNNABLE)}
    return pytest.mark.parametrize("isa", best.values(), ids=lambda row: row.name)


on_each_instruction_set = on_rows_that_differ_in("lanes", "tile_vectors", "pairs")
on_each_byte_step = on_rows_that_differ_in("lanes", "byte_step")

BAND = 1024
# As a float this is NaN, which spreads to the result from wherever it is read.
POISON = 0xFF


class Bands:
    def __init__(self):
        self.blocks = []

    def memory(self, count):
        block = aligned_bytes(count + 2 * BAND)
        block[:] = POISON
        self.blocks.append(block)
        return block[BAND : BAND + count]

    def array(self, shape, dtype):
        return self.memory(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def holding(self, array):
        copy = self.array(array.shape, array.dtype)
        copy[...] = array
        return copy

    def assert_intact(self):
        for block in self.blocks:
            assert (block[:BAND] == POISON).all() and (block[-BAND:] == POISON).all(), "a kernel wrote out of bounds"


def compiled(model, isa, threads=3, **options):
    return compile_model(model, Options(threads, strict=True, isa=isa, **options), cached=False)


def assert_computes(model, feeds, expected, tolerance=2e-5, dtype=np.float32):
    """`expected` is in float64. Errors count against the largest value, since sums cancel."""
    bands = Bands()
    out = bands.array(expected.shape, dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "aligned_bytes", bands.memory)
        for executor in model._executors:
            for loaded in executor.segments.values():
                loaded.engine.idle.clear()
        model.run({name: bands.holding(x) for name, x in feeds.items()}, out={model.outputs[0].name: out})
    bands.assert_intact()
    np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1e-9))


def kinds(model):
    """What each launch of the first program is."""
    steps = model._executors[0].program.main.all_steps()
    return [launch.kind for step in steps for launch in getattr(step, "launches", ())]


def prefer(monkeypatch, method):
    """Makes a method the cheapest wherever it applies."""
    cost = type(method).cost
    monkeypatch.setattr(
        type(method), "cost", lambda self, *given: 0 if self.name == method.name else cost(self, *given)
    )


def without_pairing(isa):
    """Strassen is then chosen from 64 rows on, whatever the processor."""
    return replace(isa, pairs=False, strassen_fetch=0)
