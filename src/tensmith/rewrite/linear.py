"""A product with constant weights and its bias, which many rules treat as one layer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensmith.backends.cpu.halves import FEWEST_WEIGHTS
from tensmith.graph.dtypes import FLOAT32, FLOAT64, Array
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply
from tensmith.ops.tensor import broadcast_shapes
from tensmith.rewrite.constants import count_of, derived, fixed_shape, is_constant
from tensmith.rewrite.rule import Declined, Match, attrs, operands
from tensmith.rewrite.weights import fit_16_bits

# Rules that change the order of arithmetic keep to these. In 16 bits the rounding would show, or a weight overflow.
REALS = (FLOAT32, FLOAT64)
NOT_REAL = Declined("the type is not float32 or float64")
QUANTIZED = Declined("an operand is quantized, and the product would lose its integer kernel")
NARROW = Declined("the weights fit 16 bits, and would take twice the memory once they are scaled")


@dataclass(frozen=True)
class Layer:
    result: Value
    product: Value  # A MatMul by a matrix, a Conv or a ConvTranspose.
    bias: Value | None = None  # A constant of any shape that broadcasts to the product's.

    @property
    def x(self) -> Value:
        return operands(self.product)[0]

    @property
    def weights(self) -> Value:
        return operands(self.product)[1]

    @property
    def axis(self) -> int:
        return channel_axis(self.product)

    @property
    def groups(self) -> int:
        return int(attrs(self.product).get("group", 1))

    @property
    def channels(self) -> int:
        """Of the result."""
        shape = fixed_shape(self.weights)
        return shape[0] if self.product.op == "Conv" else shape[1] * self.groups

    @property
    def has_channel_bias(self) -> bool:
        """Or none at all."""
        return self.bias is None or varies_only_along(self.bias, self.product, self.axis)

    def is_kept_narrow(self, m: Match) -> bool:
        """Whether our kernels will read its weights in 16 bits, provided that they stay as they are."""
        large = self.weights.dtype == FLOAT32 and count_of(self.weights) >= FEWEST_WEIGHTS
        return m.target == "kernels" and self.product.op == "MatMul" and large and fit_16_bits(self.weights)

    def weights_times(self, gain: Value, *, side: str) -> Value:
        """Scaled for each channel of the "input" or of the "result"."""
        op, groups = self.product.op, self.groups
        on_first_axis = (side == "input") == (op != "Conv")
        first, second, *_ = fixed_shape(self.weights)
        count = first if on_first_axis else second * groups  # x's may be symbolic.

        def scaled(w: Array, g: Array) -> Array:
            grouped = w.reshape(groups, w.shape[0] // groups, w.shape[1], -1) if w.size and w.ndim > 2 else w
            each = np.broadcast_to(g.ravel(), count)
            if grouped.ndim == 2:
                return np.asarray(w * (each[:, None] if on_first_axis else each))
            return np.asarray(grouped * each.reshape((groups, -1, 1, 1) if on_first_axis else (groups, 1, -1, 1)))

        return derived(self.weights.shape, scaled, self.weights, gain, multiplies=True)


def channel_axis(product: Value) -> int:
    """In both the input and the result."""
    return product.rank - 1 if product.op == "MatMul" else 1


def is_quantized(*products: Value) -> bool:
    return any(v.op in ("DequantizeLinear", "UnpackWeights") for product in products for v in operands(product))


def is_weighted(product: Value) -> bool:
    if product.op not in ("MatMul", "Conv", "ConvTranspose") or product.dtype not in REALS:
        return False
    weights = operands(product)[1]
    return is_constant(weights) and 0 not in weights.shape and (product.op != "MatMul" or weights.rank == 2)


def layer_of(m: Match, value: Value) -> Layer | None:
    """The layer that ends in `value`, if nothing else reads its product."""
    if is_weighted(value):
        return Layer(value, value)
    if value.op == "Add":
        for product, bias in (operands(value), operands(value)[::-1]):
            if is_weighted(product) and is_constant(bias) and product.shape == value.shape and not m.shared(product):
                return Layer(value, product, bias)
    return None


def layer_from(m: Match, product: Value) -> Layer:
    """The layer that starts with a weighted product. It takes in a bias only if that is for each channel."""
    reader = next(iter(m.users[product]))
    layer = layer_of(m, reader.outputs[0]) if reader.op == "Add" else None
    return layer if layer and layer.product is product and layer.has_channel_bias else Layer(product, product)


def biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else apply("Add", y, bias)


def varies_only_along(part: Value, whole: Value, axis: int) -> bool:
    """Whether `part` broadcasts to `whole` with one number for each position on `axis`, or just one."""
    first = whole.rank - part.rank
    return first >= 0 and all(n == 1 or (a, n) == (axis, whole.shape[a]) for a, n in enumerate(part.shape, first))


def combined(operation: Callable[[Array, Array], Array], a: Value, b: Value) -> Value:
    """An elementwise function of two constants."""
    return derived(broadcast_shapes(a.shape, b.shape), operation, a, b, multiplies=operation is np.multiply)


def summed(a: Value | None, b: Value | None) -> Value | None:
    return a or b if a is None or b is None else combined(np.add, a, b)


def is_pointwise(conv: Value) -> bool:
    """Whether a Conv only mixes channels."""
    window = attrs(conv)
    return set(operands(conv)[1].shape[2:]) == set(window["strides"]) == {1} and set(window["pads"]) == {0}
