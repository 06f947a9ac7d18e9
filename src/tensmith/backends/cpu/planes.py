"""A few weighted sums of many planes. The planes are read once, where they lie, and the sums stay in cache."""

import math
from itertools import chain

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register, Variable
from tensmith.backends.cpu.operands import Preparation
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.ops.tensor import Tensor
from tensmith.schedule.work import Tuned

# Pixels in a task: runs long enough to stream, of which 16 sums fill half of the first-level cache.
_PIXELS = 256
# A line of slack keeps the sums out of each other's cache sets.
_PITCH = _PIXELS + CACHE_LINE // FLOAT32.itemsize
# The planes that stream at once. Fewer do if they lie whole pages apart, and so fall in the same sets of the cache.
_PLANES, _CROWDED_PLANES, _PAGE = 16, 4, 1024
_VECTORS = 2


def mix_planes_kernels(work: Tuned, target: Target) -> list[Code]:
    (x, w), before, k, lanes = work.operands, Preparation(target), Emitter(target), target.isa.lanes
    assert x and w
    (batch, _, *extents), (groups, depth, count), f = x.shape, w.shape, k.f
    area, span = sizes.product(extents), _VECTORS * lanes
    flat = Tensor((*x.shape[:2], area), FLOAT32, lambda n, c, i: x[(n, c, *sizes.unflatten(i, tuple(extents)))])
    usual = max(target.typical(count), 1)
    height = math.ceil(usual / math.ceil(usual / target.isa.tile_rows))
    held = sizes.round_up(count, height) * _PITCH
    planes, weights, sums = before.strided(flat), before.strided(w), k.scratch(held)
    names = {"image": batch, "group": groups, "run": sizes.ceildiv(area, _PIXELS), "sum": count, "pixel": area}
    n, group, run, which, pixel = (sizes.index(*named) for named in names.items())
    k.bind_all([n, group, run], k.task)
    first = k.size(run * _PIXELS)
    pixels = (k.size(area) - first).at_most(_PIXELS)
    source = k.pointer(planes.buffer) + (k.size(planes.offset((n, group * depth, 0))) + first)
    factors = k.pointer(weights.buffer) + k.size(weights.offset((group, 0, 0)))

    pitch = k.size(planes.strides[1])
    together = (pitch & (_PAGE - 1)).equals(0).choose(f.constant(_CROWDED_PLANES), _PLANES)

    def add(plane: Register, place: Register, masked: bool) -> None:
        """A register tile that reads some planes in place."""
        masks = [f.first_lanes(pixels - place - v * lanes, lanes) if masked else None for v in range(_VECTORS)]
        with f.loop(0, k.size(count), height) as top:
            cells = [[sums + ((top + r) * _PITCH + place + v * lanes) for v in range(_VECTORS)] for r in range(height)]
            totals = [[Variable(cell.load(lanes)) for cell in row] for row in cells]
            rows = [factors + (top + r).at_most(k.size(count - 1)) for r in range(height)]
            with f.loop(plane, (plane + together).at_most(k.size(depth))) as d:
                start = source + (d * pitch + place)
                read = [(start + v * lanes).load(lanes, mask) for v, mask in enumerate(masks)]
                for line in range(0, span, CACHE_LINE // FLOAT32.itemsize):
                    (start + (pitch * _PLANES + line)).prefetch(level=2)
                for row, own in zip(rows, totals, strict=True):
                    scale = row[d * k.size(weights.strides[1])]
                    for total, vector in zip(own, read, strict=True):
                        total.set(vector.fma(scale, total.get()))
            for cell, total in zip(chain(*cells), chain(*totals), strict=True):
                cell.store(total.get())

    def finish(offset: Register) -> None:
        k.bind_computed((sums + (k.size(which * _PITCH) + offset)).load(k.lanes.count))
        k.store(work.store(n, group * count + which, *sizes.unflatten(pixel, tuple(extents))))

    with k.loop(0, k.size(held), lanes) as place:
        (sums + place).store(f.constant(0, FLOAT32, lanes))
    with k.loop(0, k.size(depth), together) as plane:
        with k.loop(0, pixels & -span, span) as place:
            add(plane, place, masked=False)
        with k.when((pixels & -span) < pixels):
            add(plane, pixels & -span, masked=True)
    with k.loop(0, k.size(count), variable=which):
        k.vector_loop(pixel, first, pixels, lanes, finish)
    return before.then([k.finish(batch * groups * names["run"])])
