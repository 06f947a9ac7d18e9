"""How the nodes of an ONNX graph depend on each other: the names that they read and define, in subgraphs too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from tensmith.errors import ModelError, quoted


def name_of(node: NodeProto) -> str:
    name: str | bytes = node.name or f"{node.op_type}:{next(filter(None, node.output), '')}"
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # As protobuf gives what is not UTF-8.


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def own_attributes(node: NodeProto) -> list[AttributeProto]:
    """Names that start with two underscores are notes of other tools."""
    return [attribute for attribute in node.attribute if not attribute.name.startswith("__")]


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_initializers(graph: GraphProto) -> list[TensorProto]:
    graphs = [graph, *(body for node in all_nodes(graph.node) for body in subgraphs(node))]
    return [tensor for each in graphs for tensor in each.initializer]


def defined_in(graph: GraphProto) -> set[str]:
    stored = (*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return {*(entry.name for entry in stored), *(name for node in graph.node for name in node.output)}


def free_names(graph: GraphProto) -> list[str]:
    own = defined_in(graph)
    read = [*(name for node in graph.node for name in names_read(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def captured_by(node: NodeProto) -> list[str]:
    """What its subgraphs read from the graphs around them."""
    return list(dict.fromkeys(name for graph in subgraphs(node) for name in free_names(graph)))


def names_read(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *(captured_by(node) if node.attribute else ())]


def rename_reads(node: NodeProto, new: Mapping[str, str]) -> None:
    node.input[:] = [new.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        outer = {name: new[name] for name in free_names(graph) if name in new}
        for inner in graph.node:
            rename_reads(inner, outer)
        for output in graph.output:
            output.name = outer.get(output.name, output.name)


def needed_in_order(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[int], set[str]]:
    """The places of the nodes behind `outputs`, producers first and as listed if possible, and the names read."""
    producers: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"{quoted(name)} is produced twice, the second time by node {quoted(name_of(node))}")
            producers[name] = place
    read: set[str] = set()
    sources: dict[int, list[int]] = {}
    waiting = [producers[name] for name in outputs if name in producers]
    while waiting:
        if (place := waiting.pop()) not in sources:
            read.update(names := names_read(nodes[place]))
            sources[place] = [producers[name] for name in names if name in producers]
            waiting += sources[place]
    if all(source < place for place, found in sources.items() for source in found):
        return sorted(sources), read
    try:
        return list(TopologicalSorter(sources).static_order()), read
    except CycleError as error:
        name = name_of(nodes[max(error.args[1])])
        raise ModelError(f"the graph has a cycle: node {quoted(name)} depends on its own output") from None
