"""Finds the interior of a loop over padded rows: the stretch in which no test for an edge can fail."""

from dataclasses import dataclass
from functools import reduce

from tensmith.backends.cpu.abi import Target
from tensmith.backends.loop_nests import atom_of, extent_of, loads_under, reductions_in, substituted, tests_in
from tensmith.graph import expr, sizes
from tensmith.graph.sizes import Atom, Size
from tensmith.schedule.storage import Store


@dataclass(frozen=True)
class Interior:
    first: Size
    end: Size
    stores: tuple[Store, ...]  # Without the tests.
    gathers_outside: bool  # Whether the borders read from scattered places, so that vectors gain nothing there.


def _limit(test: Atom, variable: Atom, bound: list[Atom]) -> tuple[bool, Size] | None:
    """Whether a test holds from some value of the variable on, or else up to it, and that value."""
    gap = test.args[0]
    for tap in bound:  # The tap of a window that comes nearest to failing it.
        if isinstance(step := sizes.coefficient(gap, tap), int):
            gap = sizes.substitute(gap, {tap: 0 if step > 0 else tap.args[0] - 1})
    step, rest = sizes.coefficient(gap, variable), sizes.substitute(gap, {variable: 0})
    if not isinstance(step, int) or step == 0 or not sizes.is_invariant(rest):
        return None
    return (True, sizes.ceildiv(-rest, step)) if step > 0 else (False, rest // -step + 1)


def interior_of(stores: tuple[Store, ...], vector: Size, target: Target) -> Interior | None:
    """None unless it is most of the loop."""
    values, variable, extent = [store.value for store in stores], atom_of(vector), extent_of(vector)
    bound = [atom_of(v) for reduction in reductions_in(stores) for v in reduction.indices]
    tests = (test for e in expr.walk(*values) if e.op == "when" for test in tests_in(e.indices[0]))
    limits = {test: limit for test in tests if (limit := _limit(test, variable, bound))}
    first = reduce(sizes.maximum, [0, *(at for rising, at in limits.values() if rising)])
    end = reduce(sizes.minimum, (at for rising, at in limits.values() if not rising), extent)
    if not limits or 2 * target.typical(end - first) <= target.typical(extent):
        return None
    inner = substituted(stores, dict.fromkeys(limits, 1))
    outside = set(loads_under(*values)) - set(loads_under(*(store.value for store in inner)))
    gathers = any(sizes.coefficient(load.indices[0], variable) is None for load in outside)
    return Interior(first, end, inner, gathers and target.typical(extent - end + first) <= 4 * target.isa.lanes)
