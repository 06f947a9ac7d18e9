"""Attention, a block of queries at a time. Their scores live only in the thread's cache, never in the arena."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from tensmith.backends.cpu.abi import Code, Target, threads
from tensmith.backends.cpu.emitter import CHAINS, Emitter
from tensmith.backends.cpu.language import WORD, Pointer, Register, Variable
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.primitives import across_lanes, primitive, transposed
from tensmith.backends.cpu.product import TASKS_PER_THREAD, finish_row
from tensmith.backends.cpu.tile import Panels, multiply_tile, point_at_rows
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.tensor import Tensor, follow, loop_variables
from tensmith.schedule.storage import View
from tensmith.schedule.work import COMPUTED, Tuned

# Row tiles that share each panel of keys, and of values, while it is in the nearest cache.
QUERY_TILES = 4


def _head_start(k: Emitter, view: View, stack: Shape, position: Shape) -> Pointer:
    """Where one head's matrix starts, allowing for broadcasting and for heads that share keys."""
    shape = view.shape[:-2]
    if shape and isinstance(shape[-1], int) and isinstance(stack[-1], int) and 1 < shape[-1] < stack[-1]:
        position, shape = (*position[:-1], position[-1] // (stack[-1] // shape[-1])), (*shape[:-1], stack[-1])
    return k.pointer(view.buffer) + k.size(view.offset((*follow(shape, stack, position), 0, 0)))


def _pack_keys(k: Emitter, keys: Pointer, stride: Register, count: Register, depth: int, out: Pointer) -> None:
    """Transposes into panels, a square of vectors at a time. The padding repeats the last key."""
    lanes, width = k.isa.lanes, k.isa.panel_width
    with k.loop(0, (count + (width - 1)) & -width, lanes) as first, k.loop(0, depth, lanes) as d:
        mask = k.f.first_lanes(d * -1 + depth, lanes) if depth % lanes else None
        square = [(keys + ((first + n).at_most(count - 1) * stride + d)).load(lanes, mask) for n in range(lanes)]
        corner = out + (first // width * (width * cast(int, sizes.round_up(depth, lanes))) + d * width + first % width)
        for n, line in enumerate(transposed(square)):
            (corner + n * width).store(line)


def _pack_values(k: Emitter, values: Pointer, stride: Register, count: Register, panels: Panels, out: Pointer) -> None:
    lanes, columns = k.isa.lanes, cast(int, panels.columns)
    with k.loop(0, k.size(panels.count)) as panel:

        def copy(width: int, used: Register | int) -> None:
            with k.loop(0, count) as key:
                for c in range(0, width, lanes):
                    mask = k.f.first_lanes(used - c, lanes) if columns % lanes else None
                    line = (values + (key * stride + panel * panels.width + c)).load(lanes, mask)
                    (out + (panel * count * panels.width + key * width + c)).store(line)

        panels.each_kind(k, panel, copy)


def _sweep(k: Emitter, kind: str, key: Size, count: Size, row: Pointer, new: Callable[[], Register]) -> Register:
    """Replaces each element of a row, which `new` finds as the computed value, and reduces the results."""
    start, widest = k.value(expr.neutral(kind, FLOAT32)), k.isa.lanes * (CHAINS if k.isa.tile_vectors > 2 else 2)
    total = Variable(start.spread(k.isa.lanes))

    def step(offset: Register) -> None:
        lanes = k.lanes
        k.bind_computed((row + offset).load(lanes.count))
        value = new().spread(lanes.count)
        (row + offset).store(value)
        value = value if lanes.mask is None else lanes.mask.choose(value, start)
        # A NaN need not win the maximum: it reaches the sum by itself.
        combine = Register.at_least if kind == "max" else Register.__add__
        while value.lanes > total.lanes:
            value = combine(
                value.shuffled(range(value.lanes // 2)), value.shuffled(range(value.lanes // 2, value.lanes))
            )
        total.set(combine(total.get(), value))

    k.vector_loop(key, 0, k.size(count), widest, step)
    return across_lanes(kind, total.get())


def attention_kernels(work: Tuned, target: Target) -> list[Code]:
    before, k, isa, attrs = Preparation(target), Emitter(target), target.isa, work.node.attrs
    q, keys, values = (before.strided(x) for x in work.operands[:3] if x)
    bias, keep = (*work.operands[3:], None, None)[:2]
    stack, (queries, columns) = work.out.shape[:-2], work.out.shape[-2:]
    depth, count, height = cast(int, q.shape[-1]), keys.shape[-2], isa.tile_rows
    panels, block = Panels.of(columns, isa), QUERY_TILES * height

    head = loop_variables(stack, "head")
    query, key, column = sizes.index("query", queries), sizes.index("key", count), sizes.index("column", columns)

    def at_score(x: Tensor) -> Expr:
        return x.broadcast_to((*stack, queries, count))[(*head, query, key)]

    score = COMPUTED if attrs["scale"] == 1 else COMPUTED * attrs["scale"]
    score = expr.where(at_score(keep), score, attrs["fill"]) if keep else score
    score = score + at_score(bias) if bias else score

    # Each thread packs a head once, so heads are cut up only as far as it takes to keep all threads busy.
    blocks, heads = sizes.ceildiv(queries, block), sizes.product(stack)
    parts = sizes.minimum(sizes.ceildiv(2 * TASKS_PER_THREAD * threads, sizes.maximum(heads, 1)), blocks)
    part = sizes.index("part", parts)
    k.bind_all([*head, part], k.task)
    padded, deep = sizes.round_up(count, isa.panel_width), cast(int, sizes.round_up(depth, isa.lanes))
    stride = k.size(padded + isa.lanes)  # The slack keeps rows out of each other's cache sets.
    packed_keys, packed_values = k.scratch(padded * deep), k.scratch(count * panels.padded)
    scores, sums = k.scratch(block * (padded + isa.lanes)), k.scratch(block * panels.width)
    inverses, starts = k.f.local(FLOAT32, block), k.f.local(WORD, height)

    with k.when((k.previous_task < 0) | ~(k.previous_task // k.size(parts)).equals(k.task // k.size(parts))):
        _pack_keys(k, _head_start(k, keys, stack, head), k.size(keys.strides[-2]), k.size(count), depth, packed_keys)
        _pack_values(
            k, _head_start(k, values, stack, head), k.size(values.strides[-2]), k.size(count), panels, packed_values
        )

    first_block, end_block = (k.size((part + n) * blocks) // k.size(parts) for n in (0, 1))
    with k.loop(first_block * block, end_block * block, block) as first:
        rows, q_stride = (k.size(queries) - first).at_most(block), k.size(q.strides[-2])
        q_rows = _head_start(k, q, stack, head) + first * q_stride
        with k.loop(0, k.size(padded), isa.panel_width) as first_key, k.loop(0, rows, height) as r:
            multiply_tile(
                k, rows=(rows - r).at_most(height), starts=point_at_rows(k, starts, q_rows + r * q_stride, q_stride),
                depth=depth, panel=packed_keys + first_key * deep, width=isa.panel_width,
                out=scores + (r * stride + first_key), out_stride=stride,
            )  # fmt: skip
        with k.loop(0, rows) as r:
            k.bind(query, first + r)
            row = scores + r * stride
            top = _sweep(k, "max", key, count, row, lambda: k.value(score))

            def weight() -> Register:
                k.bind_computed(k.value(COMPUTED) - top)
                return k.value(expr.exp(COMPUTED))

            total = _sweep(k, "add", key, count, row, weight)
            inverse = total.equals(0).choose(total, primitive("div", k.f.constant(1, FLOAT32), total))
            inverses[r] = inverse
            if attrs["nan_to_zero"]:
                with k.when(~total.equals(total)):
                    inverses[r] = 0
                    with k.loop(0, k.size(padded), isa.lanes) as offset:
                        (row + offset).store(k.f.constant(0, FLOAT32, isa.lanes))

        with k.loop(0, k.size(panels.count)) as panel:

            def combine(width: int, used: Register | int) -> None:
                with k.loop(0, rows, height) as r:
                    multiply_tile(
                        k, rows=(rows - r).at_most(height),
                        starts=point_at_rows(k, starts, scores + r * stride, stride),
                        depth=k.size(count), panel=packed_values + panel * k.size(count * panels.width), width=width,
                        out=sums + r * panels.width, out_stride=panels.width,
                    )  # fmt: skip
                with k.loop(0, rows) as r:
                    k.bind(query, first + r)
                    line = sums + r * panels.width
                    for c in range(0, width, isa.lanes):
                        (line + c).store((line + c).load(isa.lanes) * inverses[r])
                    finish_row(k, work.store(*head, query, column), column, panel * panels.width, used, line)

            panels.each_kind(k, panel, combine)
    return before.then([k.finish(heads * parts)])
