"""A private copy of a graph that takes local edits, and can take them back.

A `Graph` is immutable, so changing one node means copying all that follow. Here an edit costs only what it touches,
which keeps rewriting linear in the size of the model.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensmith.graph.nodes import Graph, Node, Value, ancestors, origins_of
from tensmith.ops.build import standing_for
from tensmith.ops.rebuild import with_inputs
from tensmith.ops.registry import OPERATORS
from tensmith.rewrite.constants import DEFERRED, computed
from tensmith.rewrite.patterns import COMMUTATIVE
from tensmith.rewrite.sharing import READS_WEIGHTS, SMALL_ELEMENTS, WeightUses, count_weight_uses, weights_of

Inputs: TypeAlias = tuple[Value | None, ...]

# Only the Concat that collects the steps of an unrolled loop has more.
_MANY_OPERANDS = 128


class Edit(NamedTuple):
    """A node's inputs before and after. None means that the node is not in the graph."""

    node: Node
    before: Inputs | None
    after: Inputs | None

    @property
    def is_slight(self) -> bool:
        """Whether it only rewires a node so wide that a look at it for each operand would take quadratic time."""
        return self.before is not None and len(self.after or ()) > _MANY_OPERANDS


def missing(these: Inputs | None, those: Inputs | None) -> list[Value]:
    """Those of `these` that are not among `those`."""
    others = set(those or ())
    return [value for value in these or () if value not in others and value is not None]


def dropped_and_added(edits: Sequence[Edit]) -> tuple[list[Node], list[Node]]:
    return [edit.node for edit in edits if edit.after is None], [edit.node for edit in edits if edit.before is None]


class EditableGraph:
    def __init__(self, graph: Graph, weight_uses: WeightUses | None = None) -> None:
        """`weight_uses` are those of a whole model of which the graph is a part. Edits keep them up to date."""
        self.graph = graph
        # Dictionaries stand for ordered sets: the order of a set would differ from run to run.
        self.users: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        self.live: dict[Node, Hashable] = {}
        self.weight_uses = count_weight_uses(graph.nodes) if weight_uses is None else weight_uses
        self.journal: list[Edit] = []
        self._by_key: dict[Hashable, Node] = {}
        self._constants: dict[Hashable, Value] = {}
        copies: dict[Value, Value] = {}
        for node in graph.nodes:
            copy = node.copy([v and self._interned(copies.get(v, v)) for v in node.inputs])
            copies.update(zip(node.outputs, copy.outputs, strict=True))
            self._wire(copy, copy.inputs)
        self.root = Node("Roots", [copies.get(v, v) for v in graph.roots], {}, [])
        self._wire(self.root, self.root.inputs)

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
        new: dict[Value | None, Value] = {old: self._interned(adopted.get(v, v)) for old, v in replacements.items()}
        for reader in readers:
            self._edit(reader, tuple(map(new.get, reader.inputs, reader.inputs)))
        self._drop_unused(replacements)
        edits = self.journal[start:]
        _pass_on_origins(edits)
        return edits

    def retract(self, edits: Sequence[Edit]) -> None:
        """Undoes the latest edits, and strikes them from the journal."""
        self.undo(edits)
        del self.journal[len(self.journal) - len(edits) :]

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
        return self.graph.with_roots([new.get(v, v) for v in self.root.operands])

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
        if data is None or data.size > SMALL_ELEMENTS or not value.is_native:
            return value
        return self._constants.setdefault(
            (value.type, tuple(data.flat) if value.is_symbolic else data.tobytes()), value
        )

    def _edit(self, node: Node, after: Inputs | None) -> None:
        self.journal.append(Edit(node, node.inputs if node in self.live else None, after))
        self._set(node, after)

    def _set(self, node: Node, inputs: Inputs | None) -> None:
        self._count_weights(node, -1)
        self._wire(node, inputs)
        self._count_weights(node, 1)

    def _count_weights(self, node: Node, step: int) -> None:
        for memory in weights_of(node) if node.op in READS_WEIGHTS and node in self.live else ():
            self.weight_uses[memory] += step

    def _wire(self, node: Node, inputs: Inputs | None) -> None:
        before = node.inputs if node in self.live else None
        if before is not None:
            key = self.live.pop(node)
            if self._by_key.get(key) is node:
                del self._by_key[key]
        if inputs is not None:
            node.inputs = inputs
            key = self.live[node] = _key(node)
            if key is not None:
                self._by_key.setdefault(key, node)
        for value in missing(before, inputs):
            self.users[value].pop(node, None)
            if not self.users[value]:  # Or the constants of every rejected candidate would be kept alive.
                del self.users[value]
        for value in missing(inputs, before):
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
    dropped, added = dropped_and_added(edits)
    dropped, added = dropped[::-1], [node for node in added if node.op != DEFERRED and not node.origins]
    succeeded = {node.op for node in added}
    for node in added:
        alike = [old for old in dropped if old.op == node.op]
        orphans = [old for old in dropped if old.op not in succeeded] if node is added[-1] else []
        node.origins = origins_of(alike + orphans or dropped[-1:])
