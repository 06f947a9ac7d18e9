"""Winograd's method on the plain weights, which a task transforms in its cache, a few channels at a time.

That takes some time in every call, but no more memory than plain sums. So it serves small images, where fetching the
weights takes most of the time, and the layers that a large model's allowance for larger weights does not reach.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import cast

import numpy as np

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target
from tensmith.backends.cpu.halves import widened
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Register
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import tile_cost
from tensmith.backends.cpu.methods.winograd import MOST_TILES, WEIGHT_TRANSFORMS, Kernel, Line, Winograd
from tensmith.backends.cpu.panels import LANE
from tensmith.backends.cpu.product import Product
from tensmith.backends.cpu.tile import Stream, Tile, share_of_next
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, DType
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import Buffer, plain_weight

TAPS = 9
# A pass takes at most this many channels, and its transformed weights this share of the cache.
MOST_CHANNELS, CACHE_SHARE = 64, 1 / 2


class Remade(Winograd):
    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{super().name} remade"

    def declines(self, layer: Layer, isa: InstructionSet) -> str | None:
        return super().declines(layer, isa) or (None if layer.window.kernel == (3, 3) else "its window is not 3x3")

    def pass_channels(self, layer: Layer, isa: InstructionSet) -> int:
        fitting = int(CACHE_SHARE * isa.cache) // (self.points * LANE * isa.panel_width)
        return min(fitting & -(CACHE_LINE // LANE), MOST_CHANNELS, cast(int, layer.channels))

    def cost(self, layer: Layer, isa: InstructionSet) -> Size:
        tiles, depth, columns = self.tiles(layer), self.depth(layer), sizes.round_up(layer.columns, isa.lanes)
        # As measured, making a weight in the cache takes about a quarter as long as fetching one.
        each = tiles + sizes.ceildiv(tiles, MOST_TILES * isa.tile_rows) * (isa.fetch_cost // 4 + 1)
        multiplying = sizes.maximum(self.points * each * depth * columns, tile_cost(0, layer.depth, columns, isa))
        return multiplying + self.points * self.transforming(layer, isa)

    def weights(self, layer: Layer, isa: InstructionSet) -> tuple[Buffer, ...]:
        _, plain, weighing = super().weights(layer, isa)
        return plain, weighing

    def generate(self, product: Product, weights: Sequence[Buffer], target: Target) -> Code:
        return _Kernel(product, (weights[0], *weights), self, target).generate()


def _at_points(taps: Line, tile: int) -> Line:
    """The polynomial of three taps at 0, at each point and its negative, and at infinity."""
    values = [taps[0]]
    for _, point, square in WEIGHT_TRANSFORMS[tile][0][1:-1:2]:
        even = taps[2].fma(square, taps[0])
        values += [taps[1].fma(point, even), taps[1].fma(-point, even)]
    return [*values, taps[2]]


@cache
def _weight_function(isa: InstructionSet, tile: int, stored: DType) -> tuple[str, str]:
    """Of the taps, which follow each other; how many weights each has; where to; and the distance between points."""
    f = Function(4)
    taps, count, out, plane = f.parameters
    with f.loop(0, count, isa.lanes) as n:
        weights = [widened((taps.pointer(stored) + (count * tap + n)).load(isa.lanes)) for tap in range(TAPS)]
        columns = [_at_points(weights[j::3], tile) for j in range(3)]
        place = out.pointer(FLOAT32) + n
        for value in (value for row in zip(*columns, strict=True) for value in _at_points(row, tile)):
            place.store(value)
            place += plane
    name = f"winograd_weights_{isa.name}_{tile}_{stored.name}"
    return name, f.text(name)


class _Kernel(Kernel):
    def _multiply(self, slots: Register, panel: Register, width: int) -> None:
        k, points, stretch = self.k, self.form.points, self.pass_channels
        # A line of slack keeps the planes of the points out of each other's cache sets.
        plane = stretch * width + CACHE_LINE // LANE
        remade = k.scratch(points * plane)
        plain = k.pointer(self.plain) + panel * (TAPS * self.depth * self.panels.width)

        def stream(tile: Register, tiles: Register) -> Stream:
            following = taps + steps * (TAPS * width)
            return share_of_next(following, steps, TAPS * width, point * tiles + tile, tiles * points)

        with k.loop(0, self.depth, stretch) as done:
            taps, steps = plain + done * (TAPS * width), (done * -1 + self.depth).at_most(stretch)
            k.run(_weight_function(k.isa, self.form.tile, self.plain.dtype), taps, steps * width, remade, plane)
            with k.loop(0, points) as point:
                tile = Tile(self.microkernel, self.starts, steps, remade + point * plane, width, shift=done)
                self._add(slots, point, tile, stream)
        # There are far fewer sums to divide than weights.
        divisors = k.pointer(plain_weight(reduce(np.kron, [WEIGHT_TRANSFORMS[self.form.tile][1]] * 2).ravel()))
        with k.loop(0, points) as point, k.loop(0, slots) as slot:
            sums = self.products + (point * self.out_plane + slot * self.panels.width)
            sums.store(sums.load(width).binary("fdiv", divisors[point]))
