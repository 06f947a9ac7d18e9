"""The probabilities of classes from those of pairs, a vector of rows at a time. See `numpy_ops/coupling.py`."""

from collections.abc import Callable
from typing import cast

from tensmith.backends.cpu.abi import TASK_WORK, Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Pointer, Register, Variable
from tensmith.backends.cpu.primitives import primitive
from tensmith.backends.cpu.procedures.table import generates
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.runtime.numpy_ops.coupling import MOST_ROUNDS, TOLERANCE
from tensmith.schedule.work import Procedure

# For each pair of classes and vector of rows, over the usual few rounds.
_WORK = 1 << 9


@generates("CouplePairs")
def couple_pairs(work: Procedure, target: Target) -> list[Code]:
    (given,), (result,), k, lanes = work.inputs, work.results, Emitter(target), target.isa.lanes
    assert given
    classes = cast(int, given.shape[0])
    f, rows, stretch = k.f, k.size(given.shape[2]), lanes * max(TASK_WORK // (_WORK * classes**2), 1)
    q, p, slope = (k.scratch(count * lanes) for count in (classes**2, classes, classes))

    def get(table: Pointer, place: Register) -> Register:
        return (table + place * lanes).load(lanes)

    def put(table: Pointer, place: Register, value: Register) -> None:
        (table + place * lanes).store(value)

    def combined(kind: str, term: Callable[[Register], Register]) -> Register:
        total = Variable(f.constant(0, FLOAT32, lanes))
        with f.loop(0, classes) as j:
            total.set(primitive(kind, total.get(), term(j)))
        return total.get()

    def level() -> Register:
        return combined("add", lambda j: get(p, j) * get(slope, j))

    with f.loop(k.task * stretch, ((k.task + 1) * stretch).at_most(rows), lanes) as first:
        present = f.first_lanes((rows - first).at_most(lanes), lanes)

        def wins(i: Register, j: Register) -> Register:
            return (k.pointer(given) + ((i * classes + j) * rows + first)).load(lanes, present)

        with f.loop(0, classes) as i:
            with f.loop(0, classes) as j:
                put(q, i * classes + j, wins(i, j) * wins(j, i) * -1)
            put(q, i * (classes + 1), combined("add", lambda j: wins(j, i) * wins(j, i)))
            put(p, i, f.constant(1 / classes, FLOAT32, lanes))
        rounds = Variable(f.constant(0))
        with f.forever() as settled:
            with f.loop(0, classes) as i:
                put(slope, i, combined("add", lambda j: get(q, i * classes + j) * get(p, j)))
            mean = level()
            going = combined("max", lambda j: primitive("abs", get(slope, j) - mean)) >= TOLERANCE / classes
            f.leave_if(~going.any() | (rounds.get() >= MOST_ROUNDS), settled)
            rounds.set(rounds.get() + 1)
            with f.loop(0, classes) as i:
                step = going.choose(primitive("div", level() - get(slope, i), get(q, i * (classes + 1))), 0)
                shrink = primitive("div", f.constant(1, FLOAT32, lanes), step + 1)
                put(p, i, get(p, i) + step)
                with f.loop(0, classes) as j:
                    put(p, j, get(p, j) * shrink)
                    put(slope, j, (get(slope, j) + step * get(q, i * classes + j)) * shrink)
        with f.loop(0, classes) as i:
            (k.pointer(result) + (i * rows + first)).store(mean.equals(mean).choose(get(p, i), mean), present)
    return [k.finish(sizes.ceildiv(given.shape[2], stretch))]
