"""What follows a product: the elementwise chain is applied to each row of sums, whose memory is fetched ahead."""

from tensmith.backends.cpu.abi import CACHE_LINE
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register
from tensmith.backends.cpu.tile import WISHES, widest_for
from tensmith.backends.loop_nests import loads_under
from tensmith.graph import sizes
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, Store


def streams_of(store: Store, column: Size) -> list[tuple[Buffer, Size]]:
    """The activations that an epilogue reads or writes along a row. They are worth fetching ahead."""
    atom, loads = sizes.as_atom(column), loads_under(store.value)
    touched = [*((e.label, e.indices[0]) for e in loads if e.label.contents is None), (store.buffer, store.offset)]
    along = [(buffer, offset) for buffer, offset in touched if atom and sizes.coefficient(offset, atom) == 1]
    return [(buffer, offset) for buffer, offset in along if all(v.op != "data" for v in sizes.variables(offset))][-2:]


def no_wishes(k: Emitter) -> Pointer:
    """A list whose entries all point at itself, which is near already."""
    wishes = k.f.local(WORD, WISHES)
    wishes.store(wishes.address.spread(WISHES))
    return wishes


def wish_for(k: Emitter, store: Store, column: Size, height: int, width: int, wishes: Pointer, row: Register) -> None:
    """Lists the cache lines that the epilogue will touch in one row of a tile."""
    place = 0
    for buffer, offset in streams_of(store, column):
        lines = min(-(-width * buffer.dtype.itemsize // CACHE_LINE), WISHES // (2 * height))
        first = (k.pointer(buffer) + k.size(offset)).address
        (wishes + (row * lines + place)).store(first + k.f.counting(lines) * CACHE_LINE)
        place += height * lines


def finish_row(k: Emitter, store: Store, column: Size, first: Register, columns: Register | int, sums: Pointer) -> None:
    """Applies the epilogue to one row of sums, which is still in the nearest cache, and stores it."""

    def finish(offset: Register) -> None:
        k.bind_computed((sums + offset).load(k.lanes.count))
        k.store(store)

    k.hoist([store.value])
    k.vector_loop(column, first, columns, widest_for(k, columns), finish)
