"""NonZero, TopK and NonMaxSuppression. Each skips, a few vectors at a time, the elements that cannot be chosen."""

from collections.abc import Callable

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.procedures.heap import Heap, entry, entry_type, position_of
from tensmith.backends.cpu.procedures.table import generates, pointers
from tensmith.graph import sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, INT32, UINT8
from tensmith.schedule.work import Procedure

# Elements in the smallest task worth handing to another core.
_TASK_ELEMENTS = 1 << 12


def _each_passing(
    k: Emitter,
    row: Pointer,
    span: tuple[Register, Register],
    passes: Callable[[Register], Register],
    visit: Callable[[Register], None],
) -> None:
    """Visits, in order, the positions in `span` of the elements that pass a test."""
    f, (start, end), lanes = k.f, span, min(CHAINS * k.isa.lanes, 64)
    with f.loop(start, end, lanes) as first:
        found = Variable(f.constant(0))
        with f.when(first + lanes <= end):
            bits = f.temporary(f"bitcast {passes((row + first).load(lanes))} to i{lanes}")
            found.set(f.value(f"{'zext' if lanes < 64 else 'bitcast'} i{lanes} {bits} to i64", WORD))
        with f.when(first + lanes > end), f.loop(0, end - first) as lane:
            found.set(found.get() | passes(row[first + lane]).to(WORD).binary("shl", lane))
        with f.forever() as done:
            left = found.get()
            f.leave_if(left.equals(0), done)
            found.set(left & (left - 1))
            visit(first + f.call("llvm.cttz.i64", WORD, left, "i1 true"))


@generates("NonZero")
def true_positions(work: Procedure, target: Target) -> list[Code]:
    k = Emitter(target)
    (mask, out), written = pointers(k, work), Variable(k.f.constant(0))

    def note(position: Register) -> None:
        k.f.return_if(written.get() >= k.size(work.out.shape[0]))  # Another thread may have changed an input.
        out[written.get()] = position
        written.set(written.get() + 1)

    _each_passing(k, mask.of(UINT8), (written.get(), k.size(work.node.operands[0].shape[0])), lambda x: x > 0, note)
    with k.loop(written.get(), k.size(work.out.shape[0])) as place:
        out[place] = 0
    return [k.finish(sizes.less(0, work.out.shape[0]))]


@generates("TopK")
def top_k(work: Procedure, target: Target) -> list[Code]:
    """A heap holds the best so far, with the worst of them on top."""
    k, largest = Emitter(target), work.node.attrs["largest"]
    (x, values, places), (*others, extent), f = pointers(k, work), work.node.operands[0].shape, k.f
    rows, each = sizes.product(others), sizes.ceildiv(_TASK_ELEMENTS, sizes.maximum(extent, 1))
    items, count = k.scratch(work.out.shape[-1], entry_type(x.dtype)), k.size(work.out.shape[-1])
    with k.loop(k.task * k.size(each), ((k.task + 1) * k.size(each)).at_most(k.size(rows))) as number:
        row = x + number * k.size(extent)
        with f.loop(0, count) as place:
            items[place] = entry(row[place], place, largest)
        heap = Heap(f, items, count, falling=True)

        def may_be_better(candidates: Register) -> Register:
            worst = row[position_of(items[0])]
            return ~(candidates <= worst if largest else candidates >= worst)

        def offer(place: Register) -> None:
            item = entry(row[place], place, largest)
            with f.when(item < items[0]):
                heap.sink(item, f.constant(0))

        _each_passing(k, row, (count, k.size(extent)), may_be_better, offer)
        with f.loop(0, count) as taken:
            place, to = position_of(heap.pop()), (number + 1) * count - taken - 1
            values[to], places[to] = row[place], place
    return [k.finish(sizes.ceildiv(rows, each) * sizes.less(0, work.out.shape[-1]))]


def _sides(box: Pointer, centred: bool) -> list[Register]:
    """The low and the high edge along one axis, those along the other, and the area."""
    sides = []
    for a, b in ((box[0], box[2]), (box[1], box[3])):
        sides += [a - b * 0.5, a + b * 0.5] if centred else [a.at_most(b), a.at_least(b)]
    return [*sides, (sides[1] - sides[0]) * (sides[3] - sides[2])]


def _overlaps(box: list[Register], others: list[Register], allowed: Register) -> Register:
    height, width = (others[n + 1].at_most(box[n + 1]) - others[n].at_least(box[n]) for n in (0, 2))
    shared = height * width
    return (height > 0) & (width > 0) & (shared.binary("fdiv", others[4] + box[4] - shared) > allowed)


@generates("NonMaxSuppression")
def non_max_suppression(work: Procedure, target: Target) -> list[Code]:
    """A task for each image and class. Candidates leave a heap best first, and each meets the boxes kept so far."""
    k, lanes, (batch, classes, room) = Emitter(target), target.isa.lanes, work.out.shape
    (boxes, scores, limit, overlap, *least, kept, counts), f = pointers(k, work), k.f
    extent = work.node.operands[0].shape[1]
    items, columns = k.scratch(extent, entry_type(FLOAT32)), [k.scratch(room + lanes) for _ in range(5)]
    boxes, scores = boxes + k.task // k.size(classes) * k.size(4 * extent), scores + k.task * k.size(extent)
    passed, taken = Variable(f.constant(0)), Variable(f.constant(0))

    def passes(score: Register) -> Register:
        return score > least[0][0] if least else f.constant(1, BOOL, score.lanes)

    def note(place: Register) -> None:
        score = scores[place]
        items[passed.get()] = entry(score.equals(score).choose(score, -float("inf")), place, largest=True)
        passed.set(passed.get() + 1)

    _each_passing(k, scores, (f.constant(0), k.size(extent)), passes, note)
    heap, most, allowed = Heap(f, items, passed.get(), falling=False), limit[0].at_most(k.size(room)), overlap[0]
    with f.forever() as full:
        count = taken.get()
        f.leave_if((count >= most) | heap.count.get().equals(0), full)
        place, first = position_of(heap.pop()), Variable(f.constant(0))
        box = _sides(boxes + place * 4, work.node.attrs["centred"])
        with f.forever() as decided:
            f.leave_if(first.get() >= count, decided)
            hits = _overlaps(box, [(column + first.get()).load(lanes) for column in columns], allowed)
            f.leave_if((hits & f.first_lanes(count - first.get(), lanes)).any(), decided)
            first.set(first.get() + lanes)
        with f.when(first.get() >= count):
            for column, side in zip(columns, box, strict=True):
                column[count] = side
            kept[k.task * k.size(room) + count] = place.to(INT32)
            taken.set(count + 1)
    counts[k.task] = taken.get().to(INT32)
    return [k.finish(batch * classes)]


@generates("ListKept")
def list_kept(work: Procedure, target: Target) -> list[Code]:
    """The image, the class and the number of each box that was kept."""
    k, (batch, classes, room) = Emitter(target), work.node.operands[0].shape
    (kept, counts, out), written = pointers(k, work), Variable(k.f.constant(0))
    with k.loop(0, k.size(batch)) as image, k.loop(0, k.size(classes)) as kind:
        group = image * k.size(classes) + kind
        with k.loop(0, counts[group].to(WORD)) as n:
            for column, number in enumerate((image, kind, kept[group * k.size(room) + n].to(WORD))):
                out[written.get() + column] = number
            written.set(written.get() + 3)
    return [k.finish(1)]
