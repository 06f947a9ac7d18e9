"""The direct method on operands of 16 bits, where `precision` allows that. `narrowing.py` has the formats."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from tensmith.backends.cpu import narrowing
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.driver import Packed, Preparing, product_kernel
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Pointer, Register
from tensmith.backends.cpu.methods.balance import Balance, reciprocal
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method, needs_one_float_matrix, needs_trained_weights, tile_cost
from tensmith.backends.cpu.microkernels import Microkernel, narrow_microkernel
from tensmith.backends.cpu.product import Product
from tensmith.graph import sizes
from tensmith.graph.dtypes import INT32, Array
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Weight

# In multiply-adds: starting a row, rounding one of its elements, and scaling one of a block's sums.
STARTING, ROUNDING, SCALING = 600, 7, 5


def _in_lanes(matrices: Array, microkernel: Microkernel, balance: Balance) -> Iterator[Array]:
    depth, factors = len(balance.steps), reciprocal(balance.steps)[:, None] if microkernel.step.scaled else 1

    def columns_of(some: slice) -> Array:
        return narrowing.narrowed(microkernel, np.multiply(matrices[0, ..., some].reshape(depth, -1), factors))

    return microkernel.panels(matrices.shape[-1]).pack(cast(int, narrowing.lanes_for(microkernel, depth)), columns_of)


def _joined(
    k: Emitter, piece: Callable[[Register], Pointer], pieces: int, length: int, factors: Sequence[Buffer]
) -> Pointer:
    """A row's pieces, one after another and times its factors."""
    joined = k.scratch(pieces * length)
    with k.loop(0, pieces) as nth:
        source = piece(nth)

        def copy(d: Register) -> None:
            x, place = (source + d).load(k.lanes.count, k.lanes.mask), nth * length + d
            for each in factors:
                x = x * (k.pointer(each) + place).load(k.lanes.count, k.lanes.mask)
            (joined + place).store(x, k.lanes.mask)

        k.vector_loop(sizes.index("step", length), 0, length, 4 * k.isa.lanes, copy)
    return joined


class Narrow(Method):
    def __init__(self, precision: str) -> None:
        self.name = precision

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if isa.precision != self.name:
            return f'the precision is not "{self.name}"'
        if isa.narrow is None:
            return "on this processor it is no faster than float32"
        return needs_one_float_matrix(layer, fewest_channels=1)

    def inaccurate(self, layer: Layer) -> str | None:
        return needs_trained_weights(layer)

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        assert isa.narrow
        blocks = sizes.ceildiv(layer.depth, narrowing.BLOCK) if narrow_microkernel(isa).step.scaled else 0
        each_row = STARTING + ROUNDING * layer.depth + SCALING * blocks * sizes.round_up(layer.columns, isa.lanes)
        return (
            tile_cost(layer.rows, layer.depth, layer.columns, isa) * isa.narrow.percent // 100 + layer.rows * each_row
        )

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        """An int16 block has one scale, so each input is first scaled by the size of its weights: units drop out."""
        microkernel = narrow_microkernel(isa)
        count = narrowing.lanes_for(microkernel, layer.depth) * microkernel.panels(layer.columns).padded
        packed = Buffer(INT32, (count,), Weight(layer.known, _in_lanes, (microkernel, layer.balance)))
        return (packed, plain_weight(layer.balance.steps)) if microkernel.step.scaled else (packed,)

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        microkernel, lanes, (packed, *factors) = narrow_microkernel(target.isa), target.isa.lanes, weights
        pieces, length = cast(tuple[int, int], (sizes.product(product.taps), product.depth))
        depth = cast(int, narrowing.lanes_for(microkernel, pieces * length))

        def write(k: Emitter, piece: Callable[[Register], Pointer], row: Pointer) -> None:
            as_it_lies = pieces == 1 and not factors
            source = piece(k.f.constant(0)) if as_it_lies else _joined(k, piece, pieces, length, factors)
            k.run(narrowing.row_function(microkernel), row, source, pieces * length)

        unit = narrowing.BLOCK_LANES if microkernel.step.scaled else 1
        preparing = Preparing(depth, depth + 2 * lanes, unit, write)
        return product_kernel(product, Packed(packed, lambda _: 0, preparing, microkernel), target)
