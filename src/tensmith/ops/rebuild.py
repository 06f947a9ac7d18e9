"""Makes a new graph from an old one, node by node."""

from collections.abc import Callable, Collection, Sequence

from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.ops.build import apply_all, standing_for
from tensmith.ops.registry import OPERATORS

Change = Callable[[Node], Sequence[Value] | None]


def with_inputs(node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """The outputs of a node like this one on other inputs."""
    if tuple(inputs) == node.inputs:
        return node.outputs
    same_types = all(new and old and new.type == old.type for new, old in zip(inputs, node.inputs, strict=True) if old)
    if node.op in OPERATORS and (not same_types or all(v is None or v.data is not None for v in inputs)):
        return apply_all(node.op, *inputs, **node.attrs)
    return node.copy(inputs).outputs


def rebuild(graph: Graph, change: Change, stop: Collection[Value] = ()) -> Graph:
    """Offers `change` each node, already on its new inputs. It gives values to use for the node's outputs, or None.

    Nodes behind the values in `stop` are left alone.
    """
    new: dict[Value, Value] = {}
    with graph.facts.active():
        for node in ancestors(graph.roots, stop) if stop else graph.nodes:
            with standing_for(node.origins):
                outputs = with_inputs(node, [v and new.get(v, v) for v in node.inputs])
                changed = change(outputs[0].node) if outputs[0].node and outputs[0].op == node.op else None
            new.update(zip(node.outputs, changed or outputs, strict=True))
    return graph.with_roots([new.get(v, v) for v in graph.roots])
