"""Applies rules to an editable graph: one at a node, or all that always help until none does."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Node, Value
from tensmith.ops.build import apply
from tensmith.ops.tensor import NotNative
from tensmith.rewrite.editable import Edit, EditableGraph, dropped_and_added, missing
from tensmith.rewrite.patterns import labels
from tensmith.rewrite.rule import RULES, Declined, Match, Rule, Target
from tensmith.rewrite.sharing import BLOATS, bloats

MERGE = "merge_common_subexpressions"


class Rewriter:
    def __init__(self, editable: EditableGraph, target: Target, disabled: Collection[str] = ()) -> None:
        self.editable, self._target, self._merge = editable, target, MERGE not in disabled
        self._rules = [rule for rule in RULES.values() if target in rule.targets and rule.name not in disabled]
        self._by_op: dict[tuple[str, bool], list[Rule]] = {}
        self.declined: dict[tuple[Node, str], str] = {}

    def rules_for(self, node: Node, always: bool) -> list[Rule]:
        key = node.op, always
        if key not in self._by_op:
            named = labels(node.op)
            self._by_op[key] = [r for r in self._rules if r.always == always and not r.pattern.ops.isdisjoint(named)]
        return self._by_op[key]

    def attempt(self, rule: Rule, node: Node) -> list[Edit] | None:
        """Applies the rule at the node if it can, and gives the edits."""
        for bound in rule.pattern.matches(node.outputs[0], {}):
            try:
                result = rule.function(Match(node, self._target, self.editable.users), **bound)
                if result is not None and not isinstance(result, Declined):
                    result = _with_same_types({node.outputs[0]: result} if isinstance(result, Value) else result)
            except (ModelError, NotNative) as error:  # As when a branch that never runs has impossible sizes.
                result = Declined(f"its result would be invalid: {error}")
            if isinstance(result, Declined):
                self.declined[node, rule.name] = result.reason
            elif result is not None:
                edits = self.editable.replace(result)
                if not bloats(*dropped_and_added(edits), self.editable.weight_uses):
                    return edits
                self.editable.retract(edits)
                self.declined[node, rule.name] = BLOATS
        return None

    def settle(self, nodes: Iterable[Node]) -> list[str]:
        """Runs the rules that always help on `nodes` and on what they change. Gives the names of those that fired."""
        fired = []
        waiting = deque(dict.fromkeys(nodes))
        queued = set(waiting)
        while waiting:
            node = waiting.popleft()
            queued.remove(node)
            if node in self.editable.live and (step := self._improve(node)):
                fired.append(step[0])
                again = [other for other in self.affected(step[1]) if other not in queued]
                waiting.extendleft(reversed(again))
                queued.update(again)
        return fired

    def settle_all(self) -> list[str]:
        """A long pattern may be completed by a change far from its root, so this sweeps until nothing fires."""
        fired = []
        while more := self.settle(self.editable.nodes()):
            fired += more
        return fired

    def affected(self, edits: Iterable[Edit]) -> list[Node]:
        """Where a rule may apply that did not before: changed nodes, and readers that are now the only one."""
        changed, alone, users = [], [], self.editable.users
        for edit in edits:
            if edit.after is not None and not edit.is_slight:
                changed.append(edit.node)
            lost = missing(edit.before, edit.after)
            alone += [user for v in lost if v.node and len(users[v]) == 1 for user in users[v]]
        return [node for node in dict.fromkeys(changed + alone) if node in self.editable.live]

    def _improve(self, node: Node) -> tuple[str, list[Edit]] | None:
        if self._merge and (twin := self.editable.twin(node)):
            return MERGE, self.editable.replace(dict(zip(node.outputs, twin.outputs, strict=True)))
        for rule in self.rules_for(node, always=True):
            if edits := self.attempt(rule, node):
                return rule.name, edits
        return None


def _with_same_types(replacements: Mapping[Value, Value]) -> Mapping[Value, Value] | Declined | None:
    """Readers keep their inferred types, so each new value must have exactly the type of the old."""
    checked = {}
    for old, new in replacements.items():
        if new.type != old.type:
            known = facts.current().holds
            pairs = zip(old.shape, new.shape, strict=False)
            if (old.dtype, old.rank) != (new.dtype, new.rank) or not all(known(sizes.equal(*p)) for p in pairs):
                return Declined("its result cannot be proved to have the same shape")
            if old.op == "Reshape":  # Relabelling the sizes would only put the same node back.
                return None
            new = apply("Reshape", new, shape=old.shape)
        checked[old] = new
    return checked
