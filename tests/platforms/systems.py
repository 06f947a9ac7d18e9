"""Compiles as another system's Python would, and keeps what LLVM made."""

from contextlib import contextmanager

import llvmlite.binding as llvm
import numpy as np
import pytest

from tensmith.backends.cpu import assemble, objects
from tests.support import parse, random

# A product, a large frame in Winograd's kernel, a loop for the interpreter, and calls of the C library.
_MODEL = """g (float[1,32,9,w] x, double[n] d, int64 turns) => (y, waves, halves, last) {
    y = Conv<pads=[1,1,1,1]>(x, filters)
    s = Sin(d)  c = Cos(d)  p = Pow(d, d)  m = Mod<fmod=1>(s, c)  r = Round(d)  waves = Sum(s, c, p, m, r)
    halves = Cast<to=10>(x)
    last = Loop(turns, , d) <body = b (int64 i, bool go, double[n] v) => (bool on, u) {
        on = Identity(go)  u = Concat<axis=0>(v, v) }> }"""


def varied():
    """A model and its feeds."""
    feeds = {"x": random(1, 32, 9, 21), "d": np.abs(random(5, dtype=float)), "turns": np.array(3)}
    return parse(_MODEL, filters=random(64, 32, 3, 3) / 16), feeds


@contextmanager
def as_on(triple):
    """Gives a list that gains the assembly of each object file."""
    listings, machine_code = [], objects.machine_code

    def with_listing(module, machine):
        listings.append(machine.emit_assembly(module.clone()))
        return machine_code(module, machine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llvm, "get_process_triple", lambda: triple)
        patch.setattr(objects, "machine_code", with_listing)
        patch.setattr(objects, "_remembered", lambda *_: [])
        assemble.pool_code.cache_clear()
        try:
            yield listings
        finally:
            assemble.pool_code.cache_clear()
