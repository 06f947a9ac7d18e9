"""The operator table, and the decorators that fill it.

An operator is one function. Its positional parameters are tensors and its keyword-only parameters are attributes,
both named as in the newest ONNX schema; the importer matches them by name, whichever of the two an opset made them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

from tensmith.errors import ModelError
from tensmith.graph.dtypes import FLOAT32, FLOATS, HALVES
from tensmith.graph.expr import Expr
from tensmith.graph.nodes import Node, Value
from tensmith.graph.sizes import Size
from tensmith.ops.tensor import Tensor, broadcast_shapes

F = TypeVar("F", bound=Callable[..., Any])


class Kind(Enum):
    ELEMENTWISE = "computes each element from those at the same position"
    MOVEMENT = "only chooses elements, so that reading through it costs no arithmetic"
    MAPPED = "any other function of a position without a reduction"
    REDUCTION = "reads many elements for each one, so that its result is always stored"
    UPDATE = "stores that depend on each other or on data, made in order"
    COMPOSITE = "built from other operators, and replaced by them before scheduling"
    ALIAS = "built from other operators, and replaced by them at once"


@dataclass(frozen=True)
class Operator:
    name: str
    kind: Kind
    define: Callable[..., Any]  # Tensors to a Tensor or Update; for COMPOSITE and ALIAS, Values to Values.
    declared: Callable[..., Any]  # The function as written, for its signature.
    numpy: Callable[..., Any] | None = None  # A quicker way to fold constants than interpreting `define`.
    flops: Callable[..., Size] | None = None  # Of the result and the operands, if not one for each element.
    unfolded: Callable[..., Value | None] | None = None  # Of the operands: one not to fold while the type is inferred.

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.declared).parameters.values())

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}


OPERATORS: dict[str, Operator] = {}


def kind_of(node: Node | None) -> Kind | None:
    """None for a node that Python runs, and for the producer that an input or a constant lacks."""
    return OPERATORS[node.op].kind if node is not None and node.op in OPERATORS else None


def operator(name: str, kind: Kind, **optional: Callable[..., Any] | None) -> Callable[[F], F]:
    """The keywords are the optional fields of `Operator`."""

    def register(function: F) -> F:
        OPERATORS[name] = Operator(name, kind, function, function, **optional)
        return function

    return register


def composite(name: str, **optional: Callable[..., Any]) -> Callable[[F], F]:
    return operator(name, Kind.COMPOSITE, **optional)


def alias(name: str) -> Callable[[F], F]:
    return operator(name, Kind.ALIAS)


def elementwise(name: str, floats_only: bool = False, mixed: bool = False) -> Callable[[F], F]:
    """Declares an operator by its scalar formula. Operands broadcast, and 16-bit floats are computed in float32.

    With `mixed`, operands may differ in type, and the formula gets them as they are.
    """

    def register(formula: F) -> F:
        def define(*operands: Tensor | None, **attrs: Any) -> Tensor:
            present = [x for x in operands if x is not None]
            types = {x.dtype for x in present}
            if (not mixed and len(types) > 1) or (floats_only and not types <= FLOATS):
                raise ModelError(f"it cannot take {' and '.join(sorted(map(str, types)))}")
            shape = broadcast_shapes(*(x.shape for x in present))
            spread = [x and x.broadcast_to(shape) for x in operands]

            def combine(elements: list[Expr | None]) -> Expr:
                widen = not mixed and present[0].dtype in HALVES
                result: Expr = formula(*(e.widened() if widen and e is not None else e for e in elements), **attrs)
                return result.to(present[0].dtype) if widen and result.dtype == FLOAT32 else result

            dtype = combine([Expr("load", x.dtype, (), (), None) if x else None for x in operands]).dtype
            return Tensor(shape, dtype, lambda *i: combine([x[i] if x else None for x in spread]))

        OPERATORS[name] = Operator(name, Kind.ELEMENTWISE, define, formula)
        return formula

    return register


@dataclass(frozen=True)
class Update:
    """A tensor that starts as `initial` and is then changed in place, once for each position of `steps`, in order.

    `write(current, *step)` gives the position to change and its new value; `current` reads the tensor so far.
    """

    initial: Tensor
    steps: tuple[Size, ...]
    write: Callable[..., tuple[tuple[Size, ...], Expr]]
