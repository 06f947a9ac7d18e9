"""Runs a chain of convolutions a band of image rows at a time, so that what passes between them stays in one cache.

An inverted residual block widens its input several times over, filters that and narrows it again. Layer by layer, the
wide tensor goes out to the shared cache and comes back, which takes as long as the arithmetic. Here each thread keeps
only the rows that the next layer's window is over, and slides them along from one band to the next.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import WORD, Register
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.plan import Planned
from tensmith.backends.cpu.product import copies_input, product_of
from tensmith.graph import sizes
from tensmith.graph.sizes import Size
from tensmith.schedule.storage import channels_last, whole
from tensmith.schedule.work import Kernel, Step

# A thread's part of a tensor stays near anyway if it is less than this share of the cache.
WORTH_CHAINING = 1 / 4
# The shares for a band's rows, and for the weights that every band reads.
BAND, WEIGHTS = 1 / 3, 1 / 4
# With fewer rows each, threads would share the work unevenly, and repeat much of it where their windows overlap.
FEWEST_ROWS = 4


@dataclass(frozen=True, kw_only=True)
class Chain(Planned):
    """A convolution, and those that lead up to it."""

    earlier: tuple[Planned, ...]


def _stages(work: Planned) -> tuple[Planned, ...]:
    return (*work.earlier, work) if isinstance(work, Chain) else (work,)


def _row_bytes(work: Planned) -> Size:
    return work.out.strides[2] * work.out.buffer.dtype.itemsize


def _runs_by_rows(work: Planned) -> bool:
    (variant, *others), layer = work.plan.variants, work.plan.layer
    is_image = len(layer.extents) > 1 and layer.is_constant
    return (
        is_image
        and not others
        and variant.method.runs_by_rows
        and (layer.groups == 1 or variant.method.name == "depthwise")
    )


def _joins(first: Planned, second: Planned, target: Target) -> bool:
    stages = (*_stages(first), second)
    if first.reader is not second.node or not (_runs_by_rows(first) and _runs_by_rows(second)):
        return False
    between = first.out
    stored = tuple(between.strides[axis] for axis in channels_last(len(between.shape)))
    if stored != whole(between.buffer).strides or copies_input(second.plan.layer):
        return False
    weights = sum(cast(int, sizes.product(w.shape)) * w.dtype.itemsize for stage in stages if (w := stage.operands[1]))
    rows, passed = (target.typical(n // threads) for n in (second.out.shape[2], between.shape[2] * _row_bytes(first)))
    return rows >= FEWEST_ROWS and passed >= WORTH_CHAINING * target.isa.cache and weights <= WEIGHTS * target.isa.cache


def chained(steps: Iterable[Step], target: Target) -> Iterator[Step]:
    """The steps, with each run of convolutions that gains by it as one."""
    last: Step | None = None
    for step in steps:
        if isinstance(last, Kernel) and isinstance(step, Kernel):
            first, second = last.work, step.work
            if isinstance(first, Planned) and isinstance(second, Planned) and _joins(first, second, target):
                chain = Chain(**vars(second), earlier=_stages(first))
                origins = tuple(dict.fromkeys(last.origins + step.origins))
                last = replace(step, work=chain, origins=origins, flops=last.flops + step.flops)
                continue
        if last:
            yield last
        last = step
    if last:
        yield last


def _rows_read(reader: Planned, rows: Size) -> Size:
    window = reader.plan.layer.window
    return (rows - 1) * window.strides[0] + window.spans[0]


def _rows_held(stages: Sequence[Planned], band: Size) -> list[Size]:
    """Of each stage's output, for a band of the last one's."""
    held = [band]
    for reader in reversed(stages[1:]):
        held.insert(0, _rows_read(reader, held[0]))
    return held


def _slide(
    k: Emitter,
    stage: Planned,
    reader: Planned,
    capacity: Size,
    image: Register,
    rows: tuple[Register, Register],
    goes_on: Register,
) -> tuple[Register, Register]:
    """Makes room for what `reader` needs for its `rows`, keeps what is there already, and gives the rows to compute."""
    window, height, length = reader.plan.layer.window, k.size(stage.out.shape[2]), stage.out.strides[2]
    memory, held = k.scratch(capacity * length, stage.out.buffer.dtype), k.scratch(2, WORD)
    top = rows[0] * window.strides[0] - k.size(window.starts[0])
    first = top.at_least(0).at_most(height)
    end = (top + (rows[1] - rows[0] - 1) * window.strides[0] + k.size(window.spans[0])).at_least(first).at_most(height)
    fresh = goes_on.choose(held[1], first).at_least(first).at_most(end)
    with k.when(first < fresh):
        memory.move_from(memory + (first - held[0]) * k.size(length), (fresh - first) * k.size(length))
    held[0], held[1] = first, end
    k.relocate(stage.out.buffer, memory + (image * height + first) * k.size(-length))
    return fresh, end


def chain_kernels(chain: Chain, target: Target) -> list[Code]:
    """A task is a band of the last stage's rows."""
    k, before, stages = Emitter(target), Preparation(target), _stages(chain)
    images, _, height, *_ = chain.out.shape

    def bytes_held(band: int) -> Size:
        return sizes.total(
            rows * _row_bytes(stage) for stage, rows in zip(chain.earlier, _rows_held(stages, band), strict=False)
        )

    tallest = sizes.maximum(int(BAND * target.isa.cache) // sizes.maximum(bytes_held(2) - bytes_held(1), 1), 1)
    bands = sizes.minimum(sizes.round_up(sizes.ceildiv(height, tallest), threads), height)
    image, band = k.task // k.size(bands), k.task % k.size(bands)
    goes_on = (band > 0) & k.previous_task.equals(k.task - 1)
    rows = [(band * k.size(height) // k.size(bands), (band + 1) * k.size(height) // k.size(bands))]
    capacities = _rows_held(stages, sizes.minimum(tallest, height))
    for n in reversed(range(len(chain.earlier))):
        rows.insert(0, _slide(k, stages[n], stages[n + 1], capacities[n], image, rows[0], goes_on))
    for stage, (first, end) in zip(stages, rows, strict=True):
        with k.scope():
            above = image * k.size(stage.out.shape[2])
            (variant,), product = stage.plan.variants, product_of(stage, stage.plan.layer, before)
            variant.method.generate_rows(k, product, variant.weights, above + first, above + end)
    return before.then([k.finish(images * bands, "in bands")])
