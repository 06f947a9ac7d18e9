"""Nodes that generated code does not cover, kept as ONNX for the runtime to interpret."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.defs import OpSchema

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.external_data import in_attributes, is_external
from tensmith.frontend.onnx_types import EMPTY, Container, from_onnx, innermost, to_onnx
from tensmith.frontend.read.binding import READERS, full_name
from tensmith.frontend.read.common_nodes import is_random
from tensmith.frontend.read.functions import has_body
from tensmith.frontend.structure import captured_by, domain_of, own_attributes
from tensmith.graph.dtypes import HALVES, INTEGERS, NATIVE
from tensmith.graph.nodes import Graph, Type, Value, constant
from tensmith.graph.sizes import Shape, Size, Sym
from tensmith.ops.registry import OPERATORS
from tensmith.ops.tensor import replaced, resolve_axis
from tensmith.runtime.fallback import EvaluationError, Evaluator, error_text, runs_in_numpy
from tensmith.runtime.trust import is_trusted, note_unchecked

if TYPE_CHECKING:
    from tensmith.frontend.read.scope import Scope

# Shape inference reads constants that are shapes, axes or counts. Larger ones are weights, not worth copying.
_SHOWN_ELEMENTS = 1024

Opsets = list[onnx.OperatorSetIdProto]


def read(scope: Scope, schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None], reason: str) -> list[Value]:
    """The node's outputs: constants if it can be computed now, else those of a "Fallback" node."""
    if captured_by(node):
        raise UnsupportedError(f"{reason}, and its subgraph reads values from outside")
    alone, opsets = _alone(scope, node, inputs)
    labels: dict[Size, str] = {}
    given = {
        name: to_onnx(value.type, lambda size: labels.setdefault(size, f"size{len(labels)}"))
        for name, value in zip(alone.input, inputs, strict=True)
        if value
    }
    inferred = _inferred(schema, alone, inputs, given, opsets)
    kinds = [_completed(inferred.get(new), scope, old) for new, old in zip(alone.output, node.output, strict=False)]
    model = _model(alone, opsets, given.values(), kinds)
    is_constant = all(v is None or v.array is not None for v in inputs) and not is_random(node, inputs)
    is_folded = is_constant and all(kind.HasField("tensor_type") for kind in kinds)
    is_ours = runs_in_numpy(model)
    by_reference = not is_ours and not _may_be_compiled_later(schema, inputs)
    if by_reference:
        note_unchecked([] if is_trusted(alone) else [node.op_type])
    elif not is_ours:
        model.graph.initializer.extend(_small_constants(alone, inputs))
    attrs = {"op": node.op_type, "reason": reason, "model": model.SerializeToString(), "by_reference": by_reference}
    if (is_ours or is_folded) and (results := _tried(attrs, inputs, is_folded)):
        return results
    types = [from_onnx(kind, {label: size for size, label in labels.items()}) for kind in kinds]
    if node.op_type == "TopK" and (shape := _top_k_shape(scope, node, *inputs)):
        types = [Type(kind.dtype, shape) for kind in types]
    return scope.add_node("Fallback", inputs, attrs, types)


def in_numpy(scope: Scope, node: NodeProto, inputs: Sequence[Value], result: Type, reason: str) -> Value:
    """For a reader that leaves its node, or a part of it, to one of `numpy_ops`. It needs no schema."""
    alone, opsets = _alone(scope, node, inputs)
    model = _model(alone, opsets, [to_onnx(value.type) for value in inputs], [to_onnx(Type(result.dtype, None))])
    attrs = {"op": node.op_type, "reason": reason, "model": model.SerializeToString()}
    folded = _tried(attrs, inputs, all(value.array is not None for value in inputs))
    return (folded or scope.add_node("Fallback", inputs, attrs, [result]))[0]


def _tried(attrs: Mapping[str, Any], inputs: Sequence[Value | None], fold: bool) -> list[Value]:
    """Finds out now whether the attributes are sound, and gives the results if they are to be folded."""
    try:
        evaluate = Evaluator(attrs["model"], by_reference=True)
        return [constant(result) for result in evaluate([v and v.array for v in inputs])] if fold else []
    except EvaluationError as error:
        raise ModelError(str(error)) from error


def _may_be_compiled_later(schema: OpSchema, inputs: Sequence[Value | None]) -> bool:
    """Whether all that generated code may lack is a rank or a length, which the arrays will tell."""
    name, kinds = full_name(schema.domain, schema.name), [value.type for value in inputs if value]
    if not (name in READERS or name in OPERATORS or has_body(schema)) or any(isinstance(k, Container) for k in kinds):
        return False
    lists = (kind.shape for kind in kinds if kind.dtype in INTEGERS)
    is_open = any(k.shape is None for k in kinds) or any(isinstance(n, Sym) for shape in lists for n in shape or ())
    return is_open and all(kind.dtype is None or kind.dtype in NATIVE for kind in kinds)


def _small_constants(node: NodeProto, inputs: Sequence[Value | None]) -> Iterator[onnx.TensorProto]:
    """Not those of 16 bits, whose type changes when the graph is widened."""
    for name, value in zip(node.input, inputs, strict=True):
        if value and value.array is not None and value.array.size <= _SHOWN_ELEMENTS and value.dtype not in HALVES:
            yield numpy_helper.from_array(value.array, name)


def _alone(scope: Scope, node: NodeProto, inputs: Sequence[Value | None]) -> tuple[NodeProto, Opsets]:
    alone = _renamed(node, inputs)
    for tensor in filter(is_external, list(in_attributes(alone.attribute))):  # The node must run without the source.
        tensor.CopyFrom(numpy_helper.from_array(scope.source.array(tensor), tensor.name))
    versions = {domain: scope.block.opsets.get(domain, 1 if domain else 13) for domain in (alone.domain, "")}
    return alone, [helper.make_opsetid(*opset) for opset in versions.items()]


def _model(node: NodeProto, opsets: Opsets, given: Iterable[TypeProto], made: Iterable[TypeProto]) -> onnx.ModelProto:
    inputs = map(helper.make_value_info, filter(None, node.input), given)
    graph = helper.make_graph([node], "fallback", list(inputs), list(map(helper.make_value_info, node.output, made)))
    return helper.make_model(graph, opset_imports=opsets)


def _top_k_shape(scope: Scope, node: NodeProto, x: Value | None, count: Value | None = None) -> Shape | None:
    """Unless k is a number, ONNX's inference forgets even the axes that it has nothing to do with."""
    if x is None or x.type.shape is None or count is None or count.array is not None:
        return None
    axis = resolve_axis(next((a.i for a in node.attribute if a.name == "axis"), -1), x.rank)
    return replaced(x.shape, axis, scope.fresh_size() if count.data is None else count.data.item())


def _renamed(node: NodeProto, inputs: Sequence[Value | None]) -> NodeProto:
    """The node with plain names, and with no gap among its outputs."""
    count = max(place for place, name in enumerate(node.output) if name) + 1
    return NodeProto(
        op_type=node.op_type,
        domain=domain_of(node.domain),
        input=[f"input{place}" if value else "" for place, value in enumerate(inputs)],
        output=[f"output{place}" for place in range(count)],
        attribute=own_attributes(node),
    )


def _inferred(
    schema: OpSchema,
    node: NodeProto,
    inputs: Sequence[Value | None],
    given: dict[str, TypeProto],
    opsets: Opsets,
) -> dict[str, TypeProto]:
    if not all(kind.WhichOneof("value") for kind in given.values()):
        return {}
    if node.op_type == "SequenceInsert" and innermost(given["input0"]).denotation == EMPTY:
        given = given | {"input0": helper.make_sequence_type_proto(given["input1"])}
    data = {
        name: numpy_helper.from_array(value.array)
        for name, value in zip(node.input, inputs, strict=True)
        if value and value.array is not None and value.array.size <= _SHOWN_ELEMENTS
    }
    try:
        found = shape_inference.infer_node_outputs(schema, node, given, data, opset_imports=opsets)
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(error_text(error)) from error
    if node.op_type == "SequenceEmpty":
        innermost(found["output0"]).denotation = EMPTY
    return found


def _completed(inferred: TypeProto | None, scope: Scope, name: str) -> TypeProto:
    """Takes what inference left open from the model's own notes, except sizes: those are often stale."""
    kind = TypeProto() if inferred is None else inferred
    declared = scope.block.declared.get(name, TypeProto())
    if not kind.WhichOneof("value") and not declared.HasField("tensor_type"):
        return declared
    if kind.WhichOneof("value") in ("tensor_type", None) and declared.HasField("tensor_type"):
        tensor = kind.tensor_type
        tensor.elem_type = tensor.elem_type or declared.tensor_type.elem_type
        if not tensor.HasField("shape") and declared.tensor_type.HasField("shape") and name in scope.block.read:
            tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=[{}] * len(declared.tensor_type.shape.dim)))
    return kind


def refuse_fallbacks(graph: Graph) -> None:
    """For strict mode. Each operator is listed once, with its first node."""
    if by_operator := {node.attrs["op"]: node for node in reversed(list(graph.all_nodes())) if node.op == "Fallback"}:
        listed = "; ".join(
            f"{quoted(op)} (node {quoted(next(iter(node.origins), ''))}: {node.attrs['reason']})"
            for op, node in sorted(by_operator.items())
        )
        raise UnsupportedError(f"strict mode refuses operators that would run outside generated code: {listed}")
