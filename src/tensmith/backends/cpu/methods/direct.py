"""The plain sums: on weights that are packed beforehand, or on a right side that each task packs for itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.driver import Driver, Packed, pass_depth, product_kernel
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method, tile_cost
from tensmith.backends.cpu.microkernels import Microkernel
from tensmith.backends.cpu.panels import Reader
from tensmith.backends.cpu.product import Product
from tensmith.backends.cpu.two_by_two import interleaved
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT32, Array
from tensmith.graph.sizes import Shape, Size
from tensmith.schedule.storage import Buffer, Store, whole
from tensmith.schedule.weights import Constant, Weight

_NARROW = "its groups would leave most of the tile's lanes idle"


def pass_order(layer: Layer, isa: InstructionSet) -> tuple[int, int]:
    """The taps, and the steps of each that a pass reads. (1, 0) if packing can take all steps as those of one tap."""
    taps, microkernel = cast(int, layer.pieces), layer.microkernel(isa)
    steps = cast(int, layer.depth) // microkernel.step.per_lane // max(taps, 1)
    block = cast(int, pass_depth(taps, steps, layer.panels(isa), microkernel)) if taps > 1 else steps
    return (taps, block) if block < steps or (microkernel.step.lanewise and steps % 2) else (1, 0)


def _reordered(words: Array, taps: int, block: int) -> Array:
    if taps == 1:
        return words
    by_tap = words.reshape(taps, -1, words.shape[1])
    return np.concatenate(
        [by_tap[:, d : d + block].reshape(-1, words.shape[1]) for d in range(0, by_tap.shape[1], block)]
    )


def packed_for_passes(
    microkernel: Microkernel, shape: tuple[int, int], words_of: Callable[[slice], Array], taps: int, block: int
) -> Iterator[Array]:
    """A panel holds its steps in the order in which the passes read them. `shape` is the steps and the columns."""
    steps, columns = shape
    panels = microkernel.panels(columns).pack(steps, lambda some: _reordered(words_of(some), taps, block))
    if not microkernel.step.lanewise:
        return panels
    in_tap = _reordered(np.tile(np.arange(steps // taps), taps)[:, None], taps, block)
    return (interleaved(some, np.flatnonzero(in_tap % 2)) for some in panels)


def _in_passes(matrices: Array, microkernel: Microkernel, taps: int, block: int) -> Iterator[Array]:
    steps = matrices.shape[1] * matrices.shape[2] // microkernel.step.per_lane

    def words_of(some: slice) -> Array:
        return microkernel.words(matrix[..., some].reshape(steps * microkernel.step.per_lane, some.stop - some.start))

    for matrix in matrices:  # noqa: B007  (`words_of` reads it)
        yield from packed_for_passes(microkernel, (steps, matrices.shape[-1]), words_of, taps, block)


def in_passes(layer: Layer, isa: InstructionSet, channels: int) -> Buffer:
    """The float weights of one matrix, for a tile that takes that many channels of every tap at once."""
    order = (layer.taps, channels) if channels < cast(int, layer.channels) else (1, 0)
    form = Weight(layer.known, _in_passes, (layer.microkernel(isa), *order))
    return Buffer(layer.stored, (1, layer.depth * layer.panels(isa).padded), form)


def _column_totals(matrices: Array, factor: int) -> Iterator[Array]:
    yield matrices.sum((1, 2), dtype=INT32) * factor


class Direct(Method):
    name = "direct"
    runs_by_rows = True

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if not layer.is_constant:
            return "its weights are compressed or computed at run time"
        return _NARROW if layer.is_depthwise(isa) else None

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return layer.groups * tile_cost(layer.rows, layer.depth, layer.columns, isa)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        microkernel, panels, count = layer.microkernel(isa), layer.panels(isa), len(layer.known.array)
        steps = layer.depth // microkernel.step.per_lane
        form = Weight(layer.known, _in_passes, (microkernel, *pass_order(layer, isa)))
        packed = Buffer(
            layer.stored if layer.dtype == FLOAT32 else microkernel.step.dtype, (count, steps * panels.padded), form
        )
        if not microkernel.step.activation_offset:
            return (packed,)
        totals = Weight(layer.known, _column_totals, (microkernel.step.activation_offset,))
        return packed, Buffer(INT32, (count, layer.columns), totals)

    def readers(self, layer: Layer, isa: InstructionSet) -> dict[Constant, Reader]:
        if layer.dtype != FLOAT32 or layer.groups != 1 or layer.window.kernel:
            return {}
        (packed,), panels, depth = self.weights(layer, isa), layer.panels(isa), cast(int, layer.depth)
        return {Constant(layer.known.array[0, 0]): lambda *i: expr.load(packed, packed.dtype, panels.offset(depth, *i))}

    def operands(self, p: Product, weights: Sequence[Buffer]) -> tuple[Product, Packed]:
        packed, *owed = weights

        def store(stack: Shape, row: Shape, column: Size) -> Store:
            plain, due = p.store(stack, row, column), whole(owed[0]).tensor[p.matrix(stack), column]
            value = expr.rewrite(plain.value, lambda e: e + due if e.op == "computed" else e)
            return replace(plain, value=value)

        return replace(p, store=store) if owed else p, Packed(packed, lambda stack: p.matrix(stack) * packed.shape[1])

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return product_kernel(*self.operands(product, weights), target)

    def generate_rows(
        self, k: Emitter, product: Product, weights: Sequence[Buffer], first: Register, end: Register
    ) -> None:
        pixels = k.size(sizes.product(product.rows[2:]))
        Driver(*self.operands(product, weights), k).run_rows(first * pixels, end * pixels)


class Repacked(Method):
    """For the product of two activations, and for compressed filters, which are expanded only a panel at a time."""

    name = "repacked"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if layer.is_constant or layer.coding:
            return "its weights can be packed once, beforehand"
        return _NARROW if layer.is_depthwise(isa) else None

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        return layer.groups * layer.rows * layer.depth * sizes.round_up(layer.columns, isa.lanes)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        return ()

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return product_kernel(product, None, target)
