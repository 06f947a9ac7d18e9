"""Windows over row-major tensors, whose loops run their interior without tests for the edge."""

import numpy as np
import pytest

from tests.support import check, parse, random

WIDTHS = (5, 8, 17, 43)


def check_all(nodes, channels=3, **weights):
    """With a static shape, whose masks are constants, and then with dynamic ones."""
    names = [f"y{n}" for n in range(len(nodes))]
    body = f"=> ({', '.join(names)}) {{ {' '.join(map(' = '.join, zip(names, nodes, strict=True)))} }}"
    for axes, widths in ("7, 43", WIDTHS[-1:]), ("H, W", WIDTHS):
        model = parse(f"g (float[2, {channels}, {axes}] x) {body}", 19, **weights)
        check(model, *({"x": random(2, channels, 7, width)} for width in widths))


def test_pads():
    nodes = [f'Pad <mode = "{mode}"> (x, wide)' for mode in ("constant", "reflect", "edge", "wrap")]
    check_all([*nodes, 'Pad <mode = "edge"> (x, cut)'], wide=[0, 0, 2, 3, 0, 0, 1, 4], cut=[0, 0, 1, -2, 0, 0, -1, 9])


def test_pools():
    check_all(
        [
            "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (x)",
            "AveragePool <kernel_shape = [5, 7], pads = [2, 3, 1, 2], ceil_mode = 1, strides = [2, 1]> (x)",
            "AveragePool <kernel_shape = [1, 11], pads = [0, 5, 0, 5], count_include_pad = 1> (x)",
            "MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (x)",
            "MaxPool <kernel_shape = [2, 3], pads = [0, 2, 1, 2], strides = [1, 3], dilations = [1, 2]> (x)",
        ]
    )


def test_transposed_convolutions_with_few_filters():
    nodes = [
        "ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> (x, one)",
        "ConvTranspose <strides = [1, 3], dilations = [2, 1], output_padding = [0, 2], group = 2> (x, small)",
        "ConvTranspose <strides = [2, 2], pads = [1, 0, 0, 1], group = 6> (x, small)",
    ]
    check_all(nodes, 6, one=random(6, 1, 4, 4), small=random(6, 2, 3, 2))


@pytest.mark.parametrize("side", [3, 7])
def test_an_average_of_equal_whole_numbers_is_whole(side):
    pool = f"AveragePool <kernel_shape = [{side}, {side}], pads = [1, 1, 1, 1]>"
    x = np.arange(256, dtype=np.float32).reshape(1, 256, 1, 1) * np.ones((9, 19), np.float32)
    check(parse(f"g (float[1, 256, 9, 19] x) => (y) {{ y = {pool} (x) }}"), {"x": x}, rtol=0, atol=0)
