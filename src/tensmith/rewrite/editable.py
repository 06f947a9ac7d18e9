"""A private copy of a graph that takes local edits, and can take them back.

A `Graph` is immutable, so changing one node means copying all that follow. Here an edit costs only what it touches,
which keeps rewriting linear in the size of the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.ops.build import standing_for
from tensmith.ops.rebuild import with_inputs
from tensmith.ops.registry import OPERATORS
from tensmith.rewrite.constants import DEFERRED, computed
from tensmith.rewrite.patterns import COMMUTATIVE

Inputs: TypeAlias = tuple[Value | None, ...]

# Constants up to this size are compared by content, larger ones by identity.
_COMPARED_ELEMENTS = 256


class Edit(NamedTuple):
    """A node's inputs before and after. None means that the node is not in the graph."""

    node: Node
    before: Inputs | None
    after: Inputs | None


class EditableGraph:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Dictionaries stand for ordered sets: the order of a set would differ from run to run.
        self.users: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        self.live: dict[Node, Hashable] = {}
        self.journal: list[Edit] = []
        self._by_key: dict[Hashable, Node] = {}
        self._constants: dict[Hashable, Value] = {}
        copies: dict[Value, Value] = {}
        for node in graph.nodes:
            inputs = [v and self._interned(copies.get(v, v)) for v in node.inputs]
            copy = Node(node.op, inputs, node.attrs, [v.type for v in node.outputs], node.origins)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
            self._set(copy, copy.inputs)
        self.root = Node("Roots", [copies.get(v, v) for v in graph.roots], {}, [])
        self._set(self.root, self.root.inputs)

    def nodes(self) -> list[Node]:
        return list(ancestors(self.root.operands))

    def twin(self, node: Node) -> Node | None:
        """Another node that computes the same from the same inputs."""
        key = self.live[node]
        found = node if key is None else self._by_key.setdefault(key, node)
        return None if found is node else found

    def replace(self, replacements: Mapping[Value, Value]) -> list[Edit]:
        """Makes the readers of each old value read the new one, and drops what is then unused."""
        start = len(self.journal)
        readers = dict.fromkeys(user for old in replacements for user in self.users[old])
        adopted = self._adopt(replacements.values())
        new = {old: self._interned(adopted.get(value, value)) for old, value in replacements.items()}
        for reader in readers:
            self._edit(reader, tuple(v and new.get(v, v) for v in reader.inputs))
        self._drop_unused(replacements)
        edits = self.journal[start:]
        _pass_on_origins(edits)
        return edits

    def undo(self, edits: Sequence[Edit]) -> None:
        for node, before, _ in reversed(edits):
            self._set(node, before)

    def redo(self, edits: Sequence[Edit]) -> None:
        for node, _, after in edits:
            self._set(node, after)

    def finish(self) -> Graph:
        """The graph as it now stands, with its new weights computed."""
        nodes = self.nodes()
        new: dict[Value, Value] = {}
        unread = {value: len(users) for value, users in self.users.items()}
        for node in nodes:
            inputs = [v and new.get(v, v) for v in node.inputs]
            with standing_for(node.origins):
                made = [computed(node, *filter(None, inputs))] if node.op == DEFERRED else with_inputs(node, inputs)
            new.update(zip(node.outputs, made, strict=True))
            for value in dict.fromkeys(node.operands):  # Weights that were only a step on the way are freed.
                unread[value] -= 1
                if not unread[value]:
                    new.pop(value, None)
        roots = [new.get(v, v) for v in self.root.operands]
        definitions = tuple(replace(d, value=v) for d, v in zip(self.graph.definitions, roots, strict=False))
        return replace(self.graph, outputs=tuple(roots[len(definitions) :]), definitions=definitions)

    def _adopt(self, values: Iterable[Value]) -> dict[Value, Value]:
        """Takes in the nodes that a rule has built. Gives the existing values that stand for some of them."""
        existing: dict[Value, Value] = {}

        def visit(value: Value) -> Value:
            node = value.node
            if node is not None and node not in self.live and value not in existing:
                node.inputs = tuple(v and visit(v) for v in node.inputs)
                twin = self._by_key.get(_key(node))
                if twin is None:
                    self._edit(node, node.inputs)
                else:
                    existing.update(zip(node.outputs, twin.outputs, strict=True))
            return self._interned(existing.get(value, value))

        for value in values:
            visit(value)
        return existing

    def _drop_unused(self, values: Iterable[Value]) -> None:
        waiting = [value.node for value in values]
        while waiting:
            node = waiting.pop()
            if node is not None and node in self.live and not any(self.users[v] for v in node.outputs):
                self._edit(node, None)
                waiting += [value.node for value in node.operands]

    def _interned(self, value: Value) -> Value:
        data = value.data
        if data is None or data.size > _COMPARED_ELEMENTS or not value.is_native:
            return value
        return self._constants.setdefault(
            (value.type, tuple(data.flat) if value.is_symbolic else data.tobytes()), value
        )

    def _edit(self, node: Node, after: Inputs | None) -> None:
        self.journal.append(Edit(node, node.inputs if node in self.live else None, after))
        self._set(node, after)

    def _set(self, node: Node, inputs: Inputs | None) -> None:
        if node in self.live:
            key = self.live.pop(node)
            if self._by_key.get(key) is node:
                del self._by_key[key]
            for value in node.operands:
                self.users[value].pop(node, None)
        if inputs is not None:
            node.inputs = inputs
            key = self.live[node] = _key(node)
            if key is not None:
                self._by_key.setdefault(key, node)
            for value in node.operands:
                self.users[value][node] = None


def _key(node: Node) -> Hashable:
    """Equal for nodes that compute the same. None for those outside the table, as is whatever draws random numbers."""
    if node.op not in OPERATORS:
        return None
    inputs = frozenset(node.inputs) if node.op in COMMUTATIVE else node.inputs
    return node.op, inputs, frozenset((name, _hashable(a)) for name, a in node.attrs.items())


def _hashable(attribute: Any) -> Hashable:
    if isinstance(attribute, float):
        return attribute.hex()  # 0.0 and -0.0 are equal, but not the same.
    return attribute if isinstance(attribute, Hashable) else id(attribute)


def _pass_on_origins(edits: Sequence[Edit]) -> None:
    """A new node stands for the dropped ones of its operator, and the last also for those that have no successor."""
    dropped = [node for node, _, after in reversed(edits) if after is None]
    added = [node for node, before, _ in edits if before is None and node.op != DEFERRED and not node.origins]
    succeeded = {node.op for node in added}
    for node in added:
        alike = [old for old in dropped if old.op == node.op]
        orphans = [old for old in dropped if old.op not in succeeded] if node is added[-1] else []
        node.origins = tuple(dict.fromkeys(name for old in alike + orphans or dropped[-1:] for name in old.origins))
