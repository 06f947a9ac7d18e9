"""The direct method on operands of 16 bits, where `precision` allows that. `narrowing.py` has the formats."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from tensmith.backends.cpu import narrowing
from tensmith.backends.cpu.driver import Packed, Preparing
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Pointer, Register
from tensmith.backends.cpu.methods.balance import Balance, reciprocal
from tensmith.backends.cpu.methods.direct import Direct, packed_for_passes, pass_order
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import needs_one_float_matrix, needs_trained_weights, tile_cost
from tensmith.backends.cpu.microkernels import Microkernel, narrow_microkernel
from tensmith.backends.cpu.panels import Reader
from tensmith.backends.cpu.product import Product
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT32, Array
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Constant, Weight

# In multiply-adds: starting a row, rounding one of its elements, and scaling one of a block's sums.
STARTING, ROUNDING, SCALING = 600, 7, 5


def needs_precision(isa: InstructionSet, *allowed: str) -> str | None:
    if isa.precision not in allowed:
        return "the precision is not " + " or ".join(f'"{name}"' for name in allowed)
    return None if isa.narrow else "on this processor it is no faster than float32"


def narrow_cost(rows: Size, depth: Size, columns: Size, isa: InstructionSet) -> Size:
    """With the rounding of the rows. Half as many bytes are fetched, whatever the step's speed."""
    assert isa.narrow
    blocks = sizes.ceildiv(depth, narrowing.BLOCK) if narrow_microkernel(isa).step.scaled else 0
    each_row = STARTING + ROUNDING * depth + SCALING * blocks * sizes.round_up(columns, isa.lanes)
    fetching = tile_cost(0, depth, columns, isa) // 2
    return sizes.maximum(tile_cost(rows, depth, columns, isa) * isa.narrow.percent // 100, fetching) + rows * each_row


def _in_lanes(matrices: Array, microkernel: Microkernel, balance: Balance, order: tuple[int, int]) -> Iterator[Array]:
    depth, factors = len(balance.steps), reciprocal(balance.steps)[:, None] if microkernel.step.scaled else 1

    def words_of(some: slice) -> Array:
        return narrowing.narrowed(microkernel, np.multiply(matrices[0, ..., some].reshape(depth, -1), factors))

    steps = cast(int, narrowing.lanes_for(microkernel, depth))
    return packed_for_passes(microkernel, (steps, matrices.shape[-1]), words_of, *order)


def _joined(k: Emitter, piece: Callable[[Register], Pointer], pieces: int, length: int) -> Pointer:
    """A row's pieces, one after another."""
    joined = k.scratch(pieces * length)
    with k.loop(0, pieces) as nth:
        source = piece(nth)

        def copy(d: Register) -> None:
            (joined + (nth * length + d)).store((source + d).load(k.lanes.count, k.lanes.mask), k.lanes.mask)

        k.vector_loop(sizes.index("step", length), 0, length, 4 * k.isa.lanes, copy)
    return joined


class Narrow(Direct):
    def __init__(self, precision: str) -> None:
        self.name = precision

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        return needs_precision(isa, self.name) or needs_one_float_matrix(layer, fewest_channels=1)

    def inaccurate(self, layer: Layer) -> str | None:
        return needs_trained_weights(layer)

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return narrow_cost(layer.rows, layer.depth, layer.columns, isa)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        """An int16 block has one scale, so each input is first scaled by the size of its weights: units drop out."""
        microkernel = narrow_microkernel(isa)
        count = narrowing.lanes_for(microkernel, layer.depth) * microkernel.panels(layer.columns).padded
        order = (1, 0) if layer.given == FLOAT32 else pass_order(layer, isa)
        packed = Buffer(INT32, (count,), Weight(layer.known, _in_lanes, (microkernel, layer.balance, order)))
        return (packed, plain_weight(layer.balance.steps)) if microkernel.step.scaled else (packed,)

    def readers(self, layer: Layer, isa: InstructionSet) -> dict[Constant, Reader]:
        return {}

    def operands(self, p: Product, weights: Sequence[Buffer]) -> tuple[Product, Packed]:
        microkernel, (packed, *factors) = narrow_microkernel(p.microkernel.isa), weights
        if p.layer.given != FLOAT32:
            return p, Packed(packed, lambda _: 0)
        pieces, length = cast(tuple[int, int], (sizes.product(p.taps), p.depth))
        depth = cast(int, narrowing.lanes_for(microkernel, pieces * length))

        def write(k: Emitter, piece: Callable[[Register], Pointer], row: Pointer) -> None:
            source = piece(k.f.constant(0)) if pieces == 1 else _joined(k, piece, pieces, length)
            function = narrowing.row_function(microkernel, pieces * length, weighted=bool(factors))
            k.run(function, row, source, k.pointer(factors[0]) if factors else 0)

        stride = narrowing.row_length(microkernel, pieces * length)
        unit = narrowing.block_lanes(microkernel) if microkernel.step.scaled else 1
        return p, Packed(packed, lambda _: 0, Preparing(depth, stride, unit, write), microkernel)
