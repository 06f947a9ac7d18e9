"""Attention, a block of queries at a time, with a running softmax. The scores never leave the registers."""

from dataclasses import replace
from typing import cast

from tensmith.backends.triton.abi import Code, Target, only_if, power_of_two
from tensmith.backends.triton.emitter import BOTH, Emitter
from tensmith.backends.triton.loops import joins_of
from tensmith.backends.triton.methods.attention import stretches
from tensmith.backends.triton.methods.choice import Variant
from tensmith.backends.triton.plan import Planned, head_groups
from tensmith.backends.triton.writer import COLUMNS, ROWS
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.attention import head_in
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.schedule.storage import Buffer, View, allocate
from tensmith.schedule.work import COMPUTED, Loops

# A block of wider heads does not fit the registers. Those run as two products and a softmax.
WIDEST_HEAD = 128
# For each query: the greatest score, and the sum of the weights.
_TOP, _WEIGHT = (expr.make(name, FLOAT32) for name in ("top", "weight"))


def _joining(work: Planned, position: Shape, partial: View, at: Shape) -> Loops:
    """Weighs each stretch's sums by how far its greatest score is from the greatest of all."""
    parts, width, column = partial.shape[-2], work.out.shape[-1], position[-1]
    top = expr.reduce("max", (parts,), lambda part: partial.tensor[(*at, part, width)])
    shift = expr.where(top.equals(float("-inf")), 0, top)

    def total(place: Size) -> Expr:
        def term(part: Size) -> Expr:
            return expr.exp(partial.tensor[(*at, part, width)] - shift) * partial.tensor[(*at, part, place)]

        return expr.reduce("add", (parts,), term)

    store = work.store(*position)
    value = expr.replaced(store.value, COMPUTED, _mean(work, total(column), total(width + 1)))
    return Loops((*at, column), (replace(store, value=value),))


def _mean(work: Planned, sums: Expr, weight: Expr) -> Expr:
    if work.node.attrs["nan_to_zero"]:
        return expr.where(weight > 0, sums / weight, 0)
    keys = work.operands[1]
    assert keys
    return expr.when(sizes.less(0, keys.shape[-2]), sums / weight, 0)


def attention_kernels(work: Planned, target: Target) -> list[Code]:
    return [code for each in work.plan.variants for code in only_if(each.condition, _kernels(work, each, target))]


def _kernels(work: Planned, variant: Variant, target: Target) -> list[Code]:
    """Heads that share keys and values are rows of one block, which reads those once."""
    k, attrs, dtype, tiling = Emitter(target), work.node.attrs, target.factor_type, variant.tiling
    q, keys, values, bias, keep = (*work.operands, None, None)[:5]
    assert q and keys and values
    stack, (queries, width), count = work.out.shape[:-2], work.out.shape[-2:], keys.shape[-2]
    deep, wide = (power_of_two(cast(int, n), 16, WIDEST_HEAD) for n in (q.shape[-1], width))
    (groups, shared), height, length = head_groups(work), tiling.rows, tiling.columns
    group, parts = loop_variables(groups, "head"), stretches(work.plan.layer, tiling, target)
    member, query, key, depth, column, part = loop_variables((shared, queries, count, q.shape[-1], width, parts), "a")
    head = (*group[:-1], *(last * shared + member for last in group[-1:]))
    key_block = sizes.index("key_block", sizes.ceildiv(count, length))

    def of_head(x: Tensor, *position: Size) -> Expr:
        return x[(*head_in(x.shape[:-2], stack, head), *position)]

    def at_score(x: Tensor) -> Expr:
        return x.broadcast_to((*stack, queries, count))[(*head, query, key)]

    score = COMPUTED if attrs["scale"] == 1 else COMPUTED * attrs["scale"]
    score = expr.where(at_score(keep), score, attrs["fill"]) if keep else score
    score = score + at_score(bias) if bias else score

    tasks = k.place((*group, part), (member, query), height)
    with k.scope():
        k.spread(COLUMNS, [depth], deep)
        left = k.factor(of_head(q, query, depth), dtype)
    w, lowest, rows = k.w, k.value(expr.neutral("max", FLOAT32)), frozenset([ROWS])
    top = w.variable(f"tl.broadcast_to({lowest}, ({height},))")
    total = w.variable(f"tl.full(({height},), 0, tl.float32)")
    sums = w.variable(f"tl.full(({height}, {wide}), 0, tl.float32)", BOTH)
    with k.loop([key_block], part):
        with k.scope():
            k.spread(COLUMNS, [key], length, key_block * length)
            with k.scope():
                k.spread(ROWS, [depth], deep)
                right = k.factor(of_head(keys, key, depth), dtype)
            k.known[COMPUTED] = w.variable(k.product(left, right, dtype), BOTH)
            scores = k.within_columns(k.value(score), lowest)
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
            rounded = k.value(k.as_operand(COMPUTED, dtype))
        w.line(f"{sums} = {k.product(rounded, right, dtype, w.variable(f'{sums} * {faded}[:, None]'))}")
        w.line(f"{total} = {total} * {faded} + total({weights}, 1)")
        w.line(f"{top} = {highest}")
    k.known[_TOP], k.known[_WEIGHT] = (w("{}[:, None]", each, axes=rows) for each in (top, total))
    k.spread(COLUMNS, [column], wide)
    k.known[COMPUTED], position, joins = sums, (*head, query, column), []
    if tiling.parts == 1:
        store = work.store(*position)
        k.store(replace(store, value=expr.replaced(store.value, COMPUTED, _mean(work, COMPUTED, _WEIGHT))))
    else:  # For each query and stretch: the sums, then those two. A row of them starts on 16 bytes.
        partial = allocate(FLOAT32, (*groups, shared, queries, parts, sizes.round_up(width + 2, 4)))
        partial = replace(partial, buffer=Buffer(FLOAT32, (variant.condition, *partial.shape)))
        at = (*group, member, query)
        for place, value in (column, COMPUTED), (width, _TOP), (width + 1, _WEIGHT):
            k.store(partial.store((*at, part, place), value))
        joins = joins_of(_joining(work, position, partial, at), target)
    return [k.finish(tasks, tiling.warps, tiling.stages, variant.name), *joins]
