"""What a graph needs, and what it takes for granted, of sizes that are known only at run time.

A *requirement* holds for every valid input: breaking it is the caller's error. An *assumption* holds for nearly every
real input and buys simpler kernels, such as "these two batch sizes are equal, and neither is a 1 that broadcasts".
An input that breaks one is run by a second program, compiled without it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensmith.errors import ModelError
from tensmith.graph import sizes
from tensmith.graph.sizes import Size


@dataclass(frozen=True)
class Check:
    condition: Size
    message: str | None  # With a {} for each of `shown`. None marks an assumption.
    shown: tuple[Size, ...] = ()
    node: str = ""


@dataclass
class Facts:
    """The checks of one graph, in the order in which they must be tested."""

    example: Mapping[str, int] = field(default_factory=dict)  # Symbol values that must meet every assumption.
    general: bool = False  # Assume nothing for which there is a general formula.
    parent: Facts | None = None
    checks: dict[Size, Check] = field(default_factory=dict)
    node: str = ""  # Where new checks come from.
    closed: bool = False  # Once a model is read, later stages may use its facts but add none.

    def holds(self, condition: Size) -> bool:
        return condition == 1 or condition in self.checks or (self.parent is not None and self.parent.holds(condition))

    def in_example(self, condition: Size) -> bool | None:
        if all(v.label in self.example for v in sizes.variables(condition)):
            return bool(sizes.evaluate(condition, self.example.__getitem__))
        return None

    def nested(self) -> Facts:
        """For a subgraph, whose checks count only when it runs."""
        return Facts(self.example, self.general, self)

    @contextmanager
    def active(self) -> Iterator[Facts]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)


_current: ContextVar[Facts | None] = ContextVar("facts", default=None)


def current() -> Facts:
    return _current.get() or Facts(closed=True)


def require(condition: Size, message: str, *shown: Size) -> None:
    """The model is invalid (now) or the input is (at run time) unless `condition` is 1."""
    if condition == 0:
        raise ModelError(message.format(*shown))
    facts = current()
    if not facts.closed and not facts.holds(condition):
        facts.checks[condition] = Check(condition, message, shown, facts.node)


def assume(condition: Size) -> bool:
    """Whether the caller may rely on `condition`. If not, it must use a formula that is right either way."""
    facts = current()
    if facts.holds(condition):
        return True
    if condition == 0 or facts.closed or facts.general or facts.in_example(condition) is False:
        return False
    facts.checks[condition] = Check(condition, None, node=facts.node)
    return True


def decide(condition: Size, usual: bool) -> bool:
    """Settles a condition for which no general formula exists, because a rank depends on it."""
    facts = current()
    if facts.holds(condition) or facts.holds(1 - condition):
        return facts.holds(condition)
    seen = facts.in_example(condition)
    outcome = usual if seen is None else seen
    chosen = condition if outcome else 1 - condition
    facts.checks[chosen] = Check(chosen, None, node=facts.node)
    return outcome


def same(a: Size, b: Size, what: str) -> Size:
    """Requires two sizes to be equal, and gives the simpler."""
    require(sizes.equal(a, b), what + " must be equal, but are {} and {}", a, b)
    return simpler(a, b)


def simpler(a: Size, b: Size) -> Size:
    return min(a, b, key=lambda s: (-1, 0, s) if isinstance(s, int) else (sizes.complexity(s), len(s.terms), s.digest))
