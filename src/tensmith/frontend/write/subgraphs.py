"""The names that ONNX nodes read and define, inside their subgraphs too."""

from collections.abc import Iterable, Iterator, Mapping

from onnx import GraphProto, NodeProto

from tensmith.frontend.structure import free_names, subgraphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def defined_in(graph: GraphProto) -> set[str]:
    stored = (*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    return {*(entry.name for entry in stored), *(name for node in graph.node for name in node.output)}


def captured_by(node: NodeProto) -> list[str]:
    """What its subgraphs read from the graphs around them."""
    return list(dict.fromkeys(name for graph in subgraphs(node) for name in free_names(graph)))


def rename_reads(node: NodeProto, new: Mapping[str, str]) -> None:
    node.input[:] = [new.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        outer = {name: new[name] for name in free_names(graph) if name in new}
        for inner in graph.node:
            rename_reads(inner, outer)
        for output in graph.output:
            output.name = outer.get(output.name, output.name)
