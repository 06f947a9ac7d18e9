"""ONNX's types and ours, in both directions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx import TypeProto, helper

from tensmith.errors import ModelError
from tensmith.graph.dtypes import DType
from tensmith.graph.nodes import Type
from tensmith.graph.sizes import Size

# Denotes a sequence that is known to be empty, whose type therefore says nothing of the shape of later elements.
EMPTY = "empty"


@dataclass(frozen=True)
class Container(Type):
    """A sequence, map or optional. `described` is its serialized TypeProto, in which no size is symbolic."""

    described: bytes = b""


def dtype_of(element_type: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ModelError(f"{element_type} is not an ONNX element type") from None


def to_onnx(kind: Type, label: Callable[[Size], str | None] = lambda size: None) -> TypeProto:
    """`label` names each symbolic size."""
    if isinstance(kind, Container):
        described: TypeProto = TypeProto.FromString(kind.described)
        return described
    if kind.dtype is None:
        return TypeProto()
    shape = None if kind.shape is None else [size if isinstance(size, int) else label(size) for size in kind.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(kind.dtype), shape)


def from_onnx(kind: TypeProto, size_of: Callable[[int, str], Size]) -> Type:
    """`size_of` gives each size that is not a number, from its axis and its label."""
    if kind.WhichOneof("value") not in ("tensor_type", None):
        return container(kind)
    tensor = kind.tensor_type
    if not tensor.elem_type:
        return Type(None, None)
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else size_of(axis, d.dim_param)
        for axis, d in enumerate(tensor.shape.dim)
    )
    return Type(dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def container(kind: TypeProto) -> Container:
    own = TypeProto()
    own.CopyFrom(kind)
    for dimension in innermost(own).tensor_type.shape.dim:
        if dimension.dim_param or dimension.dim_value < 0:
            dimension.Clear()
    return Container(None, None, own.SerializeToString())


def innermost(kind: TypeProto) -> TypeProto:
    """The type of what the sequences and optionals of `kind` hold."""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind


def either(a: Type, b: Type, differing: Callable[[int], Size]) -> Type:
    """A type that covers both. `differing` gives the size of an axis on which they disagree."""
    if isinstance(a, Container) or isinstance(b, Container):
        return _either_container(a, b) if isinstance(a, Container) else _either_container(b, a)
    if a.dtype is None or b.dtype is None:
        return Type(None, None)
    if a.dtype != b.dtype:
        raise ModelError(f"a value is {a.dtype} on one path and {b.dtype} on another")
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(a.dtype, None)
    pairs = enumerate(zip(a.shape, b.shape, strict=True))
    return Type(a.dtype, tuple(m if m == n else differing(axis) for axis, (m, n) in pairs))


def _either_container(a: Type, b: Type) -> Container:
    joined = to_onnx(a)
    ours, theirs = innermost(joined), innermost(to_onnx(b))
    if ours.denotation == EMPTY and theirs.HasField("tensor_type"):
        ours.CopyFrom(theirs)
    elif ours.HasField("tensor_type") and theirs.denotation != EMPTY:
        shape, other = ours.tensor_type.shape.dim, theirs.tensor_type.shape.dim
        if len(shape) != len(other) or not theirs.tensor_type.HasField("shape"):
            ours.tensor_type.ClearField("shape")
        for dimension, their_dimension in zip(ours.tensor_type.shape.dim, other, strict=False):
            if dimension != their_dimension:
                dimension.Clear()
    return container(joined)
