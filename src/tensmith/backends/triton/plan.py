"""Settles how each product and attention is cut into blocks, as plain data, before any code is made."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.triton.abi import Target
from tensmith.backends.triton.methods.choice import ATTENTION_METHODS, PRODUCT_METHODS, LayerPlan, plan_layer
from tensmith.backends.triton.methods.method import Codes, Extents
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, INT8
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Shape
from tensmith.schedule.lowering import PRODUCTS
from tensmith.schedule.work import Kernel, Schedule, Step, Tuned

# A product shallower than one tile runs as float32 loops. That also keeps positions times frequencies exact.
LEAST_DEPTH = 16
# So do groups with fewer filters than this, which would leave most of a tile empty.
LEAST_FILTERS = 4
# Codes in blocks of these lengths are decoded a block at a time.
_BLOCKS = (16, 32, 64, 128, 256)


@dataclass(frozen=True, kw_only=True)
class Planned(Tuned):
    plan: LayerPlan


def why_untiled(layer: Layer) -> str | None:
    if layer.window.kernel:
        is_narrow = layer.groups != 1 and sizes.bounds(layer.columns)[1] < LEAST_FILTERS
        return f"its groups have fewer than {LEAST_FILTERS} filters" if is_narrow else None
    is_shallow = layer.dtype == FLOAT32 and sizes.bounds(layer.depth)[1] < LEAST_DEPTH
    return f"its depth is under {LEAST_DEPTH}" if is_shallow else None


def _codes(right: Value) -> Codes | None:
    if right.node is None or right.op != "UnpackWeights" or right.rank != 2:
        return None
    attrs, depth = right.node.attrs, right.shape[0]
    block = attrs["blocks"][0]
    is_even = attrs["axis"] == 0 and block in _BLOCKS and isinstance(depth, int) and depth % block == 0
    return Codes(attrs["bits"], block if is_even else None)


def product_extents(layer: Layer, target: Target, codes: Codes | None = None) -> Extents:
    dtype, untiled = INT8 if layer.dtype == INT8 else target.factor_type, why_untiled(layer)
    has_window = bool(layer.window.kernel)
    return Extents(layer.groups, layer.rows, layer.columns, layer.depth, dtype, has_window, untiled, codes)


def head_groups(work: Tuned) -> tuple[Shape, int]:
    """The leading axes of an attention, with heads that read the same keys and values as one; and how many do."""
    stack, (keys, values) = work.out.shape[:-2], (x.shape[-3:-2] for x in work.operands[1:3] if x)
    if not stack or keys != values or not isinstance(stack[-1], int) or not isinstance(keys[0], int) or keys[0] == 0:
        return stack, 1
    return (*stack[:-1], keys[0]), stack[-1] // keys[0]


def _extents(work: Tuned, target: Target) -> Extents:
    left, right = work.operands[:2]
    assert left and right
    if work.node.op in PRODUCTS:
        layer = Layer.of(work.node, right.shape, work.out.shape, is_constant=False)
        return product_extents(layer, target, _codes(work.node.operands[1]))
    (groups, shared), (queries, width) = head_groups(work), work.out.shape[-2:]
    widest = max(cast(int, left.shape[-1]), cast(int, width))
    return Extents(sizes.product(groups), shared * queries, right.shape[-2], widest, target.factor_type)


def planned(schedule: Schedule, target: Target) -> Schedule:
    """The schedule with a plan in each product and attention."""
    plan_of = cache(partial(plan_layer, target=target))

    def with_plan(step: Step) -> Step:
        if not isinstance(step, Kernel) or not isinstance(work := step.work, Tuned):
            return step
        if work.node.op not in (*PRODUCTS, "FusedAttention"):
            return step
        methods = PRODUCT_METHODS if work.node.op in PRODUCTS else ATTENTION_METHODS
        return replace(step, work=Planned(**vars(work), plan=plan_of(methods, _extents(work, target))))

    return schedule.with_steps(lambda steps: map(with_plan, steps))
