"""A MatMul or a convolution as the methods see it when they are asked whether they apply and what they cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tensmith.backends.cpu.coding import Coding, coding_of
from tensmith.backends.cpu.halves import FEWEST_WEIGHTS, narrowest, readable
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.methods.balance import Balance, balance_of
from tensmith.backends.cpu.microkernels import Microkernel, may_saturate, narrow_microkernel
from tensmith.backends.cpu.panels import Panels
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT8, DType
from tensmith.graph.nodes import Node, Value
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.window import Window
from tensmith.schedule.lowering import CONVOLUTIONS
from tensmith.schedule.weights import Constant

# With fewer channels than this, a tap is too short a loop: the taps of a row are read as one, from a padded copy.
FEW_CHANNELS = 8
NO_WINDOW = Window((), (), (), ())


@dataclass(frozen=True)
class Layer:
    """`groups` products, each of `channels` at every tap of a window by `columns`, at every output position.

    A MatMul is the case whose window has no axes, and whose `batch` is all of its rows.
    """

    batch: Size
    extents: Shape  # Of the output, along the window's axes.
    groups: Size
    channels: Size
    columns: Size
    window: Window
    dtype: DType  # Of the weights.
    is_constant: bool  # Whether the weights are plain numbers, known when compiling.
    # As (matrix, tap, channel, column). The search does not know them yet, and takes them to be ordinary.
    weights: Constant | None = None
    joins_taps: bool = False  # Whether the taps along the last axis lie side by side in memory, and are read as one.
    stored: DType = FLOAT32  # What float weights are kept in: 16 bits, where that loses nothing.
    given: DType = FLOAT32  # What float rows arrive in: see `narrow_buffers.py`.
    fewest_rows: int = 0  # That a call may have, unless it has none.
    coding: Coding | None = None  # Of weights that are codes. `weights` then holds those, as (byte, column).
    scales: tuple[Constant, ...] = ()  # And this their scales, and their zero points or table.

    @staticmethod
    def of(node: Node, right: Shape, out: Shape, is_constant: bool) -> Layer:
        """The shapes of its right side and its result are given, since a tile of it has smaller ones than the node."""
        dtype = INT8 if node.op.startswith("Byte") else FLOAT32
        if node.op in CONVOLUTIONS:
            window = Window(right[2:], node.attrs["strides"], node.attrs["dilations"], node.attrs["pads"])
            groups = node.attrs["group"]
            return Layer(out[0], out[2:], groups, right[1], right[0] // groups, window, dtype, is_constant)
        stacked = stacked_axes(right, len(out))
        rows, groups = sizes.product(out[stacked:-1]), sizes.product(out[:stacked])
        return Layer(rows, (), groups, right[-2], out[-1], NO_WINDOW, dtype, is_constant)

    def with_weights(self, right: Value, isa: InstructionSet) -> Layer:
        """With what is known of its right side."""
        if (weights := right.array) is None:
            coded = None if self.window.kernel else coding_of(right, isa)
            if coded is None or right.shape != (self.channels, self.columns):
                return self
            return replace(self, coding=coded[0], weights=coded[1][0], scales=coded[1][1:])
        if self.window.kernel:
            matrices = weights.reshape(cast(tuple[int, ...], (self.groups, self.columns, self.channels, self.taps)))
            known = Constant(matrices.transpose(0, 3, 2, 1))
        else:
            known = Constant(weights.reshape(int(np.prod(weights.shape[:-2])), 1, *weights.shape[-2:]))
        narrows = self.dtype == FLOAT32 and weights.size >= FEWEST_WEIGHTS
        stored = readable(known.examined(narrowest), isa) if narrows else FLOAT32
        return replace(self, weights=known, stored=stored, fewest_rows=sizes.evaluate(self.rows, lambda _: 1))

    def without_weights(self) -> Layer:
        """What its code depends on."""
        return replace(self, weights=None, scales=())

    def at(self, number: Callable[[Size], int]) -> Layer:
        """With numbers for its sizes."""
        named = {name: number(getattr(self, name)) for name in ("batch", "groups", "channels", "columns")}
        window = replace(self.window, kernel=tuple(max(number(n), 1) for n in self.window.kernel))
        return replace(self, extents=tuple(map(number, self.extents)), window=window, **named)  # type: ignore[arg-type]

    @property
    def rows(self) -> Size:
        return self.batch * sizes.product(self.extents)

    @property
    def taps(self) -> Size:
        return sizes.product(self.window.kernel)

    @property
    def depth(self) -> Size:
        return self.taps * self.channels

    @property
    def pieces(self) -> Size:
        """The runs of memory that a row is read from."""
        return sizes.product(self.window.kernel[:-1]) if self.joins_taps else self.taps

    @property
    def known(self) -> Constant:
        assert self.weights
        return self.weights

    @property
    def balance(self) -> Balance:
        """For a method that `needs_ordinary_weights`, and has them."""
        found = self.known.examined(balance_of)
        assert isinstance(found, Balance)
        return found

    def is_depthwise(self, isa: InstructionSet) -> bool:
        """Or as good as: a tile would leave half of its lanes idle on such groups."""
        if not self.window.kernel or self.groups == 1 or self.columns != self.channels:
            return False
        return self.channels == 1 or (self.dtype == FLOAT32 and isa.lanes % (2 * cast(int, self.channels)) == 0)

    def microkernel(self, isa: InstructionSet) -> Microkernel:
        """The fastest that is exact for these weights, whatever the activations."""
        if self.dtype == FLOAT32:
            return Microkernel(isa) if self.given == FLOAT32 else narrow_microkernel(isa)
        is_safe = isa.byte_step == "words" and self.weights and not self.weights.examined(may_saturate)
        return Microkernel(isa, "pairs" if is_safe else isa.byte_step)

    def panels(self, isa: InstructionSet) -> Panels:
        return self.microkernel(isa).panels(self.columns)


def stacked_axes(right: Shape, rank: int) -> int:
    """How many leading axes of a MatMul pick a matrix. Those along which the right side stays just add rows."""
    return max((axis + 1 for axis, n in enumerate(right[:-2], rank - len(right)) if n != 1), default=0)
