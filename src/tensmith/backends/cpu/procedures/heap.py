"""A binary heap of entries, each of which is a value's rank and its position in one unsigned integer.

Entries are all different, and the one that should come first is the smallest.
"""

import numpy as np

from tensmith.backends.cpu.language import WORD, Function, Pointer, Register, Variable, is_float
from tensmith.graph.dtypes import INT32, DType

_POSITION = np.dtype(np.uint32)


def entry_type(dtype: DType) -> DType:
    """NumPy has no 128-bit integer, but the kernel language needs only a width."""
    return np.dtype(np.uint64 if dtype.itemsize <= 4 else "V16")


def entry(x: Register, position: Register, largest: bool) -> Register:
    """NaN is above every number, the two zeros are equal, and of equal values the earlier comes first."""
    signed, unsigned = (np.dtype(f"{kind}{x.dtype.itemsize}") for kind in "iu")
    sign = -(1 << 8 * x.dtype.itemsize - 1)
    if is_float(x.dtype):
        bits = (x + 0).converted("bitcast", signed)
        rank = x.equals(x).choose((bits < 0).choose(~bits, bits | sign), -1)
    else:
        rank = x.binary("xor", sign) if x.dtype.kind == "i" else x
    wide = entry_type(x.dtype)
    return (~rank if largest else rank).to(unsigned).to(wide).binary("shl", 32) | position.to(_POSITION).to(wide)


def position_of(item: Register) -> Register:
    return item.to(INT32).to(WORD)


class Heap:
    """The first `count` of `items`, with the smallest on top or, if `falling`, the largest."""

    def __init__(self, f: Function, items: Pointer, count: Register, falling: bool) -> None:
        self.f, self.items, self.count, self._falling = f, items, Variable(count), falling
        with f.loop(0, count // 2) as n:
            place = count // 2 - n - 1
            self.sink(items[place], place)

    def _above(self, a: Register, b: Register) -> Register:
        return a > b if self._falling else a < b

    def sink(self, item: Register, start: Register) -> None:
        """Puts `item` in the place of the one at `start`, or as far below as it belongs."""
        f, items, count, hole = self.f, self.items, self.count.get(), Variable(start)
        with f.forever() as placed:
            left = hole.get() * 2 + 1
            f.leave_if(left >= count, placed)
            right = (left + 1).at_most(count - 1)
            # In arithmetic, since no processor could predict this as a branch.
            child = left + self._above(items[right], items[left]).to(WORD)
            f.leave_if(self._above(item, items[child]), placed)
            items[hole.get()] = items[child]
            hole.set(child)
        items[hole.get()] = item

    def pop(self) -> Register:
        top = self.items[0]
        self.count.set(self.count.get() - 1)
        self.sink(self.items[self.count.get()], self.f.constant(0))
        return top
