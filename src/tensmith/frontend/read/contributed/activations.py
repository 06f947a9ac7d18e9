"""The Gelu family."""

from tensmith.frontend.read.binding import contributed
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply


@contributed("Gelu", "BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return apply("Gelu", apply("Add", x, bias) if bias else x)


@contributed("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return apply("Gelu", apply("Add", x, bias) if bias else x, approximate="tanh")


@contributed("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return apply("Mul", x, apply("Sigmoid", apply("Mul", x, alpha)))
