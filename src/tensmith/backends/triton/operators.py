"""MatMul and convolution: which kernel each gets, and how its weights are packed."""

from dataclasses import replace
from typing import cast

from tensmith.backends.triton.abi import Code, Target
from tensmith.backends.triton.loops import loop_kernels
from tensmith.backends.triton.product import Product, product_kernels, uses_tensor_cores
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import INT8, INT32, Array
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Node
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import index_map
from tensmith.ops.tensor import Tensor, loop_variables
from tensmith.ops.window import Window
from tensmith.schedule.storage import Store, weight_view
from tensmith.schedule.work import Loops, Tuned, computed

# A product shallower than one tile runs as float32 loops. That also keeps positions times frequencies exact.
LEAST_DEPTH = 16
# So do groups with fewer filters than this, which would leave most of a tile empty.
LEAST_FILTERS = 4


def is_tiled(node: Node) -> bool:
    """Whether a tuned node runs as a product of tiles, which rounds floats to the precision asked for."""
    if node.op in ("Conv", "ByteConv"):
        filters, group = cast(int, node.operands[1].shape[0]), node.attrs["group"]
        return bool(group == 1 or filters // group >= LEAST_FILTERS)
    if node.op == "MatMul":
        return sizes.bounds(node.operands[0].shape[-1])[1] >= LEAST_DEPTH
    return node.op in ("ByteMatMul", "FusedAttention")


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


def matmul_kernels(work: Tuned, target: Target) -> list[Code]:
    (a, b), weights = work.operands, work.node.operands[1].array
    assert a and b
    if not is_tiled(work.node):
        return as_loops(work, target)
    dtype = INT8 if b.dtype == INT8 else target.factor_type
    if weights is not None:
        # Tensor cores want both operands to run along the depth; plain multiply-adds, the right along its columns.
        last = (b.rank - 1, b.rank - 2) if uses_tensor_cores(dtype, target) else (b.rank - 2, b.rank - 1)
        b = weight_view(weights, (*range(b.rank - 2), *last), dtype).tensor
    position, depth = loop_variables(work.out.shape), sizes.index("depth", a.shape[-1])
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
    return product_kernels(Product(stack, rows, (column,), (depth,), left, right, dtype, store), target)


def convolution_kernels(work: Tuned, target: Target) -> list[Code]:
    """Each output pixel is a row, and each tap reads an input pixel or the padding: nothing is copied."""
    (x, w), attrs, weights = work.operands, work.node.attrs, work.node.operands[1].array
    assert x and w
    filters, channels, *kernel = cast(tuple[int, ...], w.shape)
    window, each = Window(tuple(kernel), attrs["strides"], attrs["dilations"], attrs["pads"]), filters // attrs["group"]
    dtype, filters_last = INT8 if w.dtype == INT8 else target.factor_type, (*range(2, w.rank), 1, 0)
    if not is_tiled(work.node):
        taps_first = w if weights is None else weight_view(weights, filters_last, w.dtype).tensor
        return as_loops(replace(work, operands=(x, taps_first)), target)
    if weights is not None:
        w = weight_view(
            weights, (0, *filters_last[:-1]) if uses_tensor_cores(dtype, target) else filters_last, dtype
        ).tensor
    batch, *pixel = loop_variables((work.out.shape[0], *work.out.shape[2:]))
    group, column, channel = loop_variables((attrs["group"], each, channels), "c")
    tap, which = loop_variables(window.kernel, "tap"), group * each + column
    left = window.read(x, (batch, group * channels + channel), tuple(pixel), tap, attrs.get("fill", 0))
    total = computed(work.node.outputs[0].dtype)
    if dtype == INT8 and weights is not None:
        left, total = _signed(left), _restored(total, weights, tuple(range(1, w.rank)), which)
    right, store = w[(which, channel, *tap)], _finished(work, (batch, which, *pixel), total)
    product = Product((group,), (batch, *pixel), (column,), (*tap, channel), left, right, dtype, store)
    return product_kernels(product, target)
