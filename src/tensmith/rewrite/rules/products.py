"""Products, reassociated, distributed and merged."""

from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, reshape
from tensmith.rewrite.constants import derived
from tensmith.rewrite.linear import biased, layer_of
from tensmith.rewrite.rule import Match, Result, operands, rule


@rule(
    "Reshape(y := (MatMul | Add)(...))",
    always=True,
    only="kernels",
    examples=["(x(n, a, b).reshape(n * a, b) @ w(b, c) + w(1, c)).reshape(n, a, c)"],
    near_misses=[
        "(x(2, 3, b).reshape(6, b) @ w(b, c) + w(6, 1)).reshape(2, 3, c)",
        "(x(n, a, b).reshape(n * a, b) @ w(b, 6)).reshape(n, a, 2, 3)",
    ],
)
def unflatten_product(m: Match, y: Value) -> Result:
    """(x.reshape(-1, k) @ w + b).reshape(..., n) == x @ w + b, so that what follows fuses with the product"""
    layer = layer_of(m, y)
    if not layer or layer.product.op != "MatMul" or layer.x.op != "Reshape" or m.shared(y):
        return None
    if m.value.rank < 2 or m.value.shape[-1] != y.shape[-1] or not layer.has_channel_bias:
        return None
    x = reshape(operands(layer.x)[0], *m.value.shape[:-1], layer.x.shape[-1])
    bias = layer.bias and derived(layer.bias.shape[-1:], lambda b: b, layer.bias)
    return biased(apply("MatMul", x, layer.weights), bias)
