"""The direct method with paired steps, which `pairing.py` explains. Here are its price and its weights."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from tensmith.backends.cpu import pairing
from tensmith.backends.cpu.driver import Packed
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.methods.direct import Direct
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import FETCH_COST, needs_one_float_matrix, needs_ordinary_weights, tile_cost
from tensmith.backends.cpu.panels import Panels
from tensmith.backends.cpu.product import Product
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.sizes import Size
from tensmith.runtime.system import host_architecture
from tensmith.schedule.storage import Buffer, plain_weight
from tensmith.schedule.weights import Weight

# Its time as a share of the plain tile's: two thirds on a core of its own, but more on one that runs two threads.
PERCENT = 80


def _power_of_two(mean_squares: Array) -> Array:
    """Near the root, or 0 for 0."""
    root: Array = np.ldexp(np.sign(mean_squares), np.frexp(mean_squares)[1] // 2).astype(FLOAT32)
    return root


def _reciprocal(scales: Array) -> Array:
    return 1 / np.where(scales, scales, np.inf)


class _Scales:
    """A (depth, columns) matrix is `steps[:, None] * balanced * columns`."""

    def __init__(self, matrices: Array) -> None:
        matrix = matrices.reshape(-1, matrices.shape[-1])
        with np.errstate(all="ignore"):
            squares = np.einsum("dc,dc->c", matrix, matrix)
            by_step = np.einsum("dc,dc,c->d", matrix, matrix, _reciprocal(squares))
            steps = _power_of_two(by_step / by_step.max())
            by_column = np.einsum("dc,dc,d->c", matrix, matrix, _reciprocal(steps) ** 2) / len(matrix)
        underflows = matrix[:, squares < pairing.SMALLEST].any() or matrix[steps == 0].any()
        self.in_range = bool((squares < pairing.LARGEST).all() and np.isfinite(by_column).all() and not underflows)
        self.columns = _power_of_two(by_column)
        # With random signs the products x0 x1 cancel, even if all inputs are positive, and the sums stay small.
        self.steps: Array = steps * np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), len(matrix))


def _balanced(matrices: Array, scales: _Scales, panels: Panels) -> Iterator[Array]:
    """First each column's sum of w0 w1 and its scale, then the weights, with zeros up to a whole number of triples."""
    depth = len(scales.steps)

    def weights(some: slice) -> Array:
        even = np.zeros((pairing.padded_depth(depth), some.stop - some.start), FLOAT32)
        np.multiply(matrices[..., some].reshape(depth, -1), _reciprocal(scales.steps)[:, None], out=even[:depth])
        even *= _reciprocal(scales.columns[some])
        return even

    def terms(some: slice) -> Array:
        parts = (
            weights(slice(c, min(c + panels.width, some.stop))) for c in range(some.start, some.stop, panels.width)
        )
        own = [np.einsum("dc,dc->c", w[0 :: pairing.TRIPLE], w[1 :: pairing.TRIPLE], dtype=np.float64) for w in parts]
        return np.stack([np.concatenate(own).astype(FLOAT32), scales.columns[some]])

    yield from panels.pack(2, terms)
    yield from panels.pack(pairing.padded_depth(depth), weights)


class Paired(Direct):
    name = "paired"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        # LLVM can read the assembly of its host alone.
        if not isa.pairs or isa.architecture != host_architecture():
            return "this processor has no idle adders"
        if cast(int, layer.rows) < FETCH_COST:
            return "with so few rows, fetching the weights takes all of the time"
        return needs_one_float_matrix(layer, fewest_channels=1)

    def inaccurate(self, layer: Layer) -> str | None:
        if reason := needs_ordinary_weights(layer):
            return reason
        return None if layer.known.examined(_Scales).in_range else "its weights are too large or too small to balance"

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        # As measured, for one row: preparing it, and correcting its sums.
        extra = 60 * isa.lanes + 5 * layer.depth + 3 * sizes.round_up(layer.columns, isa.lanes)
        return tile_cost(layer.rows, layer.depth, layer.columns, isa) * PERCENT // 100 + layer.rows * extra

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        scales, panels = layer.known.examined(_Scales), layer.panels(isa)
        size = (2 + pairing.padded_depth(len(scales.steps))) * panels.padded
        return Buffer(FLOAT32, (size,), Weight(layer.known, _balanced, (scales, panels))), plain_weight(scales.steps)

    def operands(self, p: Product, weights: Sequence[Buffer]) -> tuple[Product, Packed]:
        return p, Packed(weights[0], lambda _: 2 * p.panels.padded, scales=weights[1])
