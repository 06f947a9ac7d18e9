"""What is settled about a model before it is read: its opset, and whether each of its operators is known."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, OperatorSetIdProto
from onnx.defs import OpSchema

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.external_data import external_tensors
from tensmith.frontend.read.authors import advice
from tensmith.frontend.read.binding import CONTRIBUTED, READERS, full_name
from tensmith.frontend.read.functions import has_body
from tensmith.frontend.read.limits import CALL_DEPTH_LIMIT, NESTING_LIMIT, NODE_LIMIT
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, domain_of, needed_in_order, subgraphs
from tensmith.ops.registry import OPERATORS
from tensmith.runtime import fallback

OLDEST_OPSET = 7
_ASIDE = "tensmith.experimental"
_WRONG_OPSET = "known only in other opsets: export the model again with a recent one"

FunctionKey: TypeAlias = tuple[str, str, str]


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in imports}


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


@cache
def schema_of(domain: str, op: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError, UnicodeDecodeError):  # The last two for a name that is not UTF-8.
        return None


def validated(source: Source) -> Source:
    """The model in an opset that can be read. Raises one error that lists every operator that nothing can run."""
    model = source.outline.proto
    opset = opsets_of(model.opset_import).get("", OLDEST_OPSET if model.opset_import else 1)
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise UnsupportedError(
            f"the model uses opset {opset}, but the installed onnx package knows them only up to {newest}; "
            "upgrade onnx, or export the model with an older opset"
        )
    _check_size(model)
    source = _upgraded(source, opset) if opset < OLDEST_OPSET else source.outline
    if unknown := unknown_operators(source.proto):
        found = sorted(unknown.items())
        listed = ", ".join(f"{name} ({n} node{'s' * (n > 1)})" for (name, _), n in found)
        examples = {origin: name for (name, origin), _ in reversed(found)}
        advised = ". ".join(f"{name} is {origin}" for origin, name in reversed(examples.items()))
        raise UnsupportedError(f"the model uses operators that Tensmith lacks: {listed}; {advised}")
    return source


def unknown_operators(model: ModelProto) -> Counter[tuple[str, str]]:
    """With advice. Raises if the model's functions call themselves, or would be too large or deep once inlined."""
    counter = _NodeCounter(model)
    count = counter.count(model.graph.node, (o.name for o in model.graph.output), opsets_of(model.opset_import), ())
    if count > NODE_LIMIT:
        raise UnsupportedError(f"the model has more than {NODE_LIMIT:,} nodes once its functions are inlined")
    return counter.unknown


def _check_size(model: ModelProto) -> None:
    if len(model.graph.node) > NODE_LIMIT:
        raise UnsupportedError(f"the model has {len(model.graph.node):,} nodes, and the limit is {NODE_LIMIT:,}")
    if any(_nesting(owner.node) > NESTING_LIMIT for owner in (model.graph, *model.functions)):
        raise UnsupportedError(f"the model's subgraphs are nested more than {NESTING_LIMIT} deep")


def _nesting(nodes: Iterable[NodeProto]) -> int:
    return max((1 + _nesting(graph.node) for node in nodes for graph in subgraphs(node)), default=0)


def _with_experimental_aside(model: ModelProto, opset: int) -> ModelProto:
    """The converter refuses the operators that ONNX has dropped, but passes over those of another domain."""

    def is_experimental(node: NodeProto) -> bool:
        return not domain_of(node.domain) and node.op_type in CONTRIBUTED and not schema_of("", node.op_type, opset)

    if not any(map(is_experimental, all_nodes(model.graph.node))):
        return model
    model = copy.deepcopy(model)
    model.opset_import.add(domain=_ASIDE, version=1)
    for node in filter(is_experimental, all_nodes(model.graph.node)):
        node.domain = _ASIDE
    return model


def _upgraded(source: Source, opset: int) -> Source:
    from onnx import version_converter

    try:
        model = _with_experimental_aside(source.proto, opset)
        if not any(external_tensors(model)):
            onnx.checker.check_model(model)  # The converter trusts its input.
        converted = version_converter.convert_version(model, OLDEST_OPSET)
        for node in all_nodes(converted.graph.node):
            node.domain = "" if node.domain == _ASIDE else node.domain
        return source.edited(converted)
    except Exception as error:  # The converter raises whatever its C++ threw.
        raise UnsupportedError(
            f"the model uses opset {opset}, and onnx cannot convert it to opset {OLDEST_OPSET}, the oldest that "
            f"Tensmith reads ({fallback.error_text(error)}); export it again with a newer opset"
        ) from error


class _NodeCounter:
    def __init__(self, model: ModelProto) -> None:
        self.unknown: Counter[tuple[str, str]] = Counter()
        self._producer = model.producer_name
        self._functions = functions_of(model)
        self._counts: dict[FunctionKey, int] = {}

    def count(
        self,
        nodes: Sequence[NodeProto],
        outputs: Iterable[str],
        opsets: Mapping[str, int],
        callers: tuple[FunctionKey, ...],
    ) -> int:
        """How many nodes these become. Those that no output needs do not count, and may be of any operator."""
        total = 0
        for node in (nodes[place] for place in needed_in_order(nodes, outputs)[0]):
            total += 1 + sum(self.count(g.node, (o.name for o in g.output), opsets, callers) for g in subgraphs(node))
            domain, op, _ = key = function_key(node)
            if key in self._functions:
                total += self._count_call(key, opsets, callers)
            elif not _known(domain, op, opsets.get(domain, 0)):
                name = quoted(full_name(domain, op))
                standard = onnx.defs.has(op, domain) if isinstance(op, str) and isinstance(domain, str) else False
                where = f" in opset {opsets[domain]}" if domain in opsets else " without an opset"
                self.unknown[
                    name + where * standard, _WRONG_OPSET if standard else advice(domain, op, self._producer)
                ] += 1
        return total

    def _count_call(self, key: FunctionKey, opsets: Mapping[str, int], callers: tuple[FunctionKey, ...]) -> int:
        if key in callers:
            raise ModelError(f"the function {quoted(key[1])} calls itself")
        if len(callers) > CALL_DEPTH_LIMIT:
            raise UnsupportedError(f"the model's functions are nested more than {CALL_DEPTH_LIMIT} deep")
        if key not in self._counts:
            function = self._functions[key]
            inner = {**opsets, **opsets_of(function.opset_import)}
            self._counts[key] = self.count(function.node, function.output, inner, (*callers, key))
        return self._counts[key]


@cache
def _known(domain: str, op: str, opset: int) -> bool:
    schema, name = schema_of(domain, op, opset), full_name(domain, op)
    if schema is None:
        return name in CONTRIBUTED
    return name in READERS or name in OPERATORS or has_body(schema) or fallback.knows(domain, op, opset)
