"""The direct method with paired steps, which `pairing.py` explains. Here are its price and its weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from tensmith.backends.cpu import pairing
from tensmith.backends.cpu.driver import Packed, Preparing
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Pointer, Register
from tensmith.backends.cpu.methods import remade
from tensmith.backends.cpu.methods.balance import Balance, balanced
from tensmith.backends.cpu.methods.direct import Direct
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import (
    needs_one_float_matrix,
    needs_ordinary_weights,
    solid_steps,
    tile_cost,
)
from tensmith.backends.cpu.panels import Panels, Reader
from tensmith.backends.cpu.product import Product
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.runtime.system import host_architecture
from tensmith.schedule.storage import Buffer, plain_weight, whole
from tensmith.schedule.weights import Constant, Weight
from tensmith.schedule.work import Loops, filling


def _signs(depth: int) -> Array:
    """With random signs the products x0 x1 cancel, even if all inputs are positive, and the sums stay small."""
    return np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), depth)


def _in_triples(matrices: Array, scales: Balance, panels: Panels, only_terms: bool) -> Iterator[Array]:
    """First each column's sum of w0 w1 and its scale, then the weights, with zeros up to a whole number of triples."""
    depth, signs = len(scales.steps), _signs(len(scales.steps))[:, None]

    def weights(some: slice) -> Array:
        even = np.zeros((pairing.padded_depth(depth), some.stop - some.start), FLOAT32)
        np.multiply(balanced(matrices, scales, some), signs, out=even[:depth])
        return even

    def terms(some: slice) -> Array:
        parts = (
            weights(slice(c, min(c + panels.width, some.stop))) for c in range(some.start, some.stop, panels.width)
        )
        own = [np.einsum("dc,dc->c", w[0 :: pairing.TRIPLE], w[1 :: pairing.TRIPLE], dtype=np.float64) for w in parts]
        return np.stack([np.concatenate(own).astype(FLOAT32), scales.columns[some]])

    yield from panels.pack(2, terms)
    yield from () if only_terms else panels.pack(pairing.padded_depth(depth), weights)


class Paired(Direct):
    name = "paired"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        if not isa.pairs:
            return "this processor has no idle adders"
        if isa.architecture not in (None, host_architecture()):
            return "LLVM can read the assembly of its host alone"
        if cast(int, layer.rows) < isa.fetch_cost:
            return "with so few rows, fetching the weights takes all of the time"
        return needs_one_float_matrix(layer, fewest_channels=1)

    def inaccurate(self, layer: Layer) -> str | None:
        return needs_ordinary_weights(layer)

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        # As measured, for one row: preparing it, and correcting its sums.
        extra = 60 * isa.lanes + 5 * layer.depth + 3 * sizes.round_up(layer.columns, isa.lanes)
        multiplying = tile_cost(layer.rows, layer.depth, layer.columns, isa) * isa.pairing.percent // 100
        fetching = tile_cost(0, layer.depth, layer.columns, isa)
        return sizes.maximum(multiplying, fetching) + layer.rows * extra * isa.pairing.preparing + remade.cost(layer)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        scales, panels, depth = layer.balance, layer.panels(isa), cast(int, layer.depth)
        only_terms = remade.is_remade(layer)
        steps = 2 if only_terms else 2 + pairing.padded_depth(depth)
        packed = Buffer(
            FLOAT32, (steps * panels.padded,), Weight(layer.known, _in_triples, (scales, panels, only_terms))
        )
        sources = remade.kept(layer, _signs(depth)) if only_terms else ()
        return *sources, packed, plain_weight(scales.steps * _signs(depth)), *solid_steps(layer)

    def prepared(
        self, layer: Layer, isa: InstructionSet, weights: Sequence[Buffer]
    ) -> tuple[list[Loops], Sequence[Buffer]]:
        if not remade.is_remade(layer):
            return [], weights
        panels, weight, terms = layer.panels(isa), remade.balanced(weights), whole(weights[3])
        start, depth = cast(int, terms.shape[0]), pairing.padded_depth(cast(int, layer.depth))

        def element(step: Size, column: Size) -> Iterable[tuple[Size, Expr]]:
            return [(step, expr.when(sizes.less(step, layer.depth), weight(step, column), 0))]

        packed = Buffer(FLOAT32, (start + depth * panels.padded,))
        copying = filling(whole(packed).narrowed(0, 0, start), terms.tensor)
        return [copying, *remade.in_panels(packed, start, panels, depth, depth, element)], (packed, *weights[4:])

    def readers(self, layer: Layer, isa: InstructionSet) -> dict[Constant, Reader]:
        return {}

    def operands(self, p: Product, weights: Sequence[Buffer]) -> tuple[Product, Packed]:
        isa, (pieces, length) = p.microkernel.isa, cast(tuple[int, int], (sizes.product(p.taps), p.depth))
        depth = pairing.padded_depth(pieces * length)

        def write(k: Emitter, piece: Callable[[Register], Pointer], row: Pointer) -> None:
            pairing.prepare_row(k.f, isa.lanes, piece, pieces, length, row, *map(k.pointer, weights[1:]))

        preparing = Preparing(depth, pairing.row_length(depth, isa), pairing.TRIPLE, write)
        return p, Packed(weights[0], lambda _: 2 * p.panels.padded, preparing, is_paired=True)
