"""What a rule declares about rounding, and the conditions that it can name. `Rewriter` enforces them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tensmith.graph.dtypes import FLOAT32, FLOAT64
from tensmith.graph.nodes import Node, Value
from tensmith.rewrite.constants import is_constant
from tensmith.rewrite.exactness import NORMS
from tensmith.rewrite.weights import (
    PRODUCTS,
    constant_weights,
    has_one_signed_weights,
    has_whole_weights,
    has_zeros,
    magnitudes,
)

NOT_EXACT = 'it changes rounding, and the arithmetic is "plain"'
AHEAD_OF_A_STEP = "its result reaches Floor, a cast to integers, a comparison or the like, where the last digit counts"
# Sums over a layer's inputs need room above their terms, and terms that count may be this far below the greatest.
_HEADROOM = 2.0**24


@dataclass(frozen=True)
class Change:
    """One application of a rule, as a condition sees it."""

    dropped: Sequence[Node]  # The arithmetic that is now done in another way.
    is_rounded: Callable[[Value], bool]

    def results(self, *ops: str) -> list[Value]:
        return [node.outputs[0] for node in self.dropped if node.op in ops]


@dataclass(frozen=True)
class Condition:
    name: str
    refusal: str
    holds: Callable[[Change], bool]


@dataclass(frozen=True)
class Case:
    """Where a rule that otherwise changes rounding is exact."""

    text: str
    holds: Callable[..., bool]  # Of the match, and by name of what the pattern binds.


@dataclass(frozen=True)
class Rounding:
    changes: bool
    conditions: tuple[Condition, ...] = ()
    exact: Case | None = None

    def __str__(self) -> str:
        if not self.changes:
            return "exact"
        needs = f": {', '.join(condition.name for condition in self.conditions)}" if self.conditions else ""
        return f"rounds{needs}" + (f". Exact {self.exact.text}" if self.exact else "")


# Each result comes from the same operations on the same numbers. Only the sign of a zero may differ.
EXACT = Rounding(changes=False)


def rounds(*conditions: Condition, exact: Case | None = None) -> Rounding:
    """Such a rule never applies in plain arithmetic or ahead of a step, and elsewhere only on its conditions."""
    return Rounding(True, conditions, exact)


def is_power_of_two(factor: Value | float) -> bool:
    """Throughout, and so near 1 that a product with it is exact for any number but the most extreme."""
    if (numbers := factor.array if isinstance(factor, Value) else np.asarray(factor)) is None:
        return False
    fractions, exponents = np.frexp(numbers.astype(float))
    return bool((abs(fractions) == 0.5).all() and (abs(exponents) <= 16).all())


def _fits(change: Change) -> bool:
    """Bounds every product of the constants that were multiplied by, and of those with the ones that were added."""
    least = greatest = shift = 1.0
    for node in change.dropped:
        constants = [v for v in node.operands if is_constant(v)]
        if node.op in ("Add", "Sub", *NORMS):
            added = constants[1:] if node.op in NORMS else constants
            shift = max([shift, *(magnitudes(v)[1] for v in added)])
        if constants and node.op in ("Mul", "Div", *NORMS, *PRODUCTS):
            low, high = magnitudes(constants[0])
            if node.op == "Div":
                low, high = 1 / high, 1 / low
            elif node.op in NORMS or (constant_weights(node) and change.is_rounded(node.operands[0])):
                low = max(low, high / _HEADROOM)  # Trained layers have dead channels. Only raw inputs have units.
            least, greatest = least * min(low, 1), greatest * max(high, 1)
    limits = ml_dtypes.finfo(change.dropped[0].outputs[0].dtype)  # type: ignore[no-untyped-call]
    top = float(limits.max) / min(_HEADROOM, math.sqrt(limits.max))
    return float(limits.tiny) <= least and greatest * shift <= top


def _ignores_no_input(change: Change) -> bool:
    """A mark for "no data" may be the greatest float. Summed first, it is infinite, and then NaN even times 0."""
    layers = ((node, weights) for node in change.dropped if (weights := constant_weights(node)))
    return not any(not any(map(change.is_rounded, node.operands)) and has_zeros(weights) for node, weights in layers)


def _all_rounded(*ops: str) -> Callable[[Change], bool]:
    return lambda change: all(map(change.is_rounded, change.results(*ops)))


WIDE = Condition(
    "wide",
    "the type is not float32 or float64",
    lambda change: all(v.dtype in (FLOAT32, FLOAT64) for v in change.results("Add", "Sub", "Mul", "Div")),
)
ROUNDED_SUMS = Condition(
    "rounded sums", "a sum or difference of exact operands must be taken first", _all_rounded("Add", "Sub")
)
ROUNDED_PRODUCTS = Condition(
    "rounded products", "a product or quotient of exact operands may be whole", _all_rounded("Mul", "Div", *PRODUCTS)
)
NOT_WHOLE = Condition(
    "not whole",
    "the weights are whole numbers, whose sums must stay exact",
    lambda change: not any(map(has_whole_weights, change.results(*PRODUCTS))),
)
BOTH_SIGNS = Condition(
    "both signs",
    "the weights are of one sign, which their sums must keep",
    lambda change: not any(map(has_one_signed_weights, change.results(*PRODUCTS))),
)
NO_ZEROS = Condition("no zeros", "weights of zero must keep a huge input out of the sums", _ignores_no_input)
IN_RANGE = Condition("in range", "the folded constants might overflow or underflow", _fits)
