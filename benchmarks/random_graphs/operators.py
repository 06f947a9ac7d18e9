"""Steps of about one operator. Each takes a float32 tensor and gives one, with values that stay finite."""

import numpy as np
from onnx import TensorProto

from benchmarks.random_graphs.builder import BOOL, FLOAT, INT, RUNS, need

STEPS = []


def step(weight=1):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def partner(b, x):
    """A constant or a new input that broadcasts against `x`."""
    dimensions = [
        x.sizes(axis) if b.chance(0.6) else (1,) * RUNS for axis in range(b.random.randint(0, x.rank), x.rank)
    ]
    if b.chance(0.35):
        return b.input(dimensions)
    return b.weight(*(sizes[0] if len(set(sizes)) == 1 else 1 for sizes in dimensions))


def positive(b, x):
    return b.op("Add", b.op("Abs", x), 0.5)


def to_float(b, x):
    return b.op("Cast", x, to=TensorProto.FLOAT)


@step(4)
def unary(b, x):
    plain = "Relu Relu Sigmoid Tanh Neg Abs Erf Sin Cos Atan Asinh Softplus Softsign HardSwish Mish Selu Gelu Identity"
    if b.chance(0.7):
        return b.op(b.pick(*plain.split()), x)
    return b.op(b.pick("LeakyRelu", "Elu", "HardSigmoid", "Celu"), x, alpha=b.pick(0.1, 0.5, 1.5))


@step()
def unary_on_a_domain(b, x):
    if b.chance():
        return b.op(b.pick("Log", "Sqrt", "Reciprocal"), positive(b, x))
    return b.op(b.pick("Exp", "Sinh", "Cosh", "Tan", "Asin", "Acos", "Atanh"), b.op("Mul", b.op("Tanh", x), 0.9))


@step(4)
def binary(b, x):
    op, other = b.pick("Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "Sum", "Mean"), partner(b, x)
    if op == "Div":
        return b.op(op, x, positive(b, other)) if b.chance() else b.op(op, other, positive(b, x))
    return b.op(op, *b.pick((x, other), (other, x)))


@step(2)
def scalar(b, x):
    if b.chance(0.2):
        return b.op("Pow", b.op("Tanh", x), b.pick(1, 2, 3))
    return b.op(b.pick("Add", "Mul", "Sub", "Div"), x, b.pick(1, -1, 0.5, 2, -1.25))


@step()
def clip(b, x):
    bounds = b.pick({"min": -0.5, "max": 0.75}, {"min": 0.0, "max": 6.0}, {"min": 0.1}, {"max": 0.3})
    return b.op("Clip", x, **bounds) if b.chance(0.8) else b.op("PRelu", x, b.weight(x.fixed(-1)))


@step()
def where(b, x):
    test = b.op(b.pick("Less", "Greater", "LessOrEqual", "GreaterOrEqual"), x, partner(b, x))
    if b.chance(0.4):
        test = b.op(b.pick("And", "Or", "Xor"), b.op("Not", test), b.input([x.sizes(a) for a in range(x.rank)], BOOL))
    return to_float(b, test) if b.chance(0.2) else b.op("Where", test, *b.pick((x, partner(b, x)), (0.25, x)))


@step()
def integers(b, x):
    kind = b.pick(TensorProto.INT32, TensorProto.INT64)
    whole = b.op("Cast", b.op("Mul", b.op("Tanh", x), 7.3), to=kind)
    return to_float(b, b.op(b.pick("Add", "Mul", "Div", "Mod", "Sub"), whole, b.pick(2, 3, -3)))


@step()
def rounding(b, x):
    if b.chance(0.3):
        scale, zero = b.constant(b.numbers.uniform(0.02, 0.05)), b.constant(b.pick(3, 120), b.pick(np.uint8, np.int8))
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, scale, zero), scale, zero, shapes=x.shapes)
    return b.op(b.pick("Floor", "Ceil", "Round"), b.op("Add", x, 0.123))


@step()
def through_double(b, x):
    wide = b.op("Cast", x, to=TensorProto.DOUBLE)
    return to_float(b, b.op(b.pick("Mul", "Add"), wide, 1.5) if b.chance() else wide)


@step(3)
def transpose(b, x):
    need(x.rank > 1)
    return b.op("Transpose", x, perm=b.random.sample(range(x.rank), x.rank))


@step(3)
def reshape(b, x):
    need(x.rank > 0)
    axis, form = b.random.randrange(x.rank), b.pick("merge", "split", "flatten", "unsqueeze", "squeeze")
    if form == "merge":
        return b.op("Reshape", x, shape=[0] * axis + [-1] + [x.fixed(a) for a in range(axis + 2, x.rank)])
    if form == "split":
        factor = b.pick(*(n for n in (1, 2, 3, 4) if x.fixed(axis) % n == 0))
        return b.op("Reshape", x, shape=[0] * axis + [-1, factor] + [x.fixed(a) for a in range(axis + 1, x.rank)])
    if form == "squeeze":
        need(x.fixed(axis) == 1)
        return b.op("Squeeze", x, axes=[axis])
    return b.op("Flatten", x, axis=axis) if form == "flatten" else b.op("Unsqueeze", x, axes=[b.axis(x)])


@step(2)
def reshape_by_shape_arithmetic(b, x):
    need(x.rank > 1)
    order = b.random.sample(range(x.rank), x.rank)
    shape = b.op("Shape", x)
    parts = [b.op("Gather", shape, b.constant([axis])) for axis in order]
    shapes = [[own[axis] for axis in order] for own in x.shapes]
    if b.chance():
        parts[:2], shapes = [b.op("Mul", *parts[:2])], [[s[0] * s[1], *s[2:]] for s in shapes]
    return b.op("Reshape", x, b.op("Concat", *parts, axis=0), shapes=shapes)


@step()
def positions(b, x):
    need(x.rank > 0)
    length = b.op("Gather", b.op("Shape", x), b.constant(-1))
    if b.chance():
        ramp = b.op("Range", b.constant(0), length, b.constant(1), shapes=[shape[-1:] for shape in x.shapes])
        return b.op("Add", x, b.op("Mul", to_float(b, ramp), 0.1))
    need(max(x.sizes(-1)) <= 64)
    ends = b.op("Unsqueeze", length, axes=[0])
    return b.op("Add", x, b.op("Slice", b.weight(64), starts=[0], ends=ends, shapes=[s[-1:] for s in x.shapes]))


@step(5)
def slice_(b, x):
    axes = list({b.axis(x) % x.rank for _ in range(b.pick(1, 1, 2))})
    forward = [(0, 1, 1), (-1, 2**63 - 1, 1), (1, 2**31, 1), (0, -1, 1), (0, 99, 2), (1, 99, 2), (1, 3, 1), (-3, -1, 1)]
    cuts = [b.pick(*forward, (0, 99, 3), (-1, -(2**63), -1), (-2, 0, -2), (2, -99, -1)) for _ in axes]
    starts, ends, steps = map(list, zip(*cuts, strict=True))
    return b.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


@step(3)
def gather(b, x):
    axis = b.axis(x)
    size, shape = x.least(axis), b.pick((), (), (1,), (3,), (2, 2))
    low = -size if b.opset >= 11 else 0
    indices = b.input(shape, INT, low, size) if b.chance(0.3) else b.constant(b.numbers.integers(low, size, shape))
    return b.op("Gather", x, indices, axis=axis)


@step()
def gather_elements(b, x):
    axis = b.axis(x)
    if b.chance():
        return b.op("GatherND", x, b.input([3, 1], INT, 0, x.least(0)))
    indices = b.input([x.sizes(a) for a in range(x.rank)], INT, -x.least(axis), x.least(axis))
    return b.op("GatherElements", x, indices, axis=axis)


@step()
def scatter(b, x):
    need(x.rank > 0)
    updates = b.input([1, *(x.sizes(a) for a in range(1, x.rank))])
    return b.op("ScatterND", x, b.constant([[b.random.randrange(x.least(0))]]), updates)


@step(2)
def concat(b, x):
    axis = b.axis(x)
    other = b.input([b.pick(1, 2, 5) if a == axis % x.rank else x.sizes(a) for a in range(x.rank)])
    return b.op("Concat", *b.pick((x, other), (other, x), (x, unary(b, x), other)), axis=axis)


@step(2)
def split(b, x):
    axis = b.axis(x)
    size = x.fixed(axis)
    need(size > 1)
    first, second = b.op("Split", x, outputs=2, axis=axis, split=[size // 2, size - size // 2])
    if size % 2 == 0 and b.chance(0.6):
        return b.op("Mul", first, b.op("Sigmoid", second))
    return b.pick(first, second) if b.chance() else b.op("Concat", b.op("Neg", second), first, axis=axis)


@step()
def repeat(b, x):
    need(x.rank > 0)
    if b.chance():
        return b.op("Tile", x, repeats=[b.pick(1, 1, 2, 3) for _ in range(x.rank)])
    return b.op("Expand", x, shape=[b.pick(1, 2), *(3 if set(x.sizes(a)) == {1} else 1 for a in range(x.rank))])


@step()
def pad(b, x):
    need(x.rank > 0)
    mode = b.pick("constant", "constant", "edge", "reflect")
    pads = [min(b.pick(0, 0, 1, 2), x.least(a % x.rank) - (mode == "reflect")) for a in range(2 * x.rank)]
    fill = {"constant_value" if b.opset >= 11 else "value": 0.5} if mode == "constant" and b.chance() else {}
    return b.op("Pad", x, pads=pads, mode=mode, **fill)


@step(3)
def reduce(b, x):
    kinds = ("Sum", "Sum", "Mean", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
    axes = sorted({b.axis(x) % x.rank for _ in range(b.pick(1, 1, 2))})
    return b.op(f"Reduce{b.pick(*kinds)}", x, axes=axes, keepdims=b.pick(0, 1))


@step()
def along_an_axis(b, x):
    axis, op = b.axis(x), b.pick("CumSum", "ArgMax", "ArgMin", "TopK", "Trilu")
    if op == "CumSum":
        return b.op(op, x, axis=axis, exclusive=b.pick(0, 1), reverse=b.pick(0, 1))
    if op == "TopK":
        return b.op(op, x, K=[b.random.randint(1, x.least(axis))], axis=axis, outputs=2)[0]
    if op == "Trilu":
        return b.op(op, x, k=b.pick(-1, 0, 1), upper=b.pick(0, 1))
    # The noise breaks ties.
    return to_float(b, b.op(op, b.op("Add", x, b.input([x.sizes(a) for a in range(x.rank)])), axis=axis))


@step(2)
def softmax(b, x):
    return b.op(b.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=b.axis(x))


@step(5)
def matmul(b, x):
    need(x.rank > 0)
    width, form = b.pick(1, 3, 8, 17, 32), b.pick("right", "right", "right", "left", "input", "gemm", "vector")
    if form == "input":
        return b.op("MatMul", x, b.op("Mul", b.input([x.sizes(-1), width]), 0.3))
    if form == "left":
        return b.op("MatMul", b.weight(width, x.fixed(-2), fan_in=x.fixed(-2)), x)
    depth = x.fixed(-1)
    if form == "gemm":
        need(x.rank == 2)
        scales = {"alpha": b.pick(1.0, 0.5), "beta": b.pick(1.0, 2.0)}
        return b.op("Gemm", x, b.weight(width, depth, fan_in=depth), b.weight(b.pick(width, 1)), transB=1, **scales)
    y = b.op("MatMul", x, b.weight(depth, *[width] * (form != "vector"), fan_in=depth))
    return b.op("Add", y, b.weight(width)) if form != "vector" and b.chance() else y


@step()
def einsum(b, x):
    need(x.rank > 1)
    letters = "abcde"[: x.rank]
    kept = "".join(b.random.sample([*letters[:-1], "z"], x.rank))
    shapes = [[3 if c == "z" else shape[letters.index(c)] for c in kept] for shape in x.shapes]
    weight = b.weight(3, x.fixed(-1), fan_in=x.fixed(-1))
    return b.op("Einsum", x, weight, equation=f"{letters},z{letters[-1]}->{kept}", shapes=shapes)


def window(b, x, dilated=True):
    axes = x.rank - 2
    need(axes > 0)
    same = b.chance(0.6)

    def each(*options):
        return [b.pick(*options)] * axes if same else [b.pick(*options) for _ in range(axes)]

    kernel = each(1, 2, 3, 3)
    pads = [k // 2 if same else b.random.randrange(k) for k in kernel * 2]
    chosen = {"kernel_shape": kernel, "strides": each(1, 1, 2), "pads": pads}
    chosen |= {"dilations": each(1, 1, 1, 2)} if dilated else {}
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, chosen.get("dilations", [1] * axes), strict=True)]
    need(all(x.least(2 + a) >= span for a, span in enumerate(spans) if span > 3))
    need(all(x.least(2 + a) + pads[a] + pads[axes + a] >= span for a, span in enumerate(spans)))
    if not dilated and b.chance(0.25) and min(kernel) >= max(chosen["strides"]):
        del chosen["pads"]
        chosen["auto_pad"] = b.pick("SAME_UPPER", "SAME_LOWER")
    return chosen


@step(6)
def conv(b, x):
    geometry, channels = window(b, x, dilated=b.chance()), x.fixed(1)
    group = b.pick(1, 1, 1, channels, 2 - channels % 2)
    filters, taps = (
        group * b.pick(1, 2) if group > 1 else b.pick(1, 4, 7, 16),
        (channels // group, *geometry["kernel_shape"]),
    )
    bias = [b.weight(filters)] if b.chance() else []
    return b.op("Conv", x, b.weight(filters, *taps, fan_in=np.prod(taps)), *bias, group=group, **geometry)


@step(2)
def conv_transpose(b, x):
    geometry, channels = window(b, x), x.fixed(1)
    group, filters = b.pick(1, 1, 2 - channels % 2), b.pick(1, 3, 8)
    extra = [b.random.randrange(stride) for stride in geometry["strides"]]
    weight = b.weight(channels, filters, *geometry["kernel_shape"], fan_in=2 * channels)
    bias = [b.weight(filters * group)] if b.chance() else []
    return b.op("ConvTranspose", x, weight, *bias, group=group, output_padding=extra, **geometry)


@step(2)
def pool(b, x):
    need(x.rank > 2)
    op = b.pick("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if op.startswith("Global"):
        return b.op(op, x)
    counting = {"count_include_pad": b.pick(0, 1)} if op == "AveragePool" else {}
    return b.op(op, x, **window(b, x, dilated=False), **counting)


@step(2)
def resize(b, x):
    need(x.rank == 4)
    scales, mode = [1.0, 1.0, *[b.pick(2.0, 2.0, 3.0, 0.5, 1.5)] * 2], b.pick("nearest", "nearest", "linear")
    if b.opset < 11:
        return b.op("Resize", x, scales=[1.0, 1.0, 2.0, 2.0], mode=mode)
    grid = b.pick("asymmetric", "asymmetric", "half_pixel", "align_corners") if mode == "linear" else "asymmetric"
    region = b.constant([], FLOAT) if b.opset < 13 else None
    return b.op(
        "Resize", x, region, scales=scales, mode=mode, coordinate_transformation_mode=grid, nearest_mode="floor"
    )


@step()
def shuffle(b, x):
    need(x.rank == 4)
    if x.fixed(1) % 4 == 0 and b.chance(0.7):
        return b.op("DepthToSpace", x, blocksize=2, mode=b.pick("DCR", "CRD"))
    need(all(size % 2 == 0 for size in x.sizes(2) + x.sizes(3)))
    return b.op("SpaceToDepth", x, blocksize=2)


@step(3)
def norm(b, x):
    op = b.pick("Batch", "Batch", "Layer", "Layer", "Instance")
    if op == "Layer":
        row = [x.fixed(axis) for axis in range(-b.pick(1, 1, 2), 0)]
        need(np.prod(row) > 2)
        return b.op("LayerNormalization", x, b.weight(*row), b.weight(*row), axis=-len(row), epsilon=1e-2)
    channels = x.fixed(1)
    affine = b.weight(channels), b.weight(channels)
    if op == "Instance":
        need(x.rank > 2)
        return b.op("InstanceNormalization", x, *affine, epsilon=1e-2)
    return b.op("BatchNormalization", x, *affine, b.weight(channels), b.constant(b.numbers.uniform(0.5, 2, channels)))


@step()
def recurrent(b, x):
    need(x.rank == 3)
    op, gates = b.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    weights = b.weight(1, gates * 3, x.fixed(2), fan_in=x.fixed(2)), b.weight(1, gates * 3, 3, fan_in=3)
    return b.op(op, x, *weights, b.weight(1, gates * 6), hidden_size=3, direction=b.pick("forward", "reverse"))
