"""The probabilities of classes from those of pairs, where the kernel in `backends/cpu/procedures/` cannot run."""

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime.numpy_ops.table import implements

# As in libsvm. It stops early enough for that to show, so the same steps must be taken to give the same answer.
MOST_ROUNDS, TOLERANCE = 100, 0.005


@implements("CouplePairs")
def couple_pairs(wins: Array) -> Array:
    """`wins[i, j, row]` is the chance that class i beats class j, or 0 for i = j. Gives (classes, rows).

    This is the second method of Wu, Lin and Weng (2004), which minimizes p'Qp one class at a time.
    """
    classes = len(wins)
    q = -wins * wins.transpose(1, 0, 2)
    q[range(classes), range(classes)] = np.square(wins).sum(0)
    p = np.full(wins.shape[1:], 1 / classes, wins.dtype)
    for _ in range(MOST_ROUNDS):
        slope = (q * p).sum(1)
        going = abs(slope - (p * slope).sum(0)).max(0) >= TOLERANCE / classes
        if not going.any():
            break
        for i in range(classes):
            step = going * ((p * slope).sum(0) - slope[i]) / q[i, i]
            p[i] += step
            p, slope = p / (1 + step), (slope + step * q[i]) / (1 + step)
    return np.where(np.isnan(slope), slope, p)
