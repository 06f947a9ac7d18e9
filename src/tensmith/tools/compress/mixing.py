"""Chooses the layers of a 4-bit model that keep 8 bits: those where a byte buys the most accuracy."""

import numpy as np

from tensmith.errors import InputError
from tensmith.frontend.write.saving import size_on_disk
from tensmith.tools.compress.evaluation import Baseline
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.ranking import harms_of
from tensmith.tools.compress.rounding import BLOCK, in_blocks
from tensmith.tools.compress.schemes import Recipe, Scheme

# Without a limit on the size, a layer must do this many times the mean harm for each of its bytes.
_STANDS_OUT = 2
# What a layer's further nodes and names may take.
_BYTES_OF_NODES = 400


def most_sensitive(network: Network, recipe: Recipe, baseline: Baseline) -> list[Layer]:
    """The default room is what scales in float16 save, so the file is no larger than others of 4 bits."""
    plain = Scheme(network, recipe)
    plain.calibrate(())
    units = [unit for unit in plain.units if in_blocks(unit[0])]
    counts = np.array([unit[0].weight.size for unit in units])
    biases = sum(4 * len(layer.bias) + _BYTES_OF_NODES for layer in network.products)
    if recipe.max_size is None:
        room = 2 * counts.sum() // BLOCK - biases
    elif (room := recipe.max_size - (least := size_on_disk(plain.model(plain.layers)) + biases)) < 0:
        raise InputError(
            f"even with 4 bits throughout the file takes about {least / 1e6:.3g} MB; allow more, or use fit"
        )
    costs = [count // 2 - 2 * count // BLOCK + 4 * len(unit[0].bias) for count, unit in zip(counts, units, strict=True)]
    if not baseline.validation or room < min(costs, default=np.inf):
        return []
    powers = np.square(np.nan_to_num(harms_of(network, baseline, plain.alone, units), posinf=1e9))
    least_gain = 0 if recipe.max_size else _STANDS_OUT * powers.sum() / sum(costs)
    chosen = []
    for place in np.argsort(-powers / costs, kind="stable"):
        if costs[place] <= room and powers[place] >= least_gain * costs[place]:
            room -= costs[place]
            chosen += units[place]
    return chosen
