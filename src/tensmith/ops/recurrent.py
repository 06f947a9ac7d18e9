"""LSTM, GRU and RNN: one product for the inputs of all steps, then a recurrence over a cell's formula."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.errors import ModelError, quoted
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.expr import Expr, call, maximum, minimum, of_size, reduce, when, where
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape, Size
from tensmith.ops.build import apply, cast, narrow, reshape, transpose, widened
from tensmith.ops.registry import OPERATORS, Kind, Update, composite, operator
from tensmith.ops.tensor import Tensor

Activation = tuple[str, tuple[tuple[str, float], ...]]  # An elementwise operator and its attributes.
Part = Callable[[int], Expr]


def _affine(x: Expr, *, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return x * alpha + beta


def _scaled_tanh(x: Expr, *, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return call("tanh", x * beta) * alpha


# The activations that are no operators of ONNX's.
_OWN_ACTIVATIONS = {"Affine": _affine, "ScaledTanh": _scaled_tanh}


def _formula(name: str) -> Callable[..., Expr]:
    return _OWN_ACTIVATIONS.get(name) or OPERATORS[name].declared


@dataclass(frozen=True)
class Unit:
    """What one hidden unit sees in one step. Each member takes the number of a gate, or of a row of the state."""

    given: Part  # From the input, with its bias.
    fed_back: Part  # From the state.
    old: Part
    new: Part  # What an earlier stage of this step has written.
    extra: Part  # Peepholes, or the bias that a GRU's reset gate scales.


@dataclass(frozen=True)
class Stage:
    """Multiplies a row of the state by the weights of some gates, and then writes rows of the next state."""

    gates: range
    source: int | None  # A row that this step has written, or None for the last step's output.
    formula: Callable[[Unit], dict[int, Expr]]


@dataclass(frozen=True)
class Cell:
    kind: str
    activations: tuple[Activation, ...]
    clip: float | None
    variant: bool  # An LSTM that couples its input and forget gates, or a GRU that resets after its product.

    def activate(self, which: int, x: Expr, clipped: bool = True) -> Expr:
        name, attrs = self.activations[which]
        x = minimum(maximum(x, -self.clip), self.clip) if clipped and self.clip is not None else x
        return _formula(name)(x, **dict(attrs))

    @property
    def rows(self) -> int:
        """Of the state. The first is the output."""
        return {"LSTM": 2, "GRU": 1 if self.variant else 3, "RNN": 1}[self.kind]

    @property
    def stages(self) -> list[Stage]:
        def gate(u: Unit, n: int) -> Expr:
            return u.given(n) + u.fed_back(n)

        def lstm(u: Unit) -> dict[int, Expr]:
            keep = self.activate(0, gate(u, 0) + u.extra(0) * u.old(1))
            remember = 1 - keep if self.variant else self.activate(0, gate(u, 2) + u.extra(2) * u.old(1))
            memory = remember * u.old(1) + keep * self.activate(1, gate(u, 3))
            show = self.activate(0, gate(u, 1) + u.extra(1) * memory)
            return {0: show * self.activate(2, memory, clipped=False), 1: memory}

        def blend(u: Unit, update: Expr, candidate: Expr) -> dict[int, Expr]:
            return {0: (1 - update) * self.activate(1, candidate) + update * u.old(0)}

        def gru(u: Unit) -> dict[int, Expr]:
            update, reset = (self.activate(0, gate(u, n)) for n in (0, 1))
            return blend(u, update, u.given(2) + reset * (u.fed_back(2) + u.extra(0)))

        def gru_gates(u: Unit) -> dict[int, Expr]:
            return {1: self.activate(0, gate(u, 0)), 2: self.activate(0, gate(u, 1)) * u.old(0)}

        if self.kind == "GRU" and not self.variant:
            return [Stage(range(2), None, gru_gates), Stage(range(2, 3), 2, lambda u: blend(u, u.new(1), gate(u, 2)))]
        if self.kind == "RNN":
            return [Stage(range(1), None, lambda u: {0: self.activate(0, gate(u, 0))})]
        return [Stage(range(4), None, lstm) if self.kind == "LSTM" else Stage(range(3), None, gru)]


def next_state(
    operands: Sequence[Tensor | None], history: Tensor, stage: Stage, position: Shape, fed_back: Part | None = None
) -> dict[int, Expr]:
    """The rows that a stage writes for one (step, example, unit). Past its length, an example stands still.

    A kernel that has multiplied the state by the weights itself gives the products as `fed_back`.
    """
    (given, weights, _, extra, running), (t, b, j), hidden = operands, position, history.shape[-1]
    assert given and weights and extra and running
    source = (t, 0, b) if stage.source is None else (t + 1, stage.source, b)

    def product(gate: int) -> Expr:
        return reduce("add", (hidden,), lambda k: history[(*source, k)] * weights[k, gate * hidden + j])

    unit = Unit(
        given=lambda gate: given[t, b, gate * hidden + j],
        fed_back=fed_back or product,
        old=lambda row: history[t, row, b, j],
        new=lambda row: history[t + 1, row, b, j],
        extra=lambda row: extra[row, j],
    )
    return {row: where(running[t, b], value, unit.old(row)) for row, value in stage.formula(unit).items()}


def _flops(y: Value, given: Value, weights: Value, *others: Value, cell: Cell) -> Size:
    return 2 * sizes.product(given.shape) * weights.shape[0]


@operator("Recurrence", Kind.UPDATE, flops=_flops)
def recurrence(given: Tensor, weights: Tensor, start: Tensor, extra: Tensor, running: Tensor, *, cell: Cell) -> Update:
    """The state before each step and after the last, as (steps + 1, rows, batch, hidden)."""
    (steps, batch, _), hidden, operands = given.shape, weights.shape[0], (given, weights, start, extra, running)

    def write(history: Tensor, t: Size, turn: Size, b: Size, j: Size) -> tuple[Shape, Expr]:
        written = [pair for stage in cell.stages for pair in next_state(operands, history, stage, (t, b, j)).items()]
        row: Size = written[0][0]
        value = written[0][1]
        for place, (other_row, other) in enumerate(written):
            now = sizes.equal(turn, place)
            row, value = sizes.select(now, other_row, row), when(now, other, value)
        return (t + 1, row, b, j), value

    initial = Tensor((steps + 1, *start.shape), given.dtype, lambda t, *i: when(sizes.equal(t, 0), start[i], 0))
    return Update(initial, (steps, cell.rows, batch, hidden), write)


_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it has such a parameter."""
    elementwise = (name for name, op in OPERATORS.items() if op.kind is Kind.ELEMENTWISE)
    known = {name.lower(): name for name in (*elementwise, *_OWN_ACTIVATIONS)}
    waiting = {"alpha": list(alphas), "beta": list(betas)}
    if unknown := [name for name in names if name.lower() not in known]:
        raise ModelError(f"there is no activation {quoted(unknown[0])}")

    def attributes(name: str) -> tuple[tuple[str, float], ...]:
        taken = inspect.signature(_formula(name)).parameters
        return tuple((key, left.pop(0)) for key, left in waiting.items() if left and key in taken)

    return [(name, attributes(name)) for name in (known[name.lower()] for name in names)]


def _layer(
    kind: str,
    operands: Sequence[Value | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    optional, variant = (None,) * (8 - len(operands)), bool(input_forget or linear_before_reset)
    x, w, r, bias, lengths, first_output, first_memory, peepholes = (v and widened(v) for v in (*operands, *optional))
    assert x and w and r and operands[0]
    if (x.rank, w.rank, r.rank) != (3, 3, 3) or direction not in ("forward", "reverse", "bidirectional"):
        raise ModelError("its input and weights must have rank 3, and its direction must be one of ONNX's")
    if layout:
        x = transpose(x, 1, 0, 2)
        first_output, first_memory = (v and transpose(v, 1, 0, 2) for v in (first_output, first_memory))
    (steps, batch, _), hidden, gates = x.shape, r.shape[2], _GATES[kind]
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    usual = _USUAL_ACTIVATIONS[kind]
    functions = _activations(activations or usual * len(backward), activation_alpha, activation_beta)
    if len(functions) < len(usual) * len(backward):
        raise ModelError(f"it needs {len(usual)} activations for each direction")

    def part(value: Value | None, way: int, *shape: Size) -> Value:
        if value is None:
            return apply("Expand", constant(0, w.dtype), shape=shape)
        facts.same(value.shape[0], len(backward), "the numbers of directions")
        return reshape(narrow(value, 0, way, 1), *shape)

    running = constant(np.ones((1, 1), bool))
    if lengths is not None:
        ends = apply("CheckPositions", reshape(lengths, 1, batch), extent=steps + 1)
        running = apply("Less", reshape(apply("StepNumbers", count=steps), steps, 1), ends)
    running = apply("Expand", running, shape=(steps, batch))
    results = []
    for way, reverse in enumerate(backward):
        cell = Cell(kind, tuple(functions[way * len(usual) :][: len(usual)]), clip, variant)
        own, fed_back = (narrow(part(bias, way, 2, gates, hidden), 0, n, 1) for n in (0, 1))
        extra = part(peepholes, way, 3, hidden)
        if kind == "GRU" and variant:
            extra = reshape(narrow(fed_back, 1, 2, 1), 1, hidden)
            fed_back = apply("Pad", narrow(fed_back, 1, 0, 2), pads=(0, 0, 0, 0, 1, 0))
        given = apply("MatMul", x, transpose(part(w, way, gates * hidden, w.shape[2]), 1, 0))
        given = apply("Add", given, reshape(apply("Add", own, fed_back), gates * hidden))
        rows = [part(v, way, 1, batch, hidden) for v in (first_output, first_memory, None)[: cell.rows]]
        weights, start = transpose(part(r, way, gates * hidden, hidden), 1, 0), apply("Concat", *rows, axis=0)
        given, in_order = (narrow(v, 0, steps - 1, steps, -1) if reverse else v for v in (given, running))
        history = apply("Recurrence", given, weights, start, extra, in_order, cell=cell)
        outputs = narrow(narrow(history, 1, 0, 1), 0, steps if reverse else 1, steps, -1 if reverse else 1)
        if lengths is not None:
            outputs = apply("Where", reshape(running, steps, 1, batch, 1), outputs, 0)
        last = reshape(narrow(history, 0, steps, 1), cell.rows, batch, hidden)
        results.append([outputs, *(narrow(last, 0, row, 1) for row in range(2 if kind == "LSTM" else 1))])
    joined = [each[0] if len(each) == 1 else apply("Concat", *each, axis=-3) for each in zip(*results, strict=True)]
    if layout:
        joined = [transpose(joined[0], 2, 0, 1, 3), *(transpose(v, 1, 0, 2) for v in joined[1:])]
    return [cast(v, operands[0].dtype) for v in joined]


@operator("StepNumbers", Kind.MOVEMENT)
def step_numbers(*, count: Size) -> Tensor:
    return Tensor((count,), INT64, of_size)


def _declare_layer(kind: str) -> None:
    @composite(kind)
    def define(*operands: Value | None, **attrs: Any) -> list[Value]:
        return _layer(kind, operands, **attrs)


for _kind in _GATES:
    _declare_layer(_kind)
