import tracemalloc

import numpy as np
import pytest

from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply
from tests.support import check, one_node, random


@pytest.mark.parametrize(
    ("kernel", "group", "attributes"),
    [
        ((16,), 1, {"strides": [8], "pads": [4, 4]}),
        ((3,), 2, {"dilations": [2], "pads": [5, 0]}),
        ((2, 2), 1, {"strides": [2, 2]}),
        ((4, 4), 3, {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]}),
        ((3, 3), 2, {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((1, 2), 1, {"strides": [3, 3]}),
        ((3, 2), 1, {"strides": [2, 3], "dilations": [2, 2], "pads": [0, 1, 2, 0]}),
        ((3, 4), 1, {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((4, 3), 6, {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((2, 1, 2), 1, {"strides": [2, 1, 1]}),
    ],
)
def test_transposed_convolution_matches_onnxruntime(kernel, group, attributes):
    x, w = random(2, 6, *(5, 7, 3)[: len(kernel)]), random(6, 5, *kernel)
    model, feeds = one_node("ConvTranspose", [x, w, random(5 * group)], group=group, **attributes)
    check(model, feeds, {"x0": random(1, 6, *(2, 1, 4)[: len(kernel)])}, atol=1e-4)


def test_an_explicit_output_shape_decides_the_padding():
    inputs = [random(1, 2, 3, 4), random(2, 3, 4, 3)]
    check(*one_node("ConvTranspose", inputs, strides=[2, 2], output_shape=[5, 10], dynamic=False))


def test_an_infinity_reaches_only_the_outputs_that_its_filter_touches():
    x, w = random(1, 1, 4), 1 + abs(random(1, 1, 3))
    x[0, 0, 1] = np.inf

    check(*one_node("ConvTranspose", [x, w], strides=[2]))


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_tells_where_the_first_maximum_is(storage_order):
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2], "ceil_mode": 1}
    check(*one_node("MaxPool", [random(2, 3, 6, 7).round()], outputs=2, storage_order=storage_order, **window))


def test_unpooling_puts_values_back():
    indices = np.array([[[1, 2, 5], [6, 9, 11]]])
    check(*one_node("MaxUnpool", [random(1, 2, 3), indices], fed=2, kernel_shape=[2], strides=[2]))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LpPool", {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1, "p": 3}),
        ("LpPool", {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("GlobalLpPool", {"p": 1}),
        ("LRN", {"size": 3, "alpha": 0.3, "beta": 0.6, "bias": 2.0}),
    ],
)
def test_norms_over_windows_match_onnxruntime(op, attributes):
    check(*one_node(op, [random(2, 5, 6, 11)], **attributes), {"x0": random(1, 1, 3, 2)})


def test_overlapping_columns_add_up():
    inputs = [random(2, 12, 12), np.array([6, 5]), np.array([3, 2])]
    check(*one_node("Col2Im", inputs, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]))


def test_deformable_convolution_samples_between_and_beyond_pixels():
    inputs = [random(2, 4, 5, 6), random(6, 2, 3, 2), 2 * random(2, 24, 3, 5), random(6), random(2, 12, 3, 5)]
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "group": 2, "offset_group": 2}
    check(*one_node("DeformConv", inputs, fed=5, opset=19, **window))


@pytest.mark.parametrize("side", [3, 4])
def test_inferring_a_transposed_convolutions_type_copies_no_weights(side):
    x, w = Value(Type(FLOAT32, (1, 256, 5, 5))), constant(random(256, 256, side, side))
    tracemalloc.start()
    y = apply("ConvTranspose", x, w, strides=(2, 2), dilations=(1, 1), pads=(0, 0, 0, 0), output_padding=(0, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.shape == (1, 256, 8 + side, 8 + side) and y.node.inputs == (x, w)
    assert peak < w.data.nbytes / 4
