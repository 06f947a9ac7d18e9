"""An axis is found to be kept just where cutting the inputs is cutting the result."""

import numpy as np
import pytest

from tensmith.graph.nodes import constant
from tensmith.ops.axes import kept_axis, with_extent
from tensmith.ops.build import apply
from tensmith.rewrite.examples import instantiate

# For each axis of the result, the axis of each input that it follows, or None if it is not kept.
CASES = {
    "x(3, 4, 5) * x(4, 1)": [[0, None], [1, 0], [2, None]],
    "x(3, 4, 5) @ x(5, 6)": [[0, None], [1, None], [None, 1]],
    "Softmax(x(3, 4), axis=0)": [None, [1]],
    "ArgMax(x(3, 4, 5), axis=1, keepdims=0)": [[0], [2]],
    "x(3, 4, 5).transpose(2, 0, 1)": [[2], [0], [1]],
    "x(3, 4, 6).reshape(12, 1, 6)": [None, None, [2]],
    "x(3, 4)[:, :2]": [[0], None],
    "Expand(x(3, 1), shape=(3, 4))": [[0], [None]],
    "Tile(x(3, 1, 2), repeats=(1, 4, 2))": [[0], None, None],
    "Trilu(x(3, 4, 4))": [[0], None, None],
    "Pad(x(3, 4), pads=(0, 1, 0, -1))": [[0], None],
    "Concat(x(3, 2), x(3, 4), axis=1)": [[0, 0], None],
    "Gather(x(3, 7, 4), ids(7, 2), axis=1)": [[0, None], [None, 0], [2, None]],
    "conv(x(3, 4, 7), x(5, 4, 3))": [[0, None], [None, 0], None],
    "conv(x(3, 4, 7), x(4, 1, 1), group=4)": [[0, None], None, [2, None]],
    "conv(x(3, 4, 7), x(4, 2, 3), group=2)": [[0, None], None, None],
    "LayerNormalization(x(3, 4, 5), x(5))": [[0, None], [1, None], None],
    "GroupNormalization(x(3, 4, 5), x(4), x(4), num_groups=4)": [[0, None, None], None, None],
    "Hardmax(x(3, 4))": [[0], None],
    "CumSum(x(3, 4), axis=1)": [None, None],
    "FusedAttention(x(4, 3, 5), x(2, 6, 5), x(2, 6, 7), scale=0.5)": [None, [1, None, None], [None, None, 2]],
}


@pytest.mark.parametrize("example", CASES)
def test_kept_axes_are_derived_from_the_index_map(example):
    instance = instantiate(example, 0)
    (node,) = instance.graph.nodes
    assert [kept_axis(node, axis) for axis in range(node.outputs[0].rank)] == CASES[example]
    arrays, chosen = [instance.feeds[v] for v in node.inputs], [1, 0, 1, 1, 0, 0, 1, 0]
    whole = apply(node.op, *map(constant, arrays), **node.attrs).array
    for axis, sources in enumerate(CASES[example]):
        if sources:
            parts = [x if own is None else x.take(chosen, own) for x, own in zip(arrays, sources, strict=True)]
            result = with_extent(node, list(map(constant, parts)), axis, len(chosen))
            np.testing.assert_allclose(result.array, whole.take(chosen, axis), atol=1e-12)
