"""How the nodes of an ONNX graph depend on each other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from tensmith.errors import ModelError, quoted


def name_of(node: NodeProto) -> str:
    name: str | bytes = node.name or f"{node.op_type}:{next(filter(None, node.output), '')}"
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # As protobuf gives what is not UTF-8.


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def names_read(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in free_names(graph))]


def free_names(graph: GraphProto) -> list[str]:
    own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [*(name for node in graph.node for name in names_read(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def needed_in_order(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[int], set[str]]:
    """The places of the nodes behind `outputs`, producers first but otherwise as listed, and the names they read."""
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
    return _sorted(nodes, sources), read


def _sorted(nodes: Sequence[NodeProto], sources: dict[int, list[int]]) -> list[int]:
    done: dict[int, None] = {}
    started: set[int] = set()
    stack = [(-1, iter(sorted(sources)))]
    while stack:
        owner, rest = stack[-1]
        place = next((place for place in rest if place not in done), None)
        if place is None:
            done[stack.pop()[0]] = None
        elif place in started:
            raise ModelError(f"the graph has a cycle: node {quoted(name_of(nodes[owner]))} depends on its own output")
        else:
            started.add(place)
            stack.append((place, iter(sources[place])))
    return list(done)[:-1]
