"""Prepares an input that is rounded row by row, and predicts what the rounding will cost.

A row has one scale, so a few large channels leave the others with few levels. In a language model some are large in
every row, and nearly constant: they are taken off, and their product goes into the bias. Others are divided down,
and their weights multiplied up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensmith.frontend.write.builder import KEPT
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import Graph, Value
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import Grid

# So many rows of an input, from so many batches, and so many columns of a matrix stand for all.
_ROWS, _BATCHES, _COLUMNS = 512, 16, 512
_FEWEST_ROWS = 16
# gain = size of the channel ** a / size of its weights ** b.
_EXPONENTS = ((0.5, 0), (0.5, 0.5))
_QUIETEST = 1 / 64
# Each step takes time, so the noise must be worth lowering, and must fall by this factor.
_NEGLIGIBLE, _WORTHWHILE = 1.5e-4, 1.3


@dataclass(frozen=True)
class RowForm:
    """(x - shift) / gains is what is rounded. `noise` is a share of the power of a row's outputs."""

    shift: Array | None = None
    gains: Array | None = None
    noise: float = 0
    is_rounded: bool = True  # Otherwise only the weights are. They too err less on an input in this form.


def rows_of(network: Network, samples: Samples, layers: Iterable[Layer]) -> dict[Value, Array]:
    """Some of each input's finite rows."""
    random, found = np.random.default_rng(0), dict[Value, list[Array]]()
    batches = min(len(samples), _BATCHES)
    for seen in network.activations((layer.input for layer in layers), samples, batches):
        for value, x in seen.items():
            if sum(map(len, own := found.setdefault(value, []))) < _ROWS:
                rows = x.reshape(-1, x.shape[-1])
                rows = rows[random.permutation(len(rows))[: -(-_ROWS // batches)]]
                own.append(rows[np.isfinite(rows).all(1)])
    return {value: rows for value, own in found.items() if len(rows := np.concatenate(own)) >= _FEWEST_ROWS}


def without_units(graph: Graph) -> set[Value]:
    """The values behind a norm or a table. Made-up inputs give those the sizes that real ones do."""
    found: set[Value] = set()
    for node in graph.nodes:
        op = node.attrs["node"].op_type if node.op == KEPT else node.op
        is_table = op == "Gather" and node.operands[0].array is not None
        if is_table or op.endswith("Normalization") or op == "Standardize" or found.intersection(node.operands):
            found.update(node.outputs)
    return found


class Readers:
    """The layers that have one input."""

    def __init__(self, layers: Sequence[Layer], rows: Array) -> None:
        matrices = [layer.weight[:, :: -(-layer.weight.shape[1] // _COLUMNS)] for layer in layers]
        self._matrix = np.concatenate(matrices, 1).astype(float)
        self._sizes, self._energy = np.abs(self._matrix), np.square(self._matrix).mean(1)
        # A form is made from some rows, and judged on the others.
        self._seen, self._rows = rows[::2].astype(float), rows[1::2].astype(float)
        outputs = self._rows @ self._matrix
        powers = (outputs - np.median(outputs, 0)).var(1)
        self._signal = np.maximum(powers, max(np.median(powers), 1e-30))

    def best_form(self, may_rescale: bool) -> RowForm:
        best, shift = self._judged(RowForm()), np.median(self._seen, 0).astype(FLOAT32)
        best = self._better(best, [RowForm(shift)])
        centred = np.abs(self._seen - (0 if best.shift is None else best.shift))
        inputs, weights = _usual_size(centred), _usual_size(self._sizes.T)
        gains = ((inputs**a / weights**b).astype(FLOAT32) for a, b in _EXPONENTS if may_rescale)
        return self._better(best, [replace(best, gains=each) for each in gains])

    def noise_on(self, grid: Grid) -> float:
        return float(np.mean(np.square(grid.rounded(self._rows) - self._rows) @ self._energy / self._signal))

    def _better(self, old: RowForm, forms: Iterable[RowForm]) -> RowForm:
        new = min(map(self._judged, forms), key=lambda form: form.noise, default=old)
        return new if old.noise > max(_NEGLIGIBLE, _WORTHWHILE * new.noise) else old

    def _judged(self, form: RowForm) -> RowForm:
        gains = np.ones(len(self._matrix)) if form.gains is None else form.gains
        rows = (self._rows - (0 if form.shift is None else form.shift)) / gains
        from_input = np.square(np.abs(rows).max(1) / 127) * (self._energy @ np.square(gains))
        # No pair may pass 128, so few weights reach 127.
        from_weights = np.square(rows).sum(1) * np.square((self._sizes * gains[:, None]).max(0) / 100).mean()
        return replace(form, noise=float(np.mean((from_input + from_weights) / 12 / self._signal)))


def _usual_size(magnitudes: Array) -> Array:
    """Of each column, beside the largest of its row. The fourth power makes the rare large ones count."""
    shares = magnitudes / np.maximum(magnitudes.max(1, keepdims=True), 1e-30)
    sizes = np.square(np.square(shares)).mean(0) ** 0.25
    return np.asarray(np.maximum(sizes / (sizes.max() or 1), _QUIETEST))
