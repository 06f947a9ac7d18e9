"""Convolutions and products that are fused with a transposition, a sum or an activation."""

from typing import Any

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import activated, biased
from tensmith.frontend.read.contributed.norms import channels_first, channels_to_last
from tensmith.frontend.read.scope import Scope
from tensmith.graph.nodes import Value
from tensmith.ops.build import matrix_transpose, transpose
from tensmith.ops.tensor import NotNative


@contributed("FusedConv", any_type=True)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    scope: Scope,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **window: Any,
) -> Value:
    y = biased(scope, scope.standard("Conv", x, w, bias, **window), skip)
    return activated(scope, y, activation, *activation_params[:2])


@contributed("NhwcConv", "NhwcFusedConv")
def channels_last_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    scope: Scope,
    op: str,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **window: Any,
) -> Value:
    """Only NhwcConv has the channels of its filters last too."""
    operands = channels_first(x), channels_first(w) if op == "NhwcConv" else w, bias, skip and channels_first(skip)
    y = fused_conv(*operands, scope=scope, activation=activation, activation_params=activation_params, **window)
    return channels_to_last(y)


@contributed("ConvTransposeWithDynamicPads")
def conv_transpose(
    x: Value, w: Value, pads: Value | None = None, bias: Value | None = None, *, scope: Scope, **window: Any
) -> Value:
    if pads and pads.array is None:
        raise NotNative("its pads are known only at run time")
    return scope.standard("ConvTranspose", x, w, bias, pads=pads and scope.sizes_of(pads), **window)


@contributed("FusedGemm", any_type=True)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    scope: Scope,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attrs: Any,
) -> Value:
    y = scope.standard("Gemm", a, b, c, **attrs)
    return activated(scope, y, activation, activation_alpha, activation_beta, activation_gamma)


def _arranged(x: Value, transposed: int, rows_first: int) -> Value:
    if (transposed or rows_first) and not x.is_native:
        raise NotNative("it transposes an input whose rank is unknown; declare a shape for that value in the model")
    if rows_first:
        if x.rank < 3:
            raise ModelError("it can move the batch only of a tensor of rank 3 or more")
        x = transpose(x, *range(1, x.rank - 1), 0, x.rank - 1)
    return matrix_transpose(x) if transposed and x.rank > 1 else x


@contributed("FusedMatMul", "TransposeMatMul", "FusedMatMulActivation", any_type=True)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    scope: Scope,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    activation_axis: int = -1,
) -> Value:
    y = scope.standard("MatMul", _arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB))
    y = y if alpha == 1 else scope.standard("Mul", y, alpha)
    if activation == "Softmax":
        return scope.standard("Softmax", y, axis=activation_axis)
    return activated(scope, y, activation, activation_alpha, activation_beta, activation_gamma)


@contributed("GemmFastGelu", any_type=True)
def gemm_fast_gelu(x: Value, w: Value, bias: Value | None = None, *, scope: Scope) -> Value:
    return scope.standard("Gelu", biased(scope, scope.standard("MatMul", x, w), bias), approximate="tanh")
