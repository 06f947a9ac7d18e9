"""Chooses how each convolution runs, and generates the direct kind."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from tensmith.backends.cpu import pairing
from tensmith.backends.cpu.abi import Code, Target
from tensmith.backends.cpu.driver import Driver, product_kernel
from tensmith.backends.cpu.emitter import Emitter
from tensmith.backends.cpu.language import Register
from tensmith.backends.cpu.methods import sparse, strassen, winograd
from tensmith.backends.cpu.methods.depthwise import depthwise_kernel, run_strips, strips_in
from tensmith.backends.cpu.operands import Preparation
from tensmith.backends.cpu.product import Product, with_paired_weights, with_weights
from tensmith.backends.cpu.tile import Panels
from tensmith.graph import expr, sizes
from tensmith.graph.dtypes import FLOAT32, Array
from tensmith.graph.nodes import constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.movement import pad
from tensmith.ops.tensor import placeholder
from tensmith.ops.window import Window
from tensmith.schedule.lowering import CONVOLUTIONS
from tensmith.schedule.storage import View, channels_last
from tensmith.schedule.work import Tuned

# With fewer channels than this, a tap is too short a loop: the taps of a row are read as one, from a padded copy.
FEW_CHANNELS = 8
# Costs are compared at the typical size and at this multiple of its batch, to see whether the best algorithm changes.
LARGE_BATCH = 16


def window_of(work: Tuned) -> Window:
    attrs = work.node.attrs
    return Window(work.node.operands[1].shape[2:], attrs["strides"], attrs["dilations"], attrs["pads"])


def _is_depthwise(work: Tuned, target: Target) -> bool:
    """Or as good as: a tile would leave half of its lanes idle on such groups."""
    (filters, depth), group = cast(tuple[int, ...], work.node.operands[1].shape[:2]), work.node.attrs["group"]
    narrow = depth == 1 or (work.node.op == "Conv" and target.isa.lanes % (2 * depth) == 0)
    return bool(narrow and group > 1 and filters == group * depth)


def copies_input(work: Tuned) -> bool:
    _, depth, *kernel = cast(tuple[int, ...], work.node.operands[1].shape)
    return depth < FEW_CHANNELS and work.node.attrs["group"] == 1 and kernel[-1] > 1


def _source(work: Tuned, before: Preparation) -> tuple[View, Window]:
    x, window = work.operands[0], window_of(work)
    assert x
    if copies_input(work):
        fill = placeholder(constant(work.node.attrs.get("fill", 0), x.dtype))
        x = pad(x, fill, pads=(0, 0, *window.starts, 0, 0, *window.ends))
        window = replace(window, pads=(0,) * len(window.pads))
    return before.strided(x, channels_last(x.rank)), window


def convolution_kernels(work: Tuned, target: Target) -> list[Code]:
    w, weights, before = work.operands[1], work.node.operands[1].array, Preparation(target)
    assert w
    x, window = _source(work, before)
    if _is_depthwise(work, target):
        taps_first = before.strided(w, (*range(1, w.rank), 0)) if weights is None else weights
        return before.then([depthwise_kernel(work, x, taps_first, window, target)])
    product = _as_product(work, x, window, target)
    if weights is not None:
        return before.then(_cheapest(work, product, x, weights, window, target))
    steps = before.right_side(w, (*range(2, w.rank), 1, 0))

    def element(stack: Shape, step: Size, column: Size) -> expr.Expr:
        *tap, channel = sizes.unflatten(step, (*window.kernel, w.shape[1]))
        return steps[(stack[0] * product.panels.columns + column, channel, *tap)]

    return before.then([product_kernel(replace(product, element=element), target, "direct")])


def runs_by_rows(work: Tuned, target: Target) -> bool:
    """Whether `run_image_rows` is as good a way to run it as any."""
    if work.node.op not in CONVOLUTIONS or (weights := work.node.operands[1].array) is None or weights.ndim < 4:
        return False
    direct = _forms(work, weights) == [winograd.DIRECT] and not sparse.is_mostly_zero(weights)
    return _is_depthwise(work, target) or (direct and work.node.attrs["group"] == 1)


def run_image_rows(k: Emitter, work: Tuned, before: Preparation, first: Register, end: Register) -> None:
    """Rows are counted on through the batch."""
    (x, window), weights, across = _source(work, before), work.node.operands[1].array, work.out.shape[3:]
    assert weights is not None
    if _is_depthwise(work, k.target):
        strips = k.size(strips_in(across, k.target))
        run_strips(k, work, x, weights, window, first * strips, end * strips)
        return
    product, pixels = _as_product(work, x, window, k.target), k.size(sizes.product(across))
    matrices = _matrices(product, weights)
    paired = with_paired_weights(product, matrices[0], k.target)
    driver = Driver(paired or with_weights(product, matrices, lambda stack: stack, k.target), k)
    driver.run_rows(first * pixels, end * pixels)


def _matrices(product: Product, weights: Array) -> Array:
    """(group, tap, step, column)."""
    group, columns, taps = cast(tuple[int, ...], (*product.stack, product.panels.columns, sizes.product(product.taps)))
    return weights.reshape(group, columns, weights.shape[1], -1).transpose(0, 3, 2, 1).reshape(group, taps, -1, columns)


def _is_plain(work: Tuned, weights: Array) -> bool:
    return bool(work.node.attrs["group"] == 1 and weights.dtype == FLOAT32 and weights.shape[1] >= FEW_CHANNELS)


def _forms(work: Tuned, weights: Array) -> list[winograd.Form]:
    plain = _is_plain(work, weights)
    return [form for form in winograd.FORMS if form.applies(window_of(work))] if plain else [winograd.DIRECT]


def _cheapest(work: Tuned, product: Product, x: View, weights: Array, window: Window, target: Target) -> list[Code]:
    """One kernel, or two of which each shape runs one."""
    matrices, plain, batch = _matrices(product, weights), _is_plain(work, weights), x.shape[0]

    def cost(form: winograd.Form, batch: Size) -> Size:
        pairs = form == winograd.DIRECT and pairing.saves(weights[0].size, len(weights), target.isa)
        return form.cost((batch, *work.out.shape[1:]), weights.shape[1], window, target, pairing.COST if pairs else 1)

    def generate(form: winograd.Form) -> Code:
        if form != winograd.DIRECT:
            return winograd.kernel(work, x, weights, window, form, target)
        if len(matrices) == 1 and (paired := with_paired_weights(product, matrices[0], target)):
            return product_kernel(paired, target)
        if plain and strassen.pays(product, matrices[0], target):
            return strassen.strassen_kernel(product, matrices[0], target)
        return product_kernel(with_weights(product, matrices, lambda stack: stack, target), target, "direct")

    larger = batch if isinstance(batch, int) else batch * LARGE_BATCH
    usual, other = (min(_forms(work, weights), key=lambda form: target.typical(cost(form, n))) for n in (batch, larger))
    if plain and sparse.is_cheaper(weights, *map(target.typical, (sizes.product(product.rows), cost(usual, batch)))):
        return [sparse.sparse_kernel(product, lambda: matrices, target)]
    # Each algorithm needs its own copy of the weights, so a second is kept only where it pays.
    if target.typical(cost(other, larger)) >= 0.8 * target.typical(cost(usual, larger)):
        return [generate(usual)]
    use_usual = sizes.at_least(cost(other, batch), cost(usual, batch))
    codes = zip(map(generate, (usual, other)), (use_usual, 1 - use_usual), strict=True)
    return [replace(code, tasks=code.tasks * chosen) for code, chosen in codes]


def _as_product(work: Tuned, x: View, window: Window, target: Target) -> Product:
    """Each output pixel is a row, and each tap points at an input pixel or at padding: nothing is copied."""
    filters, channels, *kernel = cast(tuple[int, ...], work.node.operands[1].shape)
    each = filters // work.node.attrs["group"]
    joined = window.starts[-1] == 0 and window.ends[-1] == 0 and x.strides[-1] * window.dilations[-1] == channels

    def row_start(stack: Shape, row: Shape, tap: Shape) -> tuple[Size, Size]:
        source = window.source(row[1:], tap)
        return x.offset((row[0], stack[0] * channels, *source)), window.covers(source, x.shape[2:])

    return Product(
        stack=(work.node.attrs["group"],),
        rows=(work.out.shape[0], *work.out.shape[2:]),
        taps=(*kernel[:-1], 1) if joined else tuple(kernel),
        depth=kernel[-1] * channels if joined else channels,
        panels=Panels.of(each, target.isa),
        a=x.buffer,
        row_start=row_start,
        store=lambda stack, row, column: work.store(row[0], stack[0] * each + column, *row[1:]),
        fill=work.node.attrs.get("fill", 0),
    )
