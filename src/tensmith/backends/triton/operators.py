"""MatMul and convolution: which kernel each gets, and how its weights are packed."""

from dataclasses import replace
from typing import cast

from tensmith.backends.triton import tf32
from tensmith.backends.triton.abi import Code, Target
from tensmith.backends.triton.loops import loop_kernels
from tensmith.backends.triton.plan import Planned
from tensmith.backends.triton.product import Product, product_kernels
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT32, Array, DType
from tensmith.graph.expr import Expr
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import index_map
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import Order, Store, weight_view
from tensmith.schedule.work import Loops, Tuned, computed


def _packed(weights: Array, order: Order, dtype: DType, target: Target) -> Tensor:
    view = weight_view(weights, order, dtype)
    return (tf32.rounded_weights(view) if dtype == FLOAT32 and target.precision == "tf32" else view).tensor


def _finished(work: Tuned, position: Shape, result: Expr) -> Store:
    """The epilogue at a position, applied to what the node computes there."""
    store = work.store(*position)
    value = expr.rewrite(store.value, lambda e: result if e.op == "computed" else e)
    return replace(store, value=value)


def as_loops(work: Tuned, target: Target) -> list[Code]:
    """By the operator's index map, in the order in which the result lies in memory."""
    result, position = index_map(work.node, work.operands), loop_variables(work.out.shape)
    assert isinstance(result, Tensor)
    order = sorted(range(result.rank), key=lambda axis: -target.typical(work.out.strides[axis]))
    loops = Loops(tuple(position[axis] for axis in order), (_finished(work, position, result[position]),))
    return loop_kernels(loops, target)


def _signed(byte: Expr) -> Expr:
    """Tensor cores multiply signed bytes, so an unsigned one goes in less 128."""
    return expr.bitcast(byte ^ 128, INT8)


def _restored(total: Expr, weights: Array, axes: tuple[int, ...], column: Size) -> Expr:
    """Makes up for `_signed`, by 128 times the sum of each column's weights."""
    return total + weight_view(128 * weights.sum(axes, dtype=INT32), (0,), INT32).tensor[column]


def matmul_kernels(work: Planned, target: Target) -> list[Code]:
    (a, b), weights = work.operands, work.node.operands[1].array
    assert a and b
    if (layer := work.plan.layer).untiled:
        return as_loops(work, target)
    dtype = layer.dtype
    if weights is not None:
        # Tensor cores want both operands to run along the depth; plain multiply-adds, the right along its columns.
        last = (b.rank - 1, b.rank - 2) if target.uses_tensor_cores(dtype) else (b.rank - 2, b.rank - 1)
        b = _packed(weights, (*range(b.rank - 2), *last), dtype, target)
    # A step then stays within one block of codes, and reads one row of scales.
    extents = (layer.depth // block, block) if (block := layer.codes and layer.codes.block) else (layer.depth,)
    position, steps = loop_variables(work.out.shape), loop_variables(extents, "depth")
    depth = sizes.flatten(steps, extents)
    *batch, row, column = position
    left = a.broadcast_to((*work.out.shape[:-2], *a.shape[-2:]))[(*batch, row, depth)]
    right = b.broadcast_to((*work.out.shape[:-2], *b.shape[-2:]))[(*batch, depth, column)]
    total = computed(work.node.outputs[0].dtype)
    if dtype == INT8 and weights is not None:
        left, total = _signed(left), _restored(total, weights, (0,), column)
    # Batch axes along which the right side does not change just add rows.
    stack = tuple(v for v in batch if sizes.as_atom(v) in right.variables)
    rows = (*(v for v in batch if v not in stack), row)
    store = _finished(work, position, total)
    return product_kernels(Product(stack, rows, (column,), steps, left, right, dtype, store), work.plan, target)


def convolution_kernels(work: Planned, target: Target) -> list[Code]:
    """Each output pixel is a row, and each tap reads an input pixel or the padding: nothing is copied."""
    (x, w), attrs, weights = work.operands, work.node.attrs, work.node.operands[1].array
    assert x and w
    filters, channels, *kernel = cast(tuple[int, ...], w.shape)
    window, each = Window(tuple(kernel), attrs["strides"], attrs["dilations"], attrs["pads"]), filters // attrs["group"]
    dtype, filters_last = work.plan.layer.dtype, (*range(2, w.rank), 1, 0)
    if work.plan.layer.untiled:
        taps_first = w if weights is None else weight_view(weights, filters_last, w.dtype).tensor
        return as_loops(replace(work, operands=(x, taps_first)), target)
    if weights is not None:
        order = (0, *filters_last[:-1]) if target.uses_tensor_cores(dtype) else filters_last
        w = _packed(weights, order, dtype, target)
    batch, *pixel = loop_variables((work.out.shape[0], *work.out.shape[2:]))
    group, column, channel = loop_variables((attrs["group"], each, channels), "c")
    tap, which = loop_variables(window.kernel, "tap"), group * each + column
    left = window.read(x, (batch, group * channels + channel), tuple(pixel), tap, attrs.get("fill", 0))
    total = computed(work.node.outputs[0].dtype)
    if dtype == INT8 and weights is not None:
        left, total = _signed(left), _restored(total, weights, tuple(range(1, w.rank)), which)
    right, store = w[(which, channel, *tap)], _finished(work, (batch, which, *pixel), total)
    product = Product((group,), (batch, *pixel), (column,), (*tap, channel), left, right, dtype, store)
    return product_kernels(product, work.plan, target)
