"""InstanceNormDropout as graphs, forward and backward, for any back end to compile."""

from dataclasses import dataclass

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, INT64, DType
from tensmith.graph.nodes import Definition, Graph, Type, Value, size_constant
from tensmith.ops.build import apply, cast, per_channel, reshape, transpose
from tensmith.ops.dropout import dropped
from tensmith.ops.normalization import group_statistics

_AXES = ("batch", "height", "width")
TYPICAL_SIZES = dict(zip(_AXES, (8, 128, 128), strict=True))


@dataclass(frozen=True)
class Variant:
    """What the kernels are specialised on. The other sizes, the ratio and the key arrive at run time."""

    channels: int
    dtype: DType
    channels_last: bool  # Images then come and go as (batch, height, width, channels).
    epsilon: float
    dropping: bool
    own_statistics: bool  # Otherwise the inputs "mean" and "variance" are used.
    tracking: bool  # Also give the batch's average mean and variance.
    plane: tuple[int, int] | None = None  # The height and width, if they are fixed too.


class _Parts:
    """What both directions are made of. An input exists once something asks for it."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.inputs = variant, dict[str, Value]()
        self.wide = FLOAT64 if variant.dtype == FLOAT64 else FLOAT32
        self._image = self.image("x")
        self.shape = self._image.shape
        self.weight = self.vector("weight")

    def _input(self, name: str, dtype: DType, *shape: sizes.Size) -> Value:
        return self.inputs.setdefault(name, Value(Type(dtype, shape), name=name))

    def vector(self, name: str) -> Value:
        return per_channel(self._input(name, self.wide, self.variant.channels), 4)

    def image(self, name: str) -> Value:
        """A new reader each time. A value with several readers would be stored, and these are too large for that."""
        (n, h, w), c, dtype = map(sizes.symbol, _AXES), self.variant.channels, self.variant.dtype
        h, w = self.variant.plane or (h, w)
        if self.variant.channels_last:
            return transpose(self._input(name, dtype, n, h, w, c), 0, 3, 1, 2)
        return self._input(name, dtype, n, c, h, w)

    def statistics(self, epsilon: float) -> tuple[Value, Value]:
        """The mean and the inverse deviation."""
        if not self.variant.own_statistics:
            centre, variance = self.vector("mean"), self.vector("variance")
            return centre, apply("Reciprocal", apply("Sqrt", apply("Add", variance, epsilon)))
        (n, c, h, w), x = self.shape, self._image
        centre, inverse = group_statistics(x if self.variant.channels_last else reshape(x, n, c, h * w), c, epsilon)
        return reshape(centre, n, c, 1, 1), reshape(inverse, n, c, 1, 1)

    def standardized(self, centre: Value, inverse: Value) -> Value:
        return apply("Mul", apply("Sub", cast(self._image, self.wide), centre), inverse)

    def dropped(self, x: Value) -> Value:
        if not self.variant.dropping:
            return x
        return dropped(x, self._input("key", INT64, 2), self._input("ratio", self.wide), sharing=4)[0]

    def graph(self, image: Value, **vectors: Value) -> Graph:
        image = cast(image, self.variant.dtype)
        last = self.variant.channels_last
        outputs = (transpose(image, 0, 2, 3, 1) if last else image, *vectors.values())
        symbols = (*_AXES, None) if last else (_AXES[0], None, *_AXES[1:])
        return Graph((*self.inputs.values(),), outputs, ("image", *vectors), (Definition(self.inputs["x"], symbols),))


def forward_graph(variant: Variant) -> Graph:
    parts = _Parts(variant)
    bias = parts.vector("bias")
    if variant.own_statistics and not variant.channels_last:
        y = apply("Standardize", parts.image("x"), axis=2, epsilon=variant.epsilon, centred=True)
    else:
        y = parts.standardized(*parts.statistics(variant.epsilon))
    y = parts.dropped(apply("Add", apply("Mul", cast(y, parts.wide), parts.weight), bias))
    if not variant.tracking:
        return parts.graph(y)
    centre, inverse = parts.statistics(0.0)
    moments = {"mean": centre, "variance": apply("Reciprocal", apply("Mul", inverse, inverse))}
    return parts.graph(y, **{name: apply("ReduceMean", v, axes=(0, 2, 3), keepdims=0) for name, v in moments.items()})


def backward_graph(variant: Variant) -> Graph:
    """The gradients of x, weight and bias. The mask and the statistics are computed again rather than kept."""
    parts = _Parts(variant)
    centre, inverse = parts.statistics(variant.epsilon)

    def gradient() -> Value:
        return parts.dropped(cast(parts.image("gradient"), parts.wide))

    weighted = apply("Mul", gradient(), parts.standardized(centre, inverse))
    of_weight, of_bias = (apply("ReduceSum", v, axes=(2, 3)) for v in (weighted, gradient()))
    of_x = gradient()
    if variant.own_statistics:
        through_statistics = apply("Add", apply("Mul", parts.standardized(centre, inverse), of_weight), of_bias)
        pixels = cast(size_constant([sizes.product(parts.shape[2:])], (), INT64), parts.wide)
        of_x = apply("Sub", of_x, apply("Mul", through_statistics, apply("Reciprocal", pixels)))
    of_x = apply("Mul", of_x, apply("Mul", inverse, parts.weight))
    weight, bias = (apply("ReduceSum", v, axes=(0, 2, 3), keepdims=0) for v in (of_weight, of_bias))
    return parts.graph(of_x, weight=weight, bias=bias)
