"""Matches an ONNX node's inputs and attributes to the parameters of a reader or an operator, by the schema's names."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from typing import Any, SupportsInt, TypeVar, cast

from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from tensmith.errors import ModelError, quoted
from tensmith.frontend.structure import own_attributes
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.tensor import NotNative

F = TypeVar("F", bound=Callable[..., Any])
# Their schemas allow attributes that they do not list.
_OPEN_TO_ATTRIBUTES = frozenset(["LayerNormalization", "RMSNormalization"])
_OPTIONAL = OpSchema.FormalParameterOption.Optional
_ATTRIBUTE_TYPES = {
    "int": AttributeProto.INT,
    "float": AttributeProto.FLOAT,
    "str": AttributeProto.STRING,
    "tuple[int, ...]": AttributeProto.INTS,
    "tuple[float, ...]": AttributeProto.FLOATS,
}

MICROSOFT = "com.microsoft"

# Both go by `full_name`.
READERS: dict[str, Callable[..., Any]] = {}
CONTRIBUTED: dict[str, Callable[..., Any]] = {}  # For operators of which the model's opset has no schema.
TAKES_ANY_TYPE: set[object] = set()  # Readers that also take values which generated code cannot handle.


class UnknownAttribute(ModelError):
    def __str__(self) -> str:
        return f"it cannot have an attribute {quoted(self.args[0])} in this opset"


def not_covered(value: Value) -> NotNative:
    if value.type.dtype is None:
        return NotNative("an input is not a tensor")
    is_ranked = value.type.shape is not None
    return NotNative(f"an input is of type {value.dtype}" if is_ranked else "the rank of an input is unknown")


def full_name(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


def reader(*ops: str, domain: str = "", any_type: bool = False) -> Callable[[F], F]:
    """Declares a function that brings an ONNX operator to the form of the operator table. Most operators need none.

    Its parameters are bound like an operator's. It may also ask, by keyword, for `op` (the operator's name), `version`
    (of its schema), `node`, `outputs` (the names of the node's outputs, empty where unused) and `scope`.
    """
    return _entered_in(READERS, [full_name(domain, op) for op in ops], any_type)


def contributed(*ops: str, domain: str = MICROSOFT, any_type: bool = False) -> Callable[[F], F]:
    """Declares a reader for an operator that ONNX does not define. Its signature stands in for the schema.

    The inputs go to its positional parameters in order. It may give None for an output that is not wanted.
    An input may be left out if it has a default or is annotated `| None`.
    """
    return _entered_in(CONTRIBUTED, [full_name(domain, op) for op in ops], any_type)


def _entered_in(table: dict[str, Callable[..., Any]], names: Sequence[str], any_type: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names, function))
        TAKES_ANY_TYPE.update([function] if any_type else ())
        return function

    return register


@lru_cache(1024)
def formal_inputs(schema: OpSchema, count: int) -> list[OpSchema.FormalParameter]:
    """One for each of `count` inputs, as far as the schema takes them. The last may be variadic."""
    formals = schema.inputs
    return [formals[min(place, len(formals) - 1)] for place in range(min(count, schema.max_input))]


def check_signature(schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None]) -> None:
    """The node must have what its schema requires. Neither readers nor ONNX's own inference check that first."""
    attributes = tuple((attribute.name, attribute.type) for attribute in own_attributes(node))
    _check_signature(schema, tuple(map(bool, inputs)), tuple(map(bool, node.output)), attributes)


@lru_cache(1024)
def _check_signature(
    schema: OpSchema, inputs: tuple[bool, ...], outputs: tuple[bool, ...], attributes: tuple[tuple[str, int], ...]
) -> None:
    counts = ("inputs", inputs, schema.min_input, schema.max_input), ("outputs", outputs, 1, schema.max_output)
    for what, given, least, most in counts:
        if len(given) < least or any(given[most:]):
            limit = f"at least {least}" if len(given) < least else f"at most {most}"
            raise ModelError(f"the number of its {what} is {len(given)}, but must be {limit}")
    for present, formal in zip(inputs, formal_inputs(schema, len(inputs)), strict=False):
        if not present and formal.option != _OPTIONAL:
            raise ModelError(f"its input {quoted(formal.name)} is missing")
    kinds, known = dict(attributes), schema.attributes
    for name in kinds:
        if name not in known and schema.name not in _OPEN_TO_ATTRIBUTES:
            raise UnknownAttribute(name)
    for name, expected in known.items():
        if name not in kinds and expected.required:
            raise ModelError(f"its attribute {quoted(name)} is missing")
        kind = int(cast(SupportsInt, expected.type))
        _check_type(name, kinds.get(name, kind), kind)


def check_declared(function: Callable[..., Any], node: NodeProto) -> None:
    """As `check_signature`, by the annotations of a contributed operator's reader."""
    parameters = _parameters(function)
    if not parameters.varargs and any(node.input[len(parameters.args) :]):
        raise ModelError(f"the number of its inputs is {len(node.input)}, but must be at most {len(parameters.args)}")
    for name in parameters.args[len(node.input) : len(parameters.args) - len(parameters.defaults or ())]:
        raise ModelError(f"its input {name!r} is missing")
    kinds = {attribute.name: attribute.type for attribute in own_attributes(node)}
    for name in parameters.kwonlyargs:
        if (kind := _ATTRIBUTE_TYPES.get(_annotation(function, name).removesuffix(" | None"))) is None:
            continue
        if name not in kinds and name not in (*(parameters.kwonlydefaults or ()), "op", "version"):
            raise ModelError(f"its attribute {name!r} is missing")
        _check_type(name, kinds.get(name, kind), kind)
    known = set(parameters.kwonlyargs) - {"op", "version", "node", "outputs", "scope"}
    if not parameters.varkw and (unknown := [name for name in kinds if name not in known]):
        raise UnknownAttribute(unknown[0])


def _check_type(name: str, given: int, kind: int) -> None:
    if given != kind:
        right, found = map(AttributeProto.AttributeType.Name, (kind, given))
        raise ModelError(f"its attribute {quoted(name)} must be of type {right}, not {found}")


def _annotation(function: Callable[..., Any], name: str) -> str:
    found = _parameters(function).annotations.get(name, "")
    return found if isinstance(found, str) else inspect.formatannotation(found)


def without_unread(schema: OpSchema, node: NodeProto, wanted: Collection[str]) -> NodeProto:
    """The node without the optional outputs that nothing reads, which are often all that keeps it from being native."""
    optional = zip(node.output, _optional_outputs(schema), strict=False)
    unread = [place for place, (name, may_go) in enumerate(optional) if may_go and name and name not in wanted]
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
def _optional_outputs(schema: OpSchema) -> list[bool]:
    return [formal.option == _OPTIONAL for formal in schema.outputs]


@cache
def _parameters(function: Callable[..., Any]) -> inspect.FullArgSpec:
    return inspect.getfullargspec(inspect.unwrap(function))


def bind(
    function: Callable[..., Any],
    inputs: Sequence[tuple[str, Value | None]],
    attributes: dict[str, Any],
    context: dict[str, Any],
    sizes_of: Callable[[Value], Shape],
) -> tuple[list[Value | None], dict[str, Any]]:
    """The arguments for `function`. An input becomes a keyword, and an attribute a tensor, where it asks for that."""
    parameters = _parameters(function)
    keywords = parameters.kwonlyargs
    operands = [value for name, value in inputs if name not in keywords]
    attrs = dict(attributes)
    for name, value in inputs:
        if name in keywords and value is not None:
            attrs[name] = _as_attribute(name, value, sizes_of)
    for place, name in enumerate(parameters.args):
        if name in attrs and operands and operands[0]:
            operands += [None] * (place + 1 - len(operands))
            operands[place] = constant(attrs.pop(name), operands[0].dtype)
    if not parameters.varkw and (unknown := attrs.keys() - keywords):
        raise NotNative(f"generated code does not cover its attribute {min(unknown)!r}")
    attrs |= {name: given for name, given in context.items() if name in keywords}
    while operands and operands[-1] is None:
        operands.pop()
    _check_arguments(function, tuple(map(bool, operands)), tuple(attrs))
    return operands, attrs


@lru_cache(1024)
def _check_arguments(function: Callable[..., Any], present: tuple[bool, ...], keywords: tuple[str, ...]) -> None:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*present, **dict.fromkeys(keywords))
    except TypeError as error:
        raise ModelError(f"its inputs or attributes are wrong: {error}") from None
    for name, given in bound.arguments.items():
        is_optional = _annotation(function, name).endswith("| None")
        if given is False and signature.parameters[name].default is inspect.Parameter.empty and not is_optional:
            raise ModelError(f"its input {name!r} is missing")


def _as_attribute(name: str, value: Value, sizes_of: Callable[[Value], Shape]) -> Any:
    if value.array is not None:
        elements = tuple((value.array.astype(float) if value.dtype in FLOATS else value.array).ravel().tolist())
    elif value.dtype in FLOATS:
        raise NotNative(f"its input {name!r} is known only at run time")
    else:
        elements = sizes_of(value)
    return elements[0] if value.rank == 0 else elements
