"""The maxima of rectangles of pixels, across channels. A task is one row of a box's bins."""

import math

from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import Variable
from tensmith.backends.cpu.primitives import primitive
from tensmith.backends.cpu.procedures.table import generates, pointers
from tensmith.graph.dtypes import FLOAT32
from tensmith.schedule.work import Procedure


@generates("BinMaxima")
def bin_maxima(work: Procedure, target: Target) -> list[Code]:
    """Channels are last, and the reader has brought every image number and bound into range."""
    k, lanes, given, shape = Emitter(target), target.isa.lanes * CHAINS, work.inputs[0], work.results[0].shape
    assert given
    pixels, images, tops, bottoms, lefts, rights, result = pointers(k, work)
    f, (_, height, width, channels), across = k.f, map(k.size, given.shape), k.size(shape[2])
    box = k.task // k.size(shape[1])
    with f.loop(0, across) as j, f.loop(0, channels, lanes) as c:
        mask, peak = (
            f.first_lanes((channels - c).at_most(lanes), lanes),
            Variable(f.constant(-math.inf, FLOAT32, lanes)),
        )
        with f.loop(tops[k.task], bottoms[k.task]) as y, f.loop(lefts[box * across + j], rights[box * across + j]) as x:
            pixel = pixels + (((images[box] * height + y) * width + x) * channels + c)
            peak.set(primitive("max", peak.get(), pixel.load(lanes, mask)))
        (result + ((k.task * across + j) * channels + c)).store(peak.get(), mask)
    return [k.finish(shape[0] * shape[1])]
