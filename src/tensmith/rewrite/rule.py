"""The rule table, and what a rule sees of the graph.

A rule is one function. Its docstring states an identity, its parameters are the names that its pattern binds, and it
brings the examples on which `checker` tests it. It declares what it does to `rounding`. It gives the value to use
instead, `Declined` if the user might wonder why it did not apply, or None if it has nothing to do with the node.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

from tensmith.graph.nodes import Node, Value
from tensmith.ops.build import apply
from tensmith.rewrite.patterns import Pattern, parse
from tensmith.rewrite.rounding import Rounding

Target: TypeAlias = Literal["kernels", "onnx"]


@dataclass(frozen=True)
class Declined:
    reason: str


SHARED = Declined("an inner result is also used elsewhere")

# A mapping replaces several values at once.
Result: TypeAlias = Value | Mapping[Value, Value] | Declined | None


@dataclass(frozen=True)
class Match:
    node: Node
    target: Target
    users: Mapping[Value, Collection[Node]]
    is_rounded: Callable[[Value], bool]

    @property
    def value(self) -> Value:
        return self.node.outputs[0]

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.node.attrs

    def shared(self, *values: Value) -> bool:
        """Whether any of them has a second reader, and so would still be computed after a rewrite."""
        return any(len(self.users[value]) > 1 for value in values)


@dataclass(frozen=True)
class Rule:
    name: str
    identity: str
    pattern: Pattern
    function: Callable[..., Result]
    rounding: Rounding
    always: bool  # A `simplification`. Other rules are moves of the search.
    targets: tuple[Target, ...]
    examples: tuple[str, ...]  # It must apply to each. See `examples` for the notation.
    near_misses: tuple[str, ...]  # It must leave each alone.


RULES: dict[str, Rule] = {}

F = TypeVar("F", bound=Callable[..., Result])


def rule(
    pattern: str,
    *,
    rounding: Rounding,
    examples: Sequence[str],
    near_misses: Sequence[str] = (),
    always: bool = False,
    only: Target | None = None,
) -> Callable[[F], F]:
    def register(function: F) -> F:
        name, identity = function.__name__, (function.__doc__ or "").partition("\n")[0]
        targets: tuple[Target, ...] = (only,) if only else ("kernels", "onnx")
        RULES[name] = Rule(
            name, identity, parse(pattern), function, rounding, always, targets, (*examples,), (*near_misses,)
        )
        return function

    return register


# A rule that never makes a program slower, and so is applied wherever it can be.
simplification = partial(rule, always=True)


def producer(value: Value) -> Node:
    assert value.node is not None
    return value.node


def attrs(value: Value) -> Mapping[str, Any]:
    return producer(value).attrs


def operands(value: Value) -> tuple[Value, ...]:
    return producer(value).operands


def redo(value: Value, *inputs: Value | None, **changed: Any) -> Value:
    """The operator that made `value`, on other inputs."""
    return apply(producer(value).op, *inputs, **{**attrs(value), **changed})
