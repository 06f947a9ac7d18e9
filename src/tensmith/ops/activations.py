"""Activation functions. Each formula stays finite wherever its result is, and passes NaN on."""

import math

from tensmith.errors import ModelError
from tensmith.graph.dtypes import FLOAT64, FLOATS
from tensmith.graph.expr import Expr, call, exp, fma, maximum, minimum, where
from tensmith.ops.registry import elementwise

elementwise("Relu")(lambda x: maximum(x, 0))
elementwise("PRelu")(lambda x, slope: where(x < 0, x * slope, x))
elementwise("Softsign", floats_only=True)(lambda x: x / (1 + abs(x)))


@elementwise("Sigmoid", floats_only=True)
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


@elementwise("Swish", floats_only=True)
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x / (1 + exp(x * -alpha))


@elementwise("Gelu", floats_only=True)
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which costs one exp and does not cancel for negative u.
        scale = -2 * math.sqrt(2 / math.pi)
        return x / (1 + exp(x * fma(x * x, 0.044715 * scale, scale)))
    if approximate != "none":
        raise ModelError(f"{approximate!r} is not an approximation of GELU")
    return x * fma(call("erf", x * math.sqrt(0.5)), 0.5, 0.5)


@elementwise("Softplus", floats_only=True)
def softplus(x: Expr) -> Expr:
    # log(1 + exp(x)) overflows float32 above x = 88.
    return maximum(x, 0) + call("log1p", exp(-abs(x)))


@elementwise("Mish", floats_only=True)
def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2). Beyond x = 20 that is 1 even in float64.
    e = exp(minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@elementwise("LeakyRelu", floats_only=True)
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    return where(x < 0, x * alpha, x)


@elementwise("ThresholdedRelu", floats_only=True)
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x > alpha, x, 0)


@elementwise("Elu", floats_only=True)
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x < 0, (exp(x) - 1) * alpha, x)


@elementwise("Selu", floats_only=True)
def selu(x: Expr, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Expr:
    return elu(x, alpha=alpha) * gamma


@elementwise("Celu", floats_only=True)
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return maximum(x, 0) + minimum((exp(x / alpha) - 1) * alpha, 0)


@elementwise("HardSigmoid", floats_only=True)
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return maximum(minimum(fma(x, alpha, beta), 1), 0)


@elementwise("HardSwish", floats_only=True)
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise("Shrink", mixed=True)
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    real = x.widened() if x.dtype in FLOATS else x.to(FLOAT64)
    return where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)).to(x.dtype)
