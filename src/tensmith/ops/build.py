"""Makes nodes: infers their types, and folds them when their operands are known."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOAT32, HALVES, arithmetic_type
from tensmith.graph.nodes import Node, Type, Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.folding import fold
from tensmith.ops.registry import OPERATORS, Kind, Operator, Update
from tensmith.ops.tensor import Tensor, placeholder

_origins: ContextVar[tuple[str, ...]] = ContextVar("origins", default=())


@contextmanager
def standing_for(origins: Sequence[str]) -> Iterator[None]:
    """Nodes made inside are reported as these nodes of the source model."""
    token = _origins.set(tuple(dict.fromkeys(origins)))
    try:
        yield
    finally:
        _origins.reset(token)


def current_origin() -> str:
    """The node that an error at run time should name."""
    return next(iter(_origins.get()), "")


def apply_all(op: str, *operands: Value | float | None, **attrs: Any) -> tuple[Value, ...]:
    """The outputs of an operator. A Python number takes the type of the last tensor among the operands."""
    operator = OPERATORS[op]
    dtype = next((v.type.dtype for v in reversed(operands) if isinstance(v, Value)), None)
    inputs = [v if v is None or isinstance(v, Value) else constant(v, dtype) for v in operands]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attrs = operator.defaults | {key: tuple(a) if isinstance(a, list) else a for key, a in attrs.items()}
    if operator.kind in (Kind.COMPOSITE, Kind.ALIAS):
        hidden = operator.unfolded(*inputs) if operator.unfolded else None
        results = expand(op, [Value(v.type) if v and v is hidden else v for v in inputs], attrs)
        if operator.kind is Kind.ALIAS or all(v.data is not None or v in inputs for v in results):
            return results
        return Node(op, inputs, attrs, [v.type for v in results], _origins.get()).outputs
    result = operator.define(*(v and placeholder(v) for v in inputs), **attrs)
    tensor = result.initial if isinstance(result, Update) else result
    folded = fold(operator, inputs, attrs, result)
    if folded and folded.dtype in HALVES and _rounds(operator, inputs, attrs, folded):
        folded = None  # It is folded once the graph is in float32.
    return (folded,) if folded else Node(op, inputs, attrs, [Type(tensor.dtype, tensor.shape)], _origins.get()).outputs


def _rounds(operator: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any], folded: Value) -> bool:
    """Whether a 16-bit constant lacks digits or range that float32 would have given it."""
    if operator.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION) or operator.name == "BitCast" or attrs.get("stated"):
        return False
    wide = {**attrs, "to": FLOAT32} if operator.name == "Cast" else attrs
    exact = apply(operator.name, *(v and widened(v) for v in inputs), **wide).array
    return exact is None or not np.array_equal(exact, np.asarray(folded.array, FLOAT32), equal_nan=True)


def apply(op: str, *operands: Value | float | None, **attrs: Any) -> Value:
    return apply_all(op, *operands, **attrs)[0]


def expand(op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> tuple[Value, ...]:
    """What a composite operator is made of."""
    results = OPERATORS[op].define(*inputs, **attrs)
    return (results,) if isinstance(results, Value) else tuple(results)


def index_map(node: Node, operands: Sequence[Tensor | None]) -> Tensor | Update:
    """A primitive node's result as a function of position, over the given readers of its inputs."""
    with standing_for(node.origins):
        result: Tensor | Update = OPERATORS[node.op].define(*operands, **node.attrs)
    return result


def flops_of(node: Node) -> Size:
    operator = OPERATORS.get(node.op)
    if operator is None or operator.kind is Kind.MOVEMENT:
        return 0
    if operator.flops:
        return operator.flops(node.outputs[0], *node.inputs, **node.attrs)
    counted = node.operands[0] if operator.kind is Kind.REDUCTION else node.outputs[0]
    return sizes.product(counted.shape)


def reshape(x: Value, *shape: Size) -> Value:
    return x if x.shape == shape else apply("Reshape", x, shape=shape)


def transpose(x: Value, *perm: int) -> Value:
    return x if perm == tuple(range(x.rank)) else apply("Transpose", x, perm=perm)


def matrix_transpose(x: Value) -> Value:
    return transpose(x, *range(x.rank - 2), x.rank - 1, x.rank - 2)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else apply("Cast", x, to=dtype)


def widened(x: Value) -> Value:
    return cast(x, arithmetic_type(x.dtype))


def narrow(x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
    """`count` elements along one axis."""
    if start == 0 and step == 1 and count == x.shape[axis]:
        return x
    return apply("Slice", x, axes=(axis % x.rank,), starts=(start,), counts=(count,), steps=(step,))


def per_channel(x: Value, rank: int, axis: int = 1) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return reshape(x, sizes.product(x.shape), *(1,) * (rank - 1 - axis))


def as_column(x: Value) -> Value:
    """A vector as a matrix of one column. Anything else stays as it is."""
    return reshape(x, *x.shape, 1) if x.rank == 1 else x
