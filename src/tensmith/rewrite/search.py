"""Looks for the cheapest graph that the rules can reach.

Rules that always help run to a fixed point. The others are moves of a best-first search, which starts at one node and
spreads to whatever its moves touch. It may go uphill for a few steps, and keeps the cheapest state it has seen.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensmith.graph.nodes import Graph, Node
from tensmith.progress import Progress, silently
from tensmith.rewrite import rules  # noqa: F401  (fills RULES)
from tensmith.rewrite.costs import COSTS, Costs
from tensmith.rewrite.editable import Edit, EditableGraph, missing
from tensmith.rewrite.rewriter import Rewriter
from tensmith.rewrite.rule import Target
from tensmith.rewrite.settings import Settings
from tensmith.rewrite.sharing import WeightUses, count_weight_uses

# Candidates for each node of the graph, unless a budget is given, and the least in all.
CANDIDATES_PER_NODE, FEWEST_CANDIDATES = 2, 400
# A region is left after this many states in a row whose moves brought no new best.
PATIENCE = 6
# The next move is looked for at this many of the nodes that were last touched.
SITES = 16
# A gain below this share of the price of what changed is within the error of the costs.
WORTHWHILE = 0.002
# A favoured rule is taken even if it seems this much slower: that is how far off the costs can be.
DOUBT = 0.15
NOT_FASTER = "it would not be faster"


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    fired: Mapping[str, int]
    declined: Mapping[str, Mapping[str, int]]  # For each rule and reason, at how many nodes of the result.
    candidates: int
    cost_before: float  # Estimated seconds.
    cost_after: float


def superoptimize(
    graph: Graph,
    settings: Settings,
    *,
    target: Target,
    typical: Mapping[str, int],
    progress: Progress = silently,
    price: Costs | None = None,
) -> Outcome:
    """`typical` gives symbols the values at which candidates are priced. `price` replaces the target's costs."""
    nodes = list(graph.all_nodes())
    budget = max(CANDIDATES_PER_NODE * len(nodes), FEWEST_CANDIDATES) if settings.budget is None else settings.budget
    job = _Job(target, price or COSTS[target](typical), settings, progress, count_weight_uses(nodes), budget)
    result = job.optimize(graph)
    declined = {name: dict(reasons) for name, reasons in sorted(job.declined.items())}
    return Outcome(result, dict(job.fired), declined, job.candidates, job.cost_before, job.cost_after)


@dataclass
class _Job:
    """The settings and the tally that a graph shares with its subgraphs."""

    target: Target
    costs: Costs
    settings: Settings
    progress: Progress
    weight_uses: WeightUses
    budget: int
    fired: Counter[str] = field(default_factory=Counter)
    declined: dict[str, Counter[str]] = field(default_factory=dict)
    candidates: int = 0
    cost_before: float = 0
    cost_after: float = 0

    def optimize(self, graph: Graph, ahead_of_a_step: bool = False) -> Graph:
        with replace(graph.facts, closed=True).active():
            editable = EditableGraph(graph, self.weight_uses)
            rewriter = Rewriter(editable, self.target, self.settings.disabled, self.settings.exact, ahead_of_a_step)
            for node in editable.live:
                if bodies := node.bodies:
                    ahead = rewriter.steps.follow_bodies_of(node)
                    node.attrs = {**node.attrs, **{name: self.optimize(body, ahead) for name, body in bodies.items()}}
            self.cost_before += self._cost(editable)
            self.fired.update(rewriter.settle_all())
            search = _Search(self, rewriter)
            if search.run():
                self.fired.update(rewriter.settle_all())
                self.cost_after += self._cost(editable)
            else:
                self.cost_after += sum(entry.cost for entry in search.entries.values())
            for (node, name), reason in rewriter.declined.items():
                if node in editable.live:
                    self.declined.setdefault(name, Counter())[reason] += 1
            return editable.finish()

    def _cost(self, editable: EditableGraph) -> float:
        return sum(self.costs(node, editable.users) for node in editable.live)


class _Entry(NamedTuple):
    cost: float
    digest: int  # Of the node and its producers. Their sum identifies a state, whatever the order of its moves.


_ABSENT = _Entry(0, 0)


@dataclass(frozen=True, eq=False)
class _State:
    """A candidate, as the step from its parent. Costs count from the start of the region."""

    parent: _State | None = None
    depth: int = 0
    fired: Sequence[str] = ()
    edits: Sequence[Edit] = ()
    entries: Mapping[Node, tuple[_Entry, _Entry]] = field(default_factory=dict)
    sites: Sequence[Node] = ()  # Where the next move may be.
    cost: float = 0
    margin: float = 0  # What it must gain to count as cheaper.
    digest: int = 0


def _neighbours(edit: Edit) -> list[Node]:
    """The nodes whose price an edit may change."""
    node, before, after = edit
    if edit.is_slight:
        return [v.node for v in (*missing(before, after), *missing(after, before)) if v.node]
    return [node, *(v.node for v in (*(before or ()), *(after or ())) if v and v.node)]


class _Search:
    def __init__(self, job: _Job, rewriter: Rewriter) -> None:
        self.job, self.rewriter, self.editable = job, rewriter, rewriter.editable
        self.entries = {node: self._entry(node) for node in self.editable.live}
        self.state = _State()

    def run(self) -> bool:
        """Readers come first, so that work nobody needs is gone before it is merged with other work."""
        changed, declined = False, self.rewriter.declined
        # Networks repeat their layers. What failed in one is not tried in the next.
        fruitless: dict[int, Node] = {}
        for node in reversed(self.editable.nodes()):
            moves = self.rewriter.rules_for(node, always=False)
            if not moves or node not in self.editable.live or self.job.candidates >= self.job.budget:
                continue
            if (model := fruitless.get(key := self._surroundings(node))) is not None:
                declined.update({(node, r.name): declined[model, r.name] for r in moves if (model, r.name) in declined})
                continue
            tried = self.job.candidates
            if self._explore(node):
                changed = True
            elif self.job.candidates > tried:
                fruitless[key] = node
        return changed

    def _surroundings(self, node: Node) -> int:
        users = self.editable.users
        near = [node, *(v.node for v in node.operands if v.node), *users[node.outputs[0]]]
        return hash(tuple((self.entries[other].digest, *(len(users[v]) for v in other.outputs)) for other in near))

    def _explore(self, seed: Node) -> bool:
        start = best = self.state = _State(sites=[seed])
        frontier, seen, stale = [(0.0, 0, start)], {0}, 0
        while frontier and stale < PATIENCE:
            parent = heapq.heappop(frontier)[-1]
            stale += 1
            for state in self._moves(parent):
                if state.digest in seen or not (self.job.settings.uphill or state.cost <= parent.cost):
                    continue
                seen.add(state.digest)
                heapq.heappush(frontier, (state.cost, -len(seen), state))
                if state.cost + state.margin < best.cost + best.margin:
                    best, stale = state, 0
            if not self.job.settings.uphill:
                del frontier[1:]
        self._go_to(best)
        while best.parent is not None:
            self.job.fired.update(best.fired)
            best = best.parent
        return self.state is not start

    def _moves(self, parent: _State) -> Iterable[_State]:
        self._go_to(parent)
        for node in parent.sites:
            for rule in self.rewriter.rules_for(node, always=False):
                if self.job.candidates >= self.job.budget:
                    return
                self.editable.journal.clear()
                if edits := self.rewriter.attempt(rule, node):
                    fired = [rule.name, *self.rewriter.settle(self.rewriter.affected(edits))]
                    state = self._priced(parent, fired, list(self.editable.journal))
                    self.editable.undo(state.edits)
                    self.rewriter.declined[node, rule.name] = NOT_FASTER
                    self.job.candidates += 1
                    self.job.progress("searching", self.job.candidates, self.job.budget)
                    yield state

    def _priced(self, parent: _State, fired: Sequence[str], edits: Sequence[Edit]) -> _State:
        touched = dict.fromkeys(node for edit in edits for node in _neighbours(edit))
        entries = {node: (self.entries.get(node, _ABSENT), self._entry(node)) for node in touched}
        cost = sum(new.cost - old.cost for old, new in entries.values())
        dropped = sum(old.cost for old, new in entries.values() if new is _ABSENT)
        digest = sum(new.digest - old.digest for old, new in entries.values())
        near = self.rewriter.affected(edits)
        sites = [node for node in dict.fromkeys([*near, *parent.sites]) if node in self.editable.live][:SITES]
        cost = round(parent.cost + cost, 15)  # Sums in another order must not look like a gain.
        margin = parent.margin + dropped * (-DOUBT if fired[0] in self.job.settings.favoured else WORTHWHILE)
        return _State(parent, parent.depth + 1, fired, edits, entries, sites, cost, margin, parent.digest + digest)

    def _entry(self, node: Node) -> _Entry:
        if node not in self.editable.live:
            return _ABSENT
        digest = hash((node.op, *(v.type for v in node.outputs), *((v.op, v.type) for v in node.operands)))
        return _Entry(self.job.costs(node, self.editable.users), digest)

    def _go_to(self, goal: _State) -> None:
        """Undoes steps back to the common ancestor, and redoes those that lead on from there."""
        here, there, ahead = self.state, goal, []
        while here is not there:
            if here.depth >= there.depth:
                self.editable.undo(here.edits)
                self.entries.update((node, old) for node, (old, _) in here.entries.items())
                here = here.parent or here
            else:
                ahead.append(there)
                there = there.parent or there
        for state in reversed(ahead):
            self.editable.redo(state.edits)
            self.entries.update((node, new) for node, (_, new) in state.entries.items())
        self.state = goal
