"""A few weighted sums of many planes. The planes are read once, where they lie, and the sums stay in cache."""

from tensmith.backends.cpu.abi import CACHE_LINE, Code, Target
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.operands import Preparation
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import Tensor
from tensmith.schedule.work import Tuned

# Pixels in a task: runs long enough to stream, of which 16 sums fill half of the first-level cache.
_PIXELS = 256
# A line of slack keeps the sums out of each other's cache sets.
_PITCH = _PIXELS + CACHE_LINE // FLOAT32.itemsize
# A step holds this many planes by this many vectors in registers, so a sum is loaded and stored once in four products.
_PLANES, _VECTORS = 4, 2


def mix_planes_kernels(work: Tuned, target: Target) -> list[Code]:
    (x, w), before, k, lanes = work.operands, Preparation(target), Emitter(target), target.isa.lanes
    assert x and w
    (batch, _, *extents), (groups, depth, count), f = x.shape, w.shape, k.f
    area, span = sizes.product(extents), _VECTORS * lanes
    flat = Tensor((*x.shape[:2], area), FLOAT32, lambda n, c, i: x[(n, c, *sizes.unflatten(i, tuple(extents)))])
    planes, weights, sums = before.strided(flat), before.strided(w), k.scratch(count * _PITCH)
    names = {"image": batch, "group": groups, "run": sizes.ceildiv(area, _PIXELS), "sum": count, "pixel": area}
    n, group, run, which, pixel = (sizes.index(*named) for named in names.items())
    k.bind_all([n, group, run], k.task)
    first = k.size(run * _PIXELS)
    pixels = (k.size(area) - first).at_most(_PIXELS)
    source = k.pointer(planes.buffer) + (k.size(planes.offset((n, group * depth, 0))) + first)
    factors = k.pointer(weights.buffer) + k.size(weights.offset((group, 0, 0)))

    def add(plane: Register, together: int, place: Register, masked: bool) -> None:
        masks = [f.first_lanes(pixels - place - v * lanes, lanes) if masked else None for v in range(_VECTORS)]
        starts = [source + ((plane + d) * k.size(planes.strides[1]) + place) for d in range(together)]
        read = [[(start + v * lanes).load(lanes, mask) for v, mask in enumerate(masks)] for start in starts]
        for start in starts:
            for line in range(0, span, CACHE_LINE // FLOAT32.itemsize):
                (start + (k.size(planes.strides[1] * _PLANES) + line)).prefetch()
        with f.loop(0, k.size(count)) as row:
            cells = [sums + (row * _PITCH + place + v * lanes) for v in range(_VECTORS)]
            totals = [cell.load(lanes) for cell in cells]
            for d, vectors in enumerate(read):
                scale = factors[(plane + d) * k.size(weights.strides[1]) + row]
                totals = [vector.fma(scale, total) for vector, total in zip(vectors, totals, strict=True)]
            for cell, total in zip(cells, totals, strict=True):
                cell.store(total)

    def add_planes(start: Size, end: Size, together: int) -> None:
        with k.loop(k.size(start), k.size(end), together) as plane:
            with k.loop(0, pixels & -span, span) as place:
                add(plane, together, place, masked=False)
            with k.when((pixels & -span) < pixels):
                add(plane, together, pixels & -span, masked=True)

    def finish(offset: Register) -> None:
        k.bind_computed((sums + (k.size(which * _PITCH) + offset)).load(k.lanes.count))
        k.store(work.store(n, group * count + which, *sizes.unflatten(pixel, tuple(extents))))

    with k.loop(0, k.size(count * _PITCH), lanes) as place:
        (sums + place).store(f.constant(0, FLOAT32, lanes))
    add_planes(0, depth - depth % _PLANES, _PLANES)
    add_planes(depth - depth % _PLANES, depth, 1)
    with k.loop(0, k.size(count), variable=which):
        k.vector_loop(pixel, first, pixels, lanes, finish)
    return before.then([k.finish(batch * groups * names["run"])])
