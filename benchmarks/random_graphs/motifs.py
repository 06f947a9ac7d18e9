"""Steps of several operators, as exporters write them. Most are what some rule looks for, or nearly so."""

import math

import numpy as np
from onnx import TensorProto, helper

from benchmarks.random_graphs.builder import BOOL, INT, Tensor, need
from benchmarks.random_graphs.operators import conv, gather, matmul, positive, resize, slice_, step, unary


@step(2)
def spelled_norm(b, x):
    axis = b.pick(x.rank - 1, x.rank - 1, b.axis(x) % x.rank)
    need(x.least(axis) > 2)
    deviation = b.op("Sub", x, b.op("ReduceMean", x, axes=[axis])) if b.chance(0.7) else x
    square = b.op("Pow", deviation, 2) if b.chance() else b.op("Mul", deviation, deviation)
    spread = b.op("Sqrt", b.op("Add", b.op("ReduceMean", square, axes=[axis]), 1e-2))
    y = b.op("Div", deviation, spread) if b.chance(0.7) else b.op("Mul", deviation, b.op("Reciprocal", spread))
    return b.op("Add", b.op("Mul", y, b.weight(x.fixed(-1))), b.weight(x.fixed(-1))) if b.chance(0.7) else y


@step()
def spelled_group_norm(b, x):
    channels = x.fixed(1)
    need(x.rank > 2 and channels % 2 == 0)
    ones = b.constant([1.0, b.pick(1.0, 1.0, 2.0)])
    rows = b.op(
        "InstanceNormalization", b.op("Reshape", x, shape=[0, 2, -1]), ones, b.constant([0.0] * 2), epsilon=1e-2
    )
    y, each = b.op("Reshape", rows, b.op("Shape", x), shapes=x.shapes), (channels, *[1] * (x.rank - 2))
    return b.op("Add", b.op("Mul", y, b.weight(*each)), b.weight(*each))


@step()
def spelled_activation(b, x):
    form = b.pick("erf", "tanh", "swish")
    if form == "swish":
        return b.op("Mul", x, b.op("Sigmoid", x))
    if form == "erf":
        curve = b.op("Erf", b.op("Div", x, b.pick(math.sqrt(2), math.sqrt(2), 1.5)))
    else:
        cubic = b.op("Add", x, b.op("Mul", b.op("Pow", x, 3), b.pick(0.044715, 0.044715, 0.05)))
        curve = b.op("Tanh", b.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return b.op("Mul", b.op("Mul", x, b.op("Add", curve, 1)), 0.5)


@step(3)
def attention(b, x):
    need(x.rank == 3)
    heads, depth, width = b.pick(1, 2, 3), b.pick(2, 4, 8), x.fixed(2)

    def project(*perm):
        y = b.op("MatMul", x, b.weight(width, heads * depth, fan_in=width))
        return b.op("Transpose", b.op("Reshape", y, shape=[0, 0, heads, depth]), perm=perm)

    scores = b.op("MatMul", project(0, 2, 1, 3), project(0, 2, 3, 1))
    scores = b.op("Div", scores, math.sqrt(depth)) if b.chance() else b.op("Mul", scores, depth**-0.5)
    mask, shape = b.pick(None, "bias", "keep", "lost"), [x.sizes(0), 1, b.pick(1, x.sizes(1)), x.sizes(1)]
    if mask == "bias":
        scores = b.op("Add", scores, b.input(shape))
    elif mask == "keep":
        scores = b.op("Where", b.input(shape, BOOL), scores, -1e9)
    elif mask == "lost":
        scores = b.op("Add", scores, b.op("Where", b.input(shape, BOOL), b.constant(0.0), -math.inf))
    weights = b.op("Softmax", scores, axis=3)
    weights = b.op("Where", b.op("IsNaN", weights), 0.0, weights) if mask == "lost" else weights
    y = b.op("Transpose", b.op("MatMul", weights, project(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    y = b.op("Reshape", y, shape=[0, 0, heads * depth])
    return b.op("Gather", y, b.constant(b.pick(0, -1) if b.opset >= 11 else 0), axis=1) if b.chance(0.4) else y


@step(2)
def siblings(b, x):
    if x.rank > 2 and b.chance():
        channels, side = x.fixed(1), b.pick(1, 3)
        shape, pads = (b.pick(2, 8), channels, *[side] * (x.rank - 2)), [side // 2] * (2 * x.rank - 4)
        one, two = (b.op("Conv", x, b.weight(*shape, fan_in=channels * side), pads=pads) for _ in range(2))
    else:
        one, two = (b.op("MatMul", x, b.weight(x.fixed(-1), 6, fan_in=x.fixed(-1))) for _ in range(2))
    if b.chance(0.3):
        return b.op("Concat", one, two, axis=b.pick(1, x.rank - 1) % x.rank)
    return b.op(b.pick("Add", "Mul"), one, unary(b, two) if b.chance() else two)


@step(2)
def residual(b, x):
    other = b.pick(unary, conv, matmul)(b, x)
    need(other.shapes == x.shapes)
    return b.op(b.pick("Add", "Mul", "Sub"), other, x)


@step(2)
def barely_used(b, x):
    y = b.pick(conv, matmul, spelled_norm)(b, x)
    return b.pick(slice_, gather)(b, unary(b, y) if b.chance() else y)


@step()
def upsampled_convolution(b, x):
    return conv(b, resize(b, x))


@step()
def patches(b, x):
    need(x.rank == 4 and min(x.least(2), x.least(3)) >= 2)
    y = b.op("Conv", x, b.weight(8, x.fixed(1), 2, 2, fan_in=4 * x.fixed(1)), b.weight(8), strides=[2, 2])
    return b.op("Transpose", b.op("Reshape", y, shape=[0, 0, -1]), perm=[0, 2, 1])


@step(2)
def lookups(b, x):
    need(x.rank == 2)
    rows, width = [b.pick(3, 5, 11) for _ in range(b.pick(2, 4, 6))], b.pick(1, 4)
    ids = b.input([x.sizes(0), len(rows)], INT, -3 if b.opset >= 11 else 0, 3)
    fields = [b.op("Gather", ids, b.constant(field), axis=1) for field in range(len(rows))]
    found = [b.op("Gather", b.weight(count, width), field) for count, field in zip(rows, fields, strict=True)]
    return b.op("Concat", *found, x, axis=1)


@step()
def one_hot_product(b, x):
    need(x.rank > 1)
    depth = b.pick(4, 9)
    # Indices out of range are valid, and give a row of zeros.
    ids = b.input([x.sizes(axis) for axis in range(x.rank - 1)], INT, -depth - 1 if b.opset >= 11 else 0, depth + 1)
    values = b.constant(b.pick([0.0, 1.0], [0.0, 1.0], [0.5, 2.0]))
    hot = b.op("OneHot", ids, b.constant(depth), values, shapes=[(*shape, depth) for shape in ids.shapes])
    return b.op("Add", x, b.op("MatMul", hot, b.weight(depth, x.fixed(-1))))


@step()
def branch(b, x):
    def body(op, name):
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * x.rank)
        return helper.make_graph([helper.make_node(op, [x.name], [name])], name, [], [result])

    condition, name = b.input([], BOOL), f"branch{len(b.nodes)}"
    sides = {"then_branch": body("Relu", f"{name}_then"), "else_branch": body("Neg", f"{name}_else")}
    b.nodes.append(helper.make_node("If", [condition.name], [name], name, **sides))
    return Tensor(name, x.dtype, x.shapes)


@step()
def shares(b, x):
    """Each element as a share of a total, which is computed twice."""
    axis, y = b.axis(x), positive(b, x)
    one, two = (b.op("ReduceSum", y, axes=[axis]) for _ in range(2))
    return b.op("Add", b.op("Div", y, one), b.op("Mul", b.op("Reciprocal", two), np.float32(0.5)))
