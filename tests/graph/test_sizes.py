"""Simplification never changes a size's value, and finds the identities that kernels depend on."""

import gc
import operator
import random
import weakref

import pytest

from tensmith.backends.tape import record
from tensmith.graph import expr, sizes
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Type, Value

# Each as it is built, and as plain Python computes it.
BINARY = [
    *[(op, op) for op in (operator.add, operator.add, operator.sub, operator.mul, operator.mul)],
    *[(sizes.floordiv, operator.floordiv), (sizes.modulo, operator.mod)] * 2,
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less, lambda a, b: int(a < b)),
    (sizes.equal, lambda a, b: int(a == b)),
]


def random_size(generator, leaves, depth):
    if depth == 0 or generator.random() < 0.15:
        number = generator.choice([-2, -1, 1, 2, 3, 4, 6, 12])
        return generator.choice(leaves) if generator.random() < 0.65 else (number, number)
    build, compute = generator.choice(BINARY)
    (a, x), (b, y) = (random_size(generator, leaves, depth - 1) for _ in range(2))
    value = compute(x, y)
    return build(a, b), value


@pytest.mark.parametrize("seed", range(4))
def test_simplified_sizes_keep_their_values(seed):
    generator, checked = random.Random(seed), 0
    for _ in range(1500):
        n, m, s = generator.randint(1, 9), generator.randint(0, 9), generator.randint(-5, 5)
        width = sizes.symbol("n")
        leaves = [(width, n), (sizes.symbol("m"), m), (sizes.symbol("s", signed=True), s)]
        leaves += [(sizes.index("i", width), generator.randrange(n)), (sizes.index("j", 4), generator.randrange(4))]
        try:
            size, expected = random_size(generator, leaves, 3)
        except ZeroDivisionError:
            continue
        values = {sizes.as_atom(leaf): value for leaf, value in leaves}
        assert sizes.substitute(size, values) == sizes.substitute(sizes.recombine(size), values) == expected, size
        assert sizes.bounds(size)[0] <= expected <= sizes.bounds(size)[1], size
        checked += 1
    assert checked > 500


def test_an_offset_survives_being_split_into_a_position():
    batch, height, width = map(sizes.symbol, "bhw")
    shape = (batch, (height + 1) // 2, width + 3, 7)
    offset = sizes.index("offset", sizes.product(shape))
    assert sizes.flatten(sizes.unflatten(offset, shape), shape) == offset
    position = tuple(sizes.index(f"i{axis}", extent) for axis, extent in enumerate(shape))
    assert sizes.unflatten(sizes.flatten(position, shape), shape) == position


def test_a_tape_computes_what_its_sizes_mean():
    a, b = sizes.symbol("a"), sizes.symbol("b")
    wanted = {3 * a * b + 1: 106, sizes.minimum(a, b) // 2: 2, sizes.select(sizes.less(a, b), a, -b): -5, 4: 4}
    tape, registers = record(wanted)
    values = [*({"a": 7, "b": 5}[name] for name in tape.symbols), *tape.constants]
    for op, operands in tape.operations:
        values.append(OPERATIONS[op](*(values[n] for n in operands)))
    assert {size: values[register] for size, register in registers.items()} == wanted


def test_simplifying_an_index_from_data_does_not_keep_its_source_alive():
    table = Value(Type(INT64, (5,)))
    index = expr.clamped_index(expr.load(table, INT64, sizes.index("i", 5)), 12)
    assert sizes.flatten(sizes.unflatten(index, (3, 4)), (3, 4)) == sizes.minimum(index, 11) == index
    alive = weakref.ref(table)
    del table, index
    gc.collect()
    assert alive() is None
