"""Lists of axes that may be known only at run time. With plain numbers, every formula here folds to a number."""

from collections.abc import Sequence

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.sizes import Shape, Size


def listed(given: Shape | Size) -> Shape:
    """Exporters write a list of one as a scalar, too."""
    return given if isinstance(given, tuple) else (given,)


def follows_from_dimensions(size: Size) -> bool:
    """Rather than from the elements of a tensor, of which nothing is likely."""
    return all(variable.bounds[0] >= 0 for variable in sizes.variables(size))


def normalized(axes: Shape | Size, rank: int) -> Shape:
    for axis in listed(axes):
        valid = sizes.all_of(sizes.at_least(axis, -rank), sizes.less(axis, rank))
        facts.require(valid, "axis {} is out of range for rank {}", axis, rank)
    return tuple(axis % rank for axis in listed(axes))


def marked(axes: Shape | Size, rank: int, repeats_allowed: bool = False) -> Shape:
    """For each axis of a tensor, whether it is among `axes`."""
    chosen = normalized(axes, rank)
    marks = tuple(sizes.any_of(*(sizes.equal(axis, own) for axis in chosen)) for own in range(rank))
    if not repeats_allowed and len(chosen) > 1:
        facts.require(sizes.equal(sizes.total(marks), len(chosen)), "it names an axis twice")
    return marks


def pick(options: Sequence[Size], place: Size, default: Size) -> Size:
    """`options[place]`, or `default` if there is none."""
    for number, option in enumerate(options):
        default = sizes.select(sizes.equal(place, number), option, default)
    return default


def unmarked(shape: Shape, marks: Shape, count: int) -> Shape:
    """The `count` sizes that are not marked."""
    kept: list[Size] = [1] * count
    for axis, (size, mark) in enumerate(zip(shape, marks, strict=True)):
        place = axis - sizes.total(marks[:axis])
        kept = [sizes.select(sizes.all_of(1 - mark, sizes.equal(place, n)), size, k) for n, k in enumerate(kept)]
    return tuple(kept)


def for_every_axis(given: Shape | Size, axes: Shape | Size, defaults: Shape) -> Shape:
    """Spreads one value for each of `axes` over all the axes of a tensor."""
    values, spread = listed(given), defaults
    if len(values) != len(listed(axes)):
        raise ModelError(f"it has {len(values)} values for {len(listed(axes))} axes")
    for axis, value in zip(normalized(axes, len(defaults)), values, strict=True):
        spread = tuple(sizes.select(sizes.equal(axis, own), value, other) for own, other in enumerate(spread))
    return spread
