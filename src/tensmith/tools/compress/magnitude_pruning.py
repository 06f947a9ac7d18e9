"""Magnitude pruning: the weights that matter least become 0, and the others are fitted to make up for them."""

from collections.abc import Mapping

import numpy as np

from tensmith.graph.dtypes import Array
from tensmith.graph.nodes import Value
from tensmith.tools.compress.layers import Layer, rebuilt, replacing
from tensmith.tools.compress.moments import Moments
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.pruned import Pruned, Request
from tensmith.tools.compress.refitting import Refit

# The fit stops when every output's residual has fallen by this factor, or after this many steps.
_TOLERANCE, _MOST_STEPS = 1e-2, 25
# Weights go in rounds, up to these shares of the amount, with a rough fit after each: of two that stand in for each
# other, the second has grown by then.
_ROUNDS, _ROUGH_STEPS = (0.5, 0.8, 1), 5


def sparsified(network: Network, request: Request) -> Pruned:
    eligible = [layer for layer in network.layers if layer.node.op in ("Conv", "ConvTranspose", "MatMul")]
    layers = [layer for layer in eligible if not network.is_tied(layer)]
    weights = _without_smallest(dict.fromkeys(layers, request.amount))

    def build(layer: Layer, x: Value) -> Value:
        return layer.in_float(x, *weights[layer])

    units = list({twins[0]: twins for twins in map(network.twins, layers)}.values())
    shares = request.amounts(network, build, units, [unit[0].weight.size for unit in units])
    amounts = {layer: share for unit, share in zip(units, shares, strict=True) for layer in unit}
    weights |= _without_smallest(amounts) if request.spread_by else {}

    def fit(layer: Layer, moments: Moments | None) -> None:
        if moments:
            fitted = _without_least_needed(moments, amounts[layer])
            weights[layer] = layer.weight_of(fitted), moments.bias_for(fitted)

    if request.refits:
        Refit(network, [layer for layer in layers if layer.is_product], fit, layers, build).run(request.samples)
    kept = {
        layer: int(np.count_nonzero(weights[layer][0])) if layer in weights else layer.weight.size for layer in eligible
    }
    return Pruned(rebuilt(network.graph, replacing(layers, build)), kept)


def _without_smallest(amounts: Mapping[Layer, float]) -> dict[Layer, tuple[Array, Array]]:
    return {a: (np.where(_largest(np.abs(a.weight), amount), a.weight, 0), a.bias) for a, amount in amounts.items()}


def _without_least_needed(moments: Moments, amount: float) -> Array:
    """Losing a weight costs its square, times the variance of its input that the other inputs do not predict."""
    own_variance = 1 / np.einsum("gii->gi", moments.inverse)[..., None]
    fitted, keep = moments.aim, np.ones(moments.aim.shape, bool)
    for share in _ROUNDS:
        keep = _largest(np.where(keep, np.square(fitted) * own_variance, -1), share * amount)
        fitted = _refitted(moments.aim, np.where(keep, fitted, 0), keep, moments.covariance, _ROUGH_STEPS)
        moments.forgive(fitted)
    return _refitted(moments.aim, fitted, keep, moments.covariance, _MOST_STEPS)


def _largest(worth: Array, amount: float) -> Array:
    """Exactly the asked share is left out, even among equal weights."""
    keep, count = np.ones(worth.size, bool), round(amount * worth.size)
    if count:
        keep[np.argpartition(worth.ravel(), count - 1)[:count]] = False
    return keep.reshape(worth.shape)


def _refitted(matrix: Array, fitted: Array, keep: Array, covariance: Array, steps: int) -> Array:
    """The matrix with zeros outside `keep` whose outputs are nearest to those of `matrix`, starting from `fitted`.

    Each column is a least-squares problem on its own rows. Conjugate gradients solve them all at once, with one
    matrix product for each step, where solving them one by one would factorise a matrix for each column.
    """

    def dots(a: Array, b: Array) -> Array:
        return np.asarray(np.einsum("gkn,gkn->gn", a, b)[:, None])

    def ratio(a: Array, b: Array) -> Array:
        return np.divide(a, b, out=np.zeros_like(a), where=b > 0)

    preconditioner = keep / np.einsum("gii->gi", covariance)[..., None]
    residual = covariance @ (matrix - fitted)
    direction = preconditioner * residual
    first = size = dots(residual, direction)
    for _ in range(steps):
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
