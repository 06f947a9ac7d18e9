"""A fast method on weights that are stored in 16 bits. Its own, larger form of them is made afresh in each call."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

from tensmith.backends.cpu.methods.balance import reciprocal
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.panels import Panels, Reader
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, Store, plain_weight, whole
from tensmith.schedule.work import Loops

# Making a weight's form takes as long as this many multiply-adds with it.
REMAKING_COST = 12
# A layer that might get fewer rows than this, as a decoder's does, is never worth it.
FEWEST_ROWS = 128


def is_remade(layer: Layer) -> bool:
    return layer.stored != FLOAT32 and not layer.window.kernel


def cost(layer: Layer) -> Size:
    return REMAKING_COST * layer.depth * layer.columns if is_remade(layer) else 0


def kept(layer: Layer, signs: Array | float = 1) -> tuple[Buffer, Buffer, Buffer]:
    """The matrix, and the factors of its steps and of its columns that balance it."""
    steps, columns = reciprocal(layer.balance.steps) * signs, reciprocal(layer.balance.columns)
    return (
        plain_weight(layer.known.array[0, 0], layer.stored),
        plain_weight(steps, FLOAT32),
        plain_weight(columns, FLOAT32),
    )


def balanced(weights: Sequence[Buffer]) -> Reader:
    """From what `kept` gives."""
    matrix, steps, columns = (whole(buffer).tensor for buffer in weights[:3])
    return lambda step, column: matrix[step, column].to(FLOAT32) * steps[step] * columns[column]


def in_panels(
    out: Buffer,
    start: int,
    panels: Panels,
    depth: int,
    steps: int,
    elements: Callable[[Size, Size], Iterable[tuple[Size, Expr]]],
) -> list[Loops]:
    """Fills panels of that depth. For each of `steps` and each column, `elements` gives some of their steps."""
    full, rest = divmod(cast(int, panels.columns), panels.width)
    made = []
    for first, count, width, used in (
        (0, full, panels.width, panels.width),
        (full, int(rest > 0), panels.last_width, rest),
    ):
        panel, step, lane = sizes.index("panel", count), sizes.index("step", steps), sizes.index("lane", width)
        corner = start + (first + panel) * panels.width * depth
        stores = (
            Store(out, corner + place * width + lane, expr.when(sizes.less(lane, used), value, 0))
            for place, value in elements(step, (first + panel) * panels.width + lane)
        )
        made += [Loops((panel, step, lane), tuple(stores))] if count else []
    return made
