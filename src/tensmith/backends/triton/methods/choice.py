"""Chooses the tilings of a layer: one for the typical sizes, and others for sizes far from those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.choice import WORTH_ANOTHER, Choice, cheapest
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.costs import quickest
from tensmith.backends.triton.methods.attention import Queries
from tensmith.backends.triton.methods.method import Extents, Method, Tiling
from tensmith.backends.triton.methods.products import AsLoops, ByRows, Tiles, WideTiles
from tensmith.graph import sizes
from tensmith.graph.sizes import Size

# Rows, columns, the bytes of a row in a step, and stages. Those fit the 99 KB of shared memory of the smaller cards
# since sm_80.
_TILES = (128, 128, 128, 3), (128, 64, 128, 3), (64, 64, 128, 4), (32, 64, 128, 4), (32, 32, 256, 4), (16, 32, 256, 4)
PRODUCT_METHODS: tuple[Method, ...] = (
    *(Tiles(*tile, splits) for splits in (False, True) for tile in _TILES),
    ByRows(splits=False),
    ByRows(splits=True),
    WideTiles(),
    AsLoops(),
)
ATTENTION_METHODS: tuple[Method, ...] = (
    *(Queries(rows, splits) for splits in (False, True) for rows in (64, 16)),
    Queries(256, splits=False),
)
METHODS = (*PRODUCT_METHODS, *ATTENTION_METHODS)
# One of these applies to any layer. They cannot be ruled out, and are all that plain arithmetic uses.
PLAIN = ("64x64", "wide tiles", "loops", "16 queries", "64 queries", "256 queries")

# Tilings are also chosen for these multiples of the typical batch, and for this one of the typical columns.
LARGER_BATCHES, MORE_COLUMNS = (1024, 32, 4), 64
# Each is a kernel to compile.
MOST_VARIANTS = 4


@dataclass(frozen=True)
class Variant:
    """It runs for the shapes at which `condition` holds."""

    method: Method
    tiling: Tiling
    condition: Size = 1

    @property
    def name(self) -> str:
        return self.method.described(self.tiling)


@dataclass(frozen=True)
class LayerPlan:
    layer: Extents
    choice: Choice[Method]
    variants: tuple[Variant, ...]


def choose(methods: Sequence[Method], layer: Extents, target: Target) -> Choice[Method]:
    """For a layer whose sizes are numbers."""
    return cheapest(methods, layer, target, {name: why for name, why in target.ruled_out.items() if name not in PLAIN})


def _other_sizes(layer: Extents, usual: Extents) -> Iterator[Extents]:
    """Only what is symbolic changes. A decoder's step has the fewest rows, and may have many keys."""
    least = layer.at(lambda size: sizes.evaluate(size, lambda _: 1))
    yield (fewest := replace(usual, stack=least.stack, rows=least.rows))
    if not isinstance(layer.columns, int):
        yield replace(fewest, columns=usual.columns * MORE_COLUMNS)
    for factor in LARGER_BATCHES:
        if not isinstance(layer.rows, int):
            yield replace(usual, rows=usual.rows * factor)
        elif not isinstance(layer.stack, int):
            yield replace(usual, stack=usual.stack * factor)


def plan_layer(methods: Sequence[Method], layer: Extents, target: Target) -> LayerPlan:
    usual = layer.at(target.typical)
    choice = choose(methods, usual, target)
    kept = [Variant(choice.method, choice.method.tiling(usual, target))]
    for other in () if target.is_plain else _other_sizes(layer, usual):
        best, so_far = choose(methods, other, target), (each.method.time(other, each.tiling, target) for each in kept)
        if len(kept) < MOST_VARIANTS and best.cost < WORTH_ANOTHER * min(map(target.typical, so_far)):
            kept.append(Variant(best.method, best.method.tiling(other, target)))
    conditions = quickest([each.method.time(layer, each.tiling, target) for each in kept])
    return LayerPlan(layer, choice, tuple(replace(v, condition=c) for v, c in zip(kept, conditions, strict=True)))
