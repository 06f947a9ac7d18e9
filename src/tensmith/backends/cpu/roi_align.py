"""RoiAlign across channels. A box's samples are placed once along each axis, and serve every bin and channel."""

from functools import partial, reduce

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.primitives import primitive
from tensmith.backends.loop_nests import contiguous_loads
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.ops.indexing import checked_position
from tensmith.ops.interpolation import along_box
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.work import Tuned

# For each task. It takes several channels too, so that their planes stay in a core's cache from box to box.
_BOXES = 4


def roi_align_kernels(work: Tuned, target: Target) -> list[Code]:
    (x, rois, images), attrs, k = work.operands, work.node.attrs, Emitter(target)
    assert x and rois and images
    (count, channels, *bins), samples, f = work.out.shape, attrs["samples"], k.f
    box, c, *bin_ = position = loop_variables(work.out.shape)
    n, _, *pixel = loop_variables(x.shape, "source")
    element, is_mean = x[(n, c, *pixel)], attrs["mode"] == "avg"
    together = channels != 1 and contiguous_loads(c, [element])
    lanes = target.isa.lanes * (CHAINS if together else 1)
    block, runs = sizes.maximum(channels, 1) if together else CHAINS * lanes, sizes.ceildiv(count, _BOXES)
    # For each axis, bin and sample: two pixels, and their weights.
    places, weights = ([k.scratch(2 * bins[a] * samples[a], dtype) for a in (0, 1)] for dtype in (WORD, FLOAT32))

    def place_samples(axis: int) -> Register:
        sample = sizes.index("sample", samples[axis])
        taken, _, near, taps = along_box(x, rois, attrs, box, axis, bin_[axis], sample)
        many = k.value(expr.where(taken > 0, expr.minimum(taken, expr.of_size(samples[axis], FLOAT32)), 0)).to(WORD)
        with k.loop(0, k.size(bins[axis]), variable=bin_[axis]) as i, k.loop(0, many, variable=sample) as j:
            for tap, (place, weight) in enumerate(taps):
                at = (i * many + j) * 2 + tap
                places[axis][at], weights[axis][at] = k.size(place), k.value(expr.where(near, weight, 0))
        return many

    def pool(_: Register) -> None:
        with k.loops(bin_):
            i, j = map(k.size, bin_)
            total = Variable(f.constant(0 if is_mean else -float("inf"), FLOAT32, k.lanes.count))
            with (
                k.loop(i * rows * 2, (i + 1) * rows * 2, 2) as row,
                k.loop(j * columns * 2, (j + 1) * columns * 2, 2) as column,
            ):
                terms = []
                for u, v in ((row + a, column + b) for a in (0, 1) for b in (0, 1)):
                    with k.scope():
                        k.bind(pixel[0], places[0][u])
                        k.bind(pixel[1], places[1][v])
                        weight = weights[0][u] * weights[1][v]
                        terms.append(weight.equals(0).choose(0, k.value(element) * weight))
                kind = "add" if is_mean else "max"
                total.set(primitive(kind, total.get(), reduce(partial(primitive, kind), terms)))
            taken = (rows * columns).to(FLOAT32)
            result = total.get().binary("fdiv", taken) if is_mean else total.get()
            k.bind_computed((taken > 0).choose(result, 0))
            k.store(work.store(*position))

    first, channel = k.task % k.size(runs) * _BOXES, k.task // k.size(runs) * k.size(block)
    with k.loop(first, (first + _BOXES).at_most(k.size(count)), variable=box):
        k.bind(n, k.size(checked_position(images[box], x.shape[0], next(iter(work.node.origins), ""))))
        rows, columns = map(place_samples, (0, 1))
        even = isinstance(channels, int) and isinstance(block, int) and channels % block == 0
        k.vector_loop(
            c, channel, k.extent(block) if even else (k.size(channels) - channel).at_most(k.size(block)), lanes, pool
        )
    return [k.finish(runs * sizes.ceildiv(channels, block))]
