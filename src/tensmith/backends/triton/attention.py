"""Attention, a block of queries at a time, with a running softmax. The scores never leave the registers."""

from typing import cast

from tensmith.backends.triton.abi import Code, Target, power_of_two
from tensmith.backends.triton.emitter import BOTH, Emitter
from tensmith.backends.triton.product import uses_tensor_cores
from tensmith.backends.triton.writer import COLUMNS, ROWS
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Size
from tensmith.ops.attention import head_in
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.work import COMPUTED, Tuned

# A block of wider heads does not fit the registers. Those run as two products and a softmax.
WIDEST_HEAD = 128


def _blocks(widest: int, target: Target) -> tuple[int, int, int]:
    """The queries and the keys in a block, and the warps."""
    if target.hardware.wide_tiles:
        return 256, 256, 1
    if not uses_tensor_cores(target.factor_type, target):
        return 16, 16, 4 if widest <= 64 else 8
    return 64, 64 if widest * target.factor_type.itemsize <= 128 else 32, 4


def attention_kernels(work: Tuned, target: Target) -> list[Code]:
    k, attrs, dtype = Emitter(target), work.node.attrs, target.factor_type
    q, keys, values, bias, keep = (*work.operands, None, None)[:5]
    assert q and keys and values
    stack, (queries, width), count = work.out.shape[:-2], work.out.shape[-2:], keys.shape[-2]
    deep, wide = (power_of_two(cast(int, n), 16, WIDEST_HEAD) for n in (q.shape[-1], width))
    height, length, warps = _blocks(max(deep, wide), target)
    head = loop_variables(stack, "head")
    query, key, depth, column = loop_variables((queries, count, q.shape[-1], width), "a")
    key_block = sizes.index("key_block", sizes.ceildiv(count, length))

    def of_head(x: Tensor, *position: Size) -> Expr:
        return x[(*head_in(x.shape[:-2], stack, head), *position)]

    def at_score(x: Tensor) -> Expr:
        return x.broadcast_to((*stack, queries, count))[(*head, query, key)]

    score = COMPUTED if attrs["scale"] == 1 else COMPUTED * attrs["scale"]
    score = expr.where(at_score(keep), score, attrs["fill"]) if keep else score
    score = score + at_score(bias) if bias else score

    tasks = k.place(head, (query,), height)
    with k.scope():
        k.spread(COLUMNS, [depth], deep)
        left = k.factor(of_head(q, query, depth), dtype)
    w, lowest, rows = k.w, k.value(expr.neutral("max", FLOAT32)), frozenset([ROWS])
    top = w.variable(f"tl.broadcast_to({lowest}, ({height},))")
    total = w.variable(f"tl.full(({height},), 0, tl.float32)")
    sums = w.variable(f"tl.full(({height}, {wide}), 0, tl.float32)", BOTH)
    with k.loop([key_block]):
        with k.scope():
            k.spread(COLUMNS, [key], length, key_block * length)
            with k.scope():
                k.spread(ROWS, [depth], deep)
                right = k.factor(of_head(keys, key, depth), dtype)
            k.known[COMPUTED] = w.variable(k.product(left, right, dtype), BOTH)
            scores = k.value(score)
            for mask in k.in_range([COLUMNS]):
                scores = w("tl.where({}, {}, {})", mask, scores, lowest)
        # A NaN need not win the maximum: it reaches the sum by itself.
        highest = w.variable(f"tl.maximum({top}, greatest({scores}, 1))")
        shift = w.variable(f"tl.where({highest} == {lowest}, 0.0, {highest})")
        weights = w.variable(f"tl.exp({scores} - {shift}[:, None])", BOTH)
        faded = w.variable(f"tl.exp({top} - {shift})")
        with k.scope():
            k.spread(ROWS, [key], length, key_block * length)
            k.spread(COLUMNS, [column], wide)
            right = k.factor(of_head(values, key, column), dtype)
            k.known[COMPUTED] = weights
            rounded = k.value(COMPUTED.to(dtype))
        w.line(f"{sums} = {k.product(rounded, right, dtype, w.variable(f'{sums} * {faded}[:, None]'))}")
        w.line(f"{total} = {total} * {faded} + total({weights}, 1)")
        w.line(f"{top} = {highest}")
    total = w("{}[:, None]", total, axes=rows)
    result = w("tl.div_rn({}, {})", sums, total)
    if attrs["nan_to_zero"]:
        result = w("tl.where({} > 0, {}, 0.0)", total, result)
    elif (any_keys := sizes.less(0, count)) != 1:
        result = w("tl.where({}, {}, 0.0)", k.holds(any_keys), result)
    k.spread(COLUMNS, [column], wide)
    k.known[COMPUTED] = result
    k.store(work.store(*head, query, column))
    return [k.finish(tasks, warps, 2)]
