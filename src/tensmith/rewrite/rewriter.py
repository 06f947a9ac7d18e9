"""Applies rules to an editable graph: one at a node, or all that always help until none does."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.nodes import Node, Value
from tensmith.ops.build import apply
from tensmith.ops.tensor import NotNative
from tensmith.rewrite.editable import Edit, EditableGraph, dropped_and_added, missing
from tensmith.rewrite.exactness import Rounded, Steps
from tensmith.rewrite.patterns import labels
from tensmith.rewrite.rounding import AHEAD_OF_A_STEP, EXACT, NOT_EXACT, Change, Rounding
from tensmith.rewrite.rule import RULES, Declined, Match, Rule, Target
from tensmith.rewrite.sharing import BLOATS, bloats

MERGE = "merge_common_subexpressions"


class Rewriter:
    def __init__(
        self,
        editable: EditableGraph,
        target: Target,
        disabled: Collection[str] = (),
        exact: bool = False,
        ahead_of_a_step: bool = False,
    ) -> None:
        """With `exact`, no rounding changes. `ahead_of_a_step` is for a subgraph whose outputs reach one."""
        self._exact, self._is_rounded = exact, Rounded()
        self.steps = Steps(editable.live, editable.root.operands if ahead_of_a_step else ())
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
            match = Match(node, self._target, self.editable.users, self._is_rounded)
            try:
                result = rule.function(match, **bound)
                if result is not None and not isinstance(result, Declined):
                    result = _with_same_types({node.outputs[0]: result} if isinstance(result, Value) else result)
            except (ModelError, NotNative) as error:  # As when a branch that never runs has impossible sizes.
                result = Declined(f"its result would be invalid: {error}")
            if result is None:
                continue
            if not isinstance(result, Declined):
                case = rule.rounding.exact
                made = self._replace(result, EXACT if case and case.holds(match, **bound) else rule.rounding)
                if not isinstance(made, Declined):
                    return made
                result = made
            self.declined[node, rule.name] = result.reason
        return None

    def _replace(self, replacements: Mapping[Value, Value], rounding: Rounding) -> list[Edit] | Declined:
        """Every change passes here, and stays only if it meets the conditions of its rule."""
        if rounding.changes and (self._exact or any(old in self.steps for old in replacements)):
            return Declined(NOT_EXACT if self._exact else AHEAD_OF_A_STEP)
        edits = self.editable.replace(replacements)
        dropped, added = dropped_and_added(edits)
        bypassed = _bypassed(dropped, added, replacements.values()) if rounding.conditions else []
        change = Change([*dropped, *bypassed], self._is_rounded)
        unmet = (condition.refusal for condition in rounding.conditions if not condition.holds(change))
        if refusal := BLOATS if bloats(dropped, added, self.editable.weight_uses) else next(unmet, None):
            self.editable.retract(edits)
            return Declined(refusal)
        for edit in edits:
            if edit.after is not None:
                self.steps.note(edit.node, missing(edit.after, edit.before))
        return edits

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
            merged = self._replace(dict(zip(node.outputs, twin.outputs, strict=True)), EXACT)
            if not isinstance(merged, Declined):
                return MERGE, merged
        for rule in self.rules_for(node, always=True):
            if edits := self.attempt(rule, node):
                return rule.name, edits
        return None


def _bypassed(dropped: Sequence[Node], added: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """The nodes that a change has done away with for itself, but that stay for their other readers."""
    read = {*results, *(value for node in added for value in node.operands)}
    return [v.node for node in dropped for v in node.operands if v.node and v not in read and v.node not in dropped]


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
