"""Magnitude pruning: the smallest weights become 0, and the others are fitted to make up for them."""

from __future__ import annotations

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph, Value, constant
from tensmith.tools.compress.layers import Current, Layer, with_layers
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Spool
from tensmith.tools.compress.statistics import moments_of

# The fit stops when every output's residual has fallen by this factor, or after this many steps.
_TOLERANCE, _MOST_STEPS = 1e-2, 25


def sparsified(
    network: Network, amount: float, samples: Spool | None, refit: bool = True
) -> tuple[Graph, dict[Layer, int]]:
    """The graph, and how many weights of each layer are not 0."""
    layers = [layer for layer in network.layers if layer.node.op in ("Conv", "ConvTranspose", "MatMul")]
    weights = {layer: np.where(_largest(layer.weight, amount), layer.weight, 0) for layer in layers}
    biases = {layer: layer.bias for layer in network.products}
    for layer, moments in moments_of(network, samples, network.products) if samples and refit and amount else ():
        matrix = np.ascontiguousarray(layer.matrix)
        fitted = _refitted(matrix, layer.matrix_of(weights[layer]) != 0, moments.covariance())
        weights[layer], biases[layer] = layer.weight_of(fitted), layer.bias + moments.bias_shift(matrix, fitted)

    def build(layer: Layer, current: Current) -> Value:
        if layer.is_product:
            return layer.in_float(current(layer.input), weights[layer], biases[layer])
        return constant(weights[layer])

    return with_layers(network.graph, layers, build), {layer: int(np.count_nonzero(w)) for layer, w in weights.items()}


def _largest(weight: Array, amount: float) -> Array:
    """Exactly the asked share is left out, even among equal weights."""
    keep, count = np.ones(weight.size, bool), round(amount * weight.size)
    if count:
        keep[np.argpartition(np.abs(weight).ravel(), count - 1)[:count]] = False
    return keep.reshape(weight.shape)


def _refitted(matrix: Array, keep: Array, covariance: Array) -> Array:
    """The matrix with zeros outside `keep` whose outputs are nearest to those of `matrix`.

    Each column is a least-squares problem on its own rows. Conjugate gradients solve them all at once, with one
    matrix product for each step, where solving them one by one would factorise a matrix for each column.
    """

    def dots(a: Array, b: Array) -> Array:
        return np.asarray(np.einsum("gkn,gkn->gn", a, b)[:, None])

    def ratio(a: Array, b: Array) -> Array:
        return np.divide(a, b, out=np.zeros_like(a), where=b > 0)

    fitted = np.where(keep, matrix, 0)
    preconditioner = keep / np.einsum("gii->gi", covariance)[..., None]
    residual = covariance @ (matrix - fitted)
    direction = preconditioner * residual
    first = size = dots(residual, direction)
    for _ in range(_MOST_STEPS):
        if (size <= _TOLERANCE**2 * first).all():
            break
        change = covariance @ direction
        step = ratio(size, dots(direction, change))
        fitted += step * direction
        residual -= step * change
        steepest = preconditioner * residual
        size, earlier = dots(residual, steepest), size
        direction = steepest + ratio(size, earlier) * direction
    return fitted
