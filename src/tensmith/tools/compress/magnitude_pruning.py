"""Magnitude pruning: the smallest weights become 0, and the others are fitted to make up for them."""

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Graph
from tensmith.tools.compress.layers import Layer, rebuilt, replacing
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.samples import Samples
from tensmith.tools.compress.statistics import moments_of

# The fit stops when every output's residual has fallen by this factor, or after this many steps.
_TOLERANCE, _MOST_STEPS = 1e-2, 25


def sparsified(network: Network, amount: float, samples: Samples, refit: bool) -> tuple[Graph, dict[Layer, int]]:
    """The graph, and how many weights of each layer are not 0."""
    layers = [layer for layer in network.layers if layer.node.op in ("Conv", "ConvTranspose", "MatMul")]
    weights = {layer: (np.where(_largest(layer.weight, amount), layer.weight, 0), layer.bias) for layer in layers}
    for layer, moments in moments_of(network, samples, network.products if refit and amount else []):
        if moments:
            matrix = np.ascontiguousarray(layer.matrix)
            fitted = _refitted(matrix, layer.matrix_of(weights[layer][0]) != 0, moments.covariance())
            weights[layer] = layer.weight_of(fitted), moments.corrected_bias(matrix, fitted)
    graph = rebuilt(network.graph, replacing(layers, lambda layer, x: layer.in_float(x, *weights[layer])))
    return graph, {layer: int(np.count_nonzero(weight)) for layer, (weight, _) in weights.items()}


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
