"""ONNX's types and ours, in both directions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from onnx import TypeProto, ValueInfoProto, helper

from tensmith.errors import ModelError
from tensmith.graph import sizes
from tensmith.graph.dtypes import DType
from tensmith.graph.nodes import Definition, Type
from tensmith.graph.sizes import Size
from tensmith.runtime.program import Port

# Denotes a sequence that is known to be empty, whose type therefore says nothing of the shape of later elements.
EMPTY = "empty"
# Stands for a size that only the array will tell, until it gets a symbol. No dimension is negative.
UNKNOWN = -1


@dataclass(frozen=True)
class Container(Type):
    """A sequence, map or optional. `described` is its serialized TypeProto, in which no size is symbolic."""

    described: bytes = b""


def dtype_of(element_type: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ModelError(f"{element_type} is not an ONNX element type") from None


def to_onnx(kind: Type, label: Callable[[sizes.Sym], str | None] = lambda size: None) -> TypeProto:
    """`label` names each symbolic size."""
    if isinstance(kind, Container):
        described: TypeProto = TypeProto.FromString(kind.described)
        return described
    if kind.dtype is None:
        return TypeProto()
    shape = None if kind.shape is None else [size if isinstance(size, int) else label(size) for size in kind.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(kind.dtype), shape)


def port_of(info: ValueInfoProto) -> Port:
    element_type = info.type.tensor_type.elem_type
    return Port(info.name, dtype_of(element_type) if element_type else None, _declared_shape(info.type))


def from_onnx(kind: TypeProto, labelled: Mapping[str | None, Size]) -> Type:
    """A size that is neither a number nor among the `labelled` is UNKNOWN."""
    if kind.WhichOneof("value") not in ("tensor_type", None):
        return container(kind)
    if not kind.tensor_type.elem_type:
        return Type(None, None)
    declared = _declared_shape(kind)
    shape = None if declared is None else tuple(n if isinstance(n, int) else labelled.get(n, UNKNOWN) for n in declared)
    return Type(dtype_of(kind.tensor_type.elem_type), shape)


def _declared_shape(kind: TypeProto) -> tuple[int | str | None, ...] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    # Some exporters write a dynamic axis as -1.
    axes = kind.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in axes)


def map_sizes(kind: Type, change: Callable[[Size], Size]) -> Type:
    return kind if kind.shape is None else Type(kind.dtype, tuple(map(change, kind.shape)))


def without_symbols(kind: Type, definitions: Iterable[Definition]) -> Type:
    """The type as seen where the symbols of these definitions mean nothing."""
    names = {name for definition in definitions for name in definition.symbols}
    return map_sizes(kind, lambda size: UNKNOWN if any(v.label in names for v in sizes.variables(size)) else size)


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


def either(a: Type, b: Type) -> Type:
    """A type that covers both. An axis on which they disagree is UNKNOWN."""
    if isinstance(a, Container) or isinstance(b, Container):
        return _either_container(a, b) if isinstance(a, Container) else _either_container(b, a)
    if a.dtype is None or b.dtype is None:
        return Type(None, None)
    if a.dtype != b.dtype:
        raise ModelError(f"a value is {a.dtype} on one path and {b.dtype} on another")
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(a.dtype, None)
    return Type(a.dtype, tuple(m if m == n else UNKNOWN for m, n in zip(a.shape, b.shape, strict=True)))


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
