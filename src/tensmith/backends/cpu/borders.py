"""Runs the interior of a loop over padded rows, where no test for an edge can fail, without those tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.emitter import Emitter, Lanes
from tensmith.backends.cpu.language import Register
from tensmith.backends.loop_nests import atom_of, conjuncts, extent_of, loads_under, reductions_in
from tensmith.graph import expr, sizes
from tensmith.graph.sizes import Atom, Size
from tensmith.schedule.storage import Store

Stores = tuple[Store, ...]


@dataclass(frozen=True)
class Interior:
    variable: Size
    first: Size
    end: Size
    stores: Stores  # Without the tests.
    at_borders: Stores
    gathers: bool  # Whether the borders read from scattered places, so that vectors gain nothing there.

    def loop(
        self, k: Emitter, start: Register | int, count: Register | int, widest: int, store: Callable[[Stores], None]
    ) -> None:
        """Runs `count` steps from `start`: those before the interior, those in it, and those after it."""
        variable, lanes = self.variable, 1 if self.gathers else k.isa.lanes
        first = sizes.round_up(self.first, lanes)
        cuts = first, first + sizes.maximum(self.end - first, 0) // lanes * lanes

        def run(stores: Stores, low: Any, high: Any, width: int) -> None:
            k.vector_loop(variable, low, high - low, width, lambda _: store(stores))

        if isinstance(start, int) and isinstance(count, int) and all(isinstance(cut, int) for cut in cuts):
            # Bounds that are numbers make the masks constant.
            edges = start, *(sizes.clamp(cut, start, start + count) for cut in cuts), start + count
            parts = (self.at_borders, lanes), (self.stores, widest), (self.at_borders, lanes)
            for (low, high), (stores, width) in zip(pairwise(edges), parts, strict=True):
                run(stores, low, high, width)
            return
        begin, length = k.f.matched(start, count)
        end = begin + length
        enters, leaves = (k.size(cut).at_least(begin).at_most(end) for cut in cuts)

        def border(since: Register, until: Register) -> None:
            # A last vector that goes back over the one before is quicker than one with a mask.
            with k.loop(since, until, lanes) as place:
                k.vector_loop(variable, place.at_most(end - lanes), lanes, lanes, lambda _: store(self.at_borders))

        with k.when(length >= lanes):
            border(begin, enters)
            run(self.stores, enters, leaves, widest)
            border(leaves, end)
        if lanes > 1:
            few = Lanes(atom_of(variable), lanes, k.f.first_lanes(length, lanes))
            with k.when((length > 0) & (length < lanes)), k.scope(few):
                k.bind(variable, begin)
                store(self.at_borders)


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


def interior_of(stores: Stores, vector: Size, target: Target) -> Interior | None:
    """None unless it is most of the loop, and a step may be run twice."""
    values, variable, extent = [store.value for store in stores], atom_of(vector), extent_of(vector)
    bound = [atom_of(v) for reduction in reductions_in(stores) for v in reduction.indices]
    parts = (part for e in expr.walk(*values) if e.op == "when" for part in conjuncts(e.indices[0]))
    tests = (test for test in map(sizes.as_atom, parts) if test and test.op == "nonnegative")
    limits = {test: limit for test in tests if (limit := _limit(test, variable, bound))}
    first = reduce(sizes.maximum, [0, *(at for rising, at in limits.values() if rising)])
    end = reduce(sizes.minimum, (at for rising, at in limits.values() if not rising), extent)
    in_place = {load.label for load in loads_under(*values)} & {store.buffer for store in stores}
    if not limits or in_place or 2 * target.typical(end - first) <= target.typical(extent):
        return None
    passed = dict.fromkeys(limits, 1)
    inner = tuple(replace(store, value=expr.rewrite(store.value, lambda e: e, passed)) for store in stores)
    outside = set(loads_under(*values)) - set(loads_under(*(store.value for store in inner)))
    gathers = any(sizes.coefficient(load.indices[0], variable) is None for load in outside)
    only_moves = all(e.op in ("when", "load", "const") for e in expr.walk(*values))
    is_narrow = target.typical(extent - end + first) <= 4 * target.isa.lanes
    return Interior(vector, first, end, inner, stores, gathers and (only_moves or is_narrow))
