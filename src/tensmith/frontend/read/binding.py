"""Matches an ONNX node's inputs and attributes to the parameters of a reader or an operator, by the schema's names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, SupportsInt, TypeVar, cast

from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from tensmith.errors import ModelError, quoted
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.tensor import NotNative

F = TypeVar("F", bound=Callable[..., Any])
# Their schemas allow attributes that they do not list.
_OPEN_TO_ATTRIBUTES = frozenset(["LayerNormalization", "RMSNormalization"])
_OPTIONAL = OpSchema.FormalParameterOption.Optional


@dataclass(frozen=True)
class Reader:
    """Brings one ONNX operator to the form of the operator table. Most operators need none.

    Its parameters are bound like an operator's. It may also ask, by keyword, for `op` (the operator's name), `version`
    (of its schema), `outputs` (the names of the node's outputs, empty where unused) and `scope`.
    """

    function: Callable[..., Any]
    any_type: bool  # Also takes values that generated code cannot handle.


READERS: dict[str, Reader] = {}


def reader(*ops: str, any_type: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        READERS.update(dict.fromkeys(ops, Reader(function, any_type)))
        return function

    return register


def check_signature(schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None]) -> None:
    """The node must have what its schema requires. Neither readers nor ONNX's own inference check that first."""
    counts = ("inputs", inputs, schema.min_input, schema.max_input), ("outputs", node.output, 1, schema.max_output)
    for what, given, least, most in counts:
        if len(given) < least or any(given[most:]):
            limit = f"at least {least}" if len(given) < least else f"at most {most}"
            raise ModelError(f"the number of its {what} is {len(given)}, but must be {limit}")
    formals = schema.inputs
    for place, value in enumerate(inputs):
        formal = formals[min(place, len(formals) - 1)] if formals else None
        if value is None and formal and place < schema.max_input and formal.option != _OPTIONAL:
            raise ModelError(f"its input {quoted(formal.name)} is missing")
    kinds = {attribute.name: attribute.type for attribute in node.attribute}
    known = schema.attributes
    for name in kinds:
        if name not in known and not name.startswith("__") and schema.name not in _OPEN_TO_ATTRIBUTES:
            raise ModelError(f"it cannot have an attribute {quoted(name)} in this opset")
    for name, expected in known.items():
        if name not in kinds and expected.required:
            raise ModelError(f"its attribute {quoted(name)} is missing")
        kind = int(cast(SupportsInt, expected.type))
        if kinds.get(name, kind) != kind:
            right, found = map(AttributeProto.AttributeType.Name, (kind, kinds[name]))
            raise ModelError(f"its attribute {quoted(name)} must be of type {right}, not {found}")


def without_unread(schema: OpSchema, node: NodeProto, wanted: Collection[str]) -> NodeProto:
    """The node without the optional outputs that nothing reads, which are often all that keeps it from being native."""
    formals = schema.outputs
    pairs = enumerate(zip(node.output, formals, strict=False))
    unread = [place for place, (name, formal) in pairs if name and name not in wanted and formal.option == _OPTIONAL]
    if not unread or node.op_type == "BatchNormalization":  # Its outputs once said whether it is training.
        return node
    trimmed = NodeProto()
    trimmed.CopyFrom(node)
    for place in unread:
        trimmed.output[place] = ""
    while not trimmed.output[-1]:
        trimmed.output.pop()
    return trimmed


@cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, inspect.Parameter], inspect.Signature]:
    signature = inspect.signature(function)
    found = signature.parameters.values()
    positional = [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional, {p.name: p for p in found if p.kind is p.KEYWORD_ONLY}, signature


def bind(
    function: Callable[..., Any],
    inputs: Sequence[tuple[str, Value | None]],
    attributes: dict[str, Any],
    context: dict[str, Any],
    sizes_of: Callable[[Value], Shape],
) -> tuple[list[Value | None], dict[str, Any]]:
    """The arguments for `function`. An input becomes a keyword, and an attribute a tensor, where it asks for that."""
    positional, keywords, signature = _parameters(function)
    operands = [value for name, value in inputs if name not in keywords]
    attrs = dict(attributes)
    for name, value in inputs:
        if name in keywords and value is not None:
            attrs[name] = _as_attribute(name, value, sizes_of)
    for place, name in enumerate(positional):
        if name in attrs and operands and operands[0]:
            operands += [None] * (place + 1 - len(operands))
            operands[place] = constant(attrs.pop(name), operands[0].dtype)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if not takes_any and (unknown := attrs.keys() - keywords.keys()):
        raise NotNative(f"generated code does not cover its attribute {min(unknown)!r}")
    attrs |= {name: given for name, given in context.items() if name in keywords}
    while operands and operands[-1] is None:
        operands.pop()
    try:
        bound = signature.bind(*operands, **attrs)
    except TypeError as error:
        raise ModelError(f"its inputs or attributes are wrong: {error}") from None
    for name, given in bound.arguments.items():
        required = signature.parameters[name].default is inspect.Parameter.empty and name not in keywords
        if required and given is None:
            raise ModelError(f"its input {name!r} is missing")
    return operands, attrs


def _as_attribute(name: str, value: Value, sizes_of: Callable[[Value], Shape]) -> Any:
    if value.array is not None:
        elements = tuple((value.array.astype(float) if value.dtype in FLOATS else value.array).ravel().tolist())
    elif value.dtype in FLOATS:
        raise NotNative(f"its input {name!r} is known only at run time")
    else:
        elements = sizes_of(value)
    return elements[0] if value.rank == 0 else elements
