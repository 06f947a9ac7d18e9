"""Matrices of codes with a scale for each block of a column: how they are described, packed and looked up.

A lane holds a word of one column's codes, as they follow each other in depth. So packing only moves whole words, and
the one packed form serves every kernel. Scales and zero points go into panels of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tensmith.backends.cpu.halves import narrowest, readable
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.panels import LANE, Panels, Reader
from tensmith.graph import expr
from tensmith.graph.dtypes import FLOAT32, INT32, UINT8, Array, DType
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Constant, Weight

# Steps that are summed before their scale is applied, if a block is not shorter. With more, 16-bit sums could overflow.
LONGEST_SPAN = 32


@dataclass(frozen=True)
class Coding:
    """A weight is (code - zero) * scale, or table[code] * scale."""

    bits: int
    block: int  # Steps that share a scale. 0 is all of them.
    scale_type: DType = FLOAT32
    zero: int | DType = 0  # The one zero point, or the type of those that are stored like the scales.
    has_table: bool = False
    may_round: bool = False  # Whether the file allows the activations to be rounded to int8.

    @property
    def per_word(self) -> int:
        return 8 * LANE // self.bits

    @property
    def span(self) -> int:
        return math.gcd(self.block, LONGEST_SPAN)

    @property
    def name(self) -> str:
        return "_".join(map(str, (self.bits, self.block, self.scale_type, self.zero, int(self.has_table))))

    def padded(self, depth: int) -> int:
        return depth + -depth % self.span

    def blocks(self, depth: int) -> int:
        return -(-depth // self.block) if self.block else 1


def coding_of(matrix: Value, isa: InstructionSet) -> tuple[Coding, tuple[Constant, ...]] | None:
    """With the codes, the scales, and the zero points or the table. None unless the blockwise kernels can read it."""
    node = matrix.node
    if node is None or node.op != "UnpackWeights" or matrix.rank != 2 or node.attrs["axis"] != 0:
        return None
    arrays = [v.array for v in node.operands if v.array is not None]
    if len(arrays) < len(node.operands) or not arrays[0].size:
        return None
    (codes, scales, zeros, *table), (block, across), bits = arrays, node.attrs["blocks"], node.attrs["bits"]
    if across != 1 or (table and (bits != 4 or zeros.any())):
        return None
    zero = int(zeros.item()) if zeros.size == 1 and zeros.dtype == UINT8 else zeros.dtype
    stored = [Constant(x) for x in (codes, scales, *(table or ([] if isinstance(zero, int) else [zeros])))]
    scale_type = readable(stored[1].examined(narrowest), isa)
    one_block = len(scales) == len(zeros) == 1
    coding = Coding(bits, 0 if one_block else block, scale_type, zero, bool(table), node.attrs["may_round"])
    return (coding, tuple(stored)) if coding.span % coding.per_word == 0 else None


def _in_words(codes: Array, panels: Panels, words: int) -> Iterator[Array]:
    def columns_of(some: slice) -> Array:
        columns, kept = np.zeros((some.stop - some.start, words * LANE), UINT8), min(len(codes), words * LANE)
        columns[:, :kept] = codes[:kept, some].T
        return columns.view(INT32).T

    return (np.ascontiguousarray(piece).view(UINT8) for piece in panels.pack(words, columns_of))


def _in_panels(matrix: Array, panels: Panels, blocks: int) -> Iterator[Array]:
    whole = np.broadcast_to(matrix, (blocks, cast(int, panels.columns)))
    return panels.pack(blocks, lambda some: whole[:, some])


def packed(coding: Coding, sources: Sequence[Constant], depth: int, panels: Panels) -> tuple[Buffer, ...]:
    (codes, scales, *extra), words, blocks = sources, coding.padded(depth) // coding.per_word, coding.blocks(depth)
    rest = [plain_weight(table.array) for table in extra if coding.has_table]
    planes = [(scales, coding.scale_type), *((zeros, zeros.array.dtype) for zeros in extra if not coding.has_table)]
    return (
        Buffer(UINT8, (words * LANE * panels.padded,), Weight(codes, _in_words, (panels, words))),
        *(Buffer(dtype, (blocks * panels.padded,), Weight(x, _in_panels, (panels, blocks))) for x, dtype in planes),
        *rest,
    )


def readers(coding: Coding, sources: Sequence[Constant], depth: int, panels: Panels) -> dict[Constant, Reader]:
    """Of the codes, the scales and the zero points, once they are packed."""
    buffers = packed(coding, sources, depth, panels)
    words = coding.padded(depth) // coding.per_word

    def byte(place: Size, column: Size) -> Expr:
        return expr.load(buffers[0], UINT8, panels.offset(words, place // LANE, column) * LANE + place % LANE)

    def plane(buffer: Buffer) -> Reader:
        return lambda block, column: expr.load(buffer, buffer.dtype, panels.offset(coding.blocks(depth), block, column))

    found = dict(zip(sources[1:], map(plane, buffers[1 : 2 if coding.has_table else 3]), strict=False))
    # Packing drops the codes that only fill the last block, but a lookup may read those too.
    return found | ({sources[0]: byte} if len(sources[0].array) <= words * LANE else {})
