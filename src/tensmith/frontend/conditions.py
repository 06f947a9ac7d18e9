"""Which axes of a traced module stay dynamic.

A trace holds under conditions on sizes, and ONNX has no place for those. Most do no harm: they hold for every size,
only reject inputs, or choose a shortcut that gives the same answer. The others tie two axes together, or fix one.
"""

import ast
import inspect
import linecache
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import uninteresting_files
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from tensmith.errors import InputError, quoted
from tensmith.frontend.axes import Place

Tensors: TypeAlias = Mapping[str, Any]

_TORCH, _TENSMITH = Path(torch.__file__).parent, Path(__file__).parents[1]


@dataclass(frozen=True)
class Line:
    """The innermost line of the module's own code."""

    file: str
    number: int
    by_weights: bool  # Whether it was in one of PyTorch's layers that has weights, whose width is no surprise.

    @staticmethod
    def among(frames: Iterable[tuple[FrameType, int]]) -> "Line | None":
        """The frames go outwards."""
        layer = None
        for frame, number in frames:
            path = Path(frame.f_code.co_filename)
            if path.is_relative_to(_TORCH / "nn/modules") and not layer and path.name != "module.py":
                owner = frame.f_locals.get("self")
                layer = Line(str(path), number, _has_weights(owner))
            elif path.is_relative_to(_TENSMITH):
                if frame.f_code.co_name == "_named_results":
                    break
            elif not path.is_relative_to(_TORCH) and path.name not in ("<string>", "contextlib.py"):
                return Line(str(path), number, bool(layer and layer.by_weights))
        return layer

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{quoted(self.file, 300)[1:-1]}:{self.number}" + (f": {quoted(text)[1:-1]}" if text else "")

    @property
    def only_rejects(self) -> bool:
        """Whether it is an `assert`, or the test of an `if` that raises."""
        try:
            tree = ast.parse("".join(linecache.getlines(self.file)))
        except SyntaxError:
            return False
        return any(
            node.test.lineno <= self.number <= (node.test.end_lineno or 0)
            and (isinstance(node, ast.Assert) or (len(node.body) == 1 and isinstance(node.body[0], ast.Raise)))
            for node in ast.walk(tree)
            if isinstance(node, ast.Assert | ast.If)
        )


def _has_weights(owner: Any) -> bool:
    return isinstance(owner, torch.nn.Module) and any(x is not None for x in owner._parameters.values())


def _outwards(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


class Watch:
    """Notes the symbol of each axis, and the line at which the tracer learns something about one."""

    def __init__(self, tensors: Tensors) -> None:
        sizes = {(name, axis): n for name, x in tensors.items() for axis, n in enumerate(x.shape)}
        self.sizes = {place: n.node for place, n in sizes.items() if isinstance(n, torch.SymInt)}
        self.symbols = {place: node.expr for place, node in self.sizes.items()}
        self.shapes = next((node.shape_env for node in self.sizes.values()), None)
        self._lines: dict[int, tuple[Any, Line | None, bool]] = {}

    def __enter__(self) -> None:
        if self.shapes:
            original = self.shapes._get_sloc

            def located(*args: Any, **kwargs: Any) -> Any:
                where = original(*args, **kwargs)
                frames = list(_outwards(inspect.currentframe()))[1:]
                files = (frame.f_code.co_filename for frame, _ in frames)
                asker = next(file for file in files if file not in uninteresting_files())
                self._lines[id(where)] = where, Line.among(frames), Path(asker).is_relative_to(_TORCH)
                return where

            self.shapes._get_sloc = located

    def __exit__(self, *_: object) -> None:
        if self.shapes:
            del self.shapes._get_sloc

    def line_of(self, where: Any) -> Line | None:
        return self._lines.get(id(where), (None, None, True))[1]

    def is_in_pytorch(self, where: Any) -> bool:
        return self._lines.get(id(where), (None, None, True))[2]


def with_sizes(tensors: Tensors, sizes: Mapping[Place, int]) -> dict[str, Any]:
    """The tensors, repeated or cut. Indices among them stay valid."""
    changed = dict(tensors)
    for (name, axis), size in sizes.items():
        if length := changed[name].shape[axis]:
            changed[name] = changed[name].index_select(axis, torch.arange(size) % length)
    return changed


class _Replay(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a trace as its ONNX model would, with no regard for its conditions."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_check = "_assert" in str(target) or "sym_constrain" in str(target)
        return None if is_check else super().call_function(target, args, kwargs)


def _holds_from(condition: Any, least: Mapping[Any, int]) -> bool:
    """Whether it surely holds for all sizes that are at least those."""
    ranges = {symbol: ValueRanges(least.get(symbol, 1), int_oo) for symbol in condition.free_symbols}
    try:
        return bool(bound_sympy(condition, ranges).lower is sympy.true)
    except Exception:  # it has no rule for some function
        return False


@dataclass
class Verdict:
    fixed: dict[Place, Line | None] = field(default_factory=dict)
    tied: list[tuple[Place, Place]] = field(default_factory=list)  # The first must equal the second.
    coincident: list[Place] = field(
        default_factory=list
    )  # Those that may be tied only because the example has them equal.


class Judge:
    """`module` gives the module's own results, or raises InputError. Axes of size 1 count only if `exactly`."""

    def __init__(
        self, program: Any, watch: Watch, examples: Tensors, module: Callable[[Tensors], Tensors], exactly: bool
    ) -> None:
        self._program, self._watch, self._examples, self._module = program, watch, examples, module
        self._exactly = exactly
        self._given = {symbol: examples[name].shape[axis] for (name, axis), symbol in watch.symbols.items()}
        self._ties: dict[Any, Any] = {}
        self._answers: dict[tuple[Any, ...], bool | None] = {}

    def verdict(self, places: Collection[Place]) -> Verdict:
        watch, found = self._watch, Verdict()
        steering: dict[Any, Line | None] = {}
        for guard in list(watch.shapes.guards) if watch.shapes else ():
            line = watch.line_of(guard.sloc)
            if watch.is_in_pytorch(guard.sloc):
                # PyTorch's own choose among strides and kernels, or reject inputs. One may hide a later test for 1.
                symbols = self._current(guard.expr).free_symbols & self._given.keys()
                failing = [s for s in symbols if self._breaks(guard.expr, {s: 1}) and self._agrees_at({s: 1}) is False]
                steering |= dict.fromkeys(failing, line)
            elif not _holds_from(guard.expr, {}) and not (line and line.only_rejects):
                steering |= {s: line for s in self._steered(guard.expr, found) if s not in steering}
        for place in places:
            size = self._current(watch.symbols[place]) if place in watch.symbols else sympy.S.One
            if not size.free_symbols:
                found.fixed[place] = self._line_that_fixed(place)
            for symbol in (s for s in steering if self._current(s).free_symbols & size.free_symbols):
                found.fixed.setdefault(place, steering[symbol])
        found.tied = [pair for pair in found.tied if not set(pair) & found.fixed.keys()]
        return found

    def _current(self, size: Any) -> Any:
        assert self._watch.shapes
        return self._watch.shapes.replace(size).xreplace(self._ties)

    def _line_that_fixed(self, place: Place) -> Line | None:
        """Its symbol may have been found equal to another, and only that one to a number."""
        shapes, symbol = self._watch.shapes, self._watch.symbols.get(place)
        if not shapes or symbol is None:
            return None
        related = {symbol}
        for guard in shapes.guards:
            if isinstance(guard.expr, sympy.Eq) and guard.expr.free_symbols & related:
                if len(guard.expr.free_symbols) == 1:
                    return self._watch.line_of(guard.sloc)
                related |= guard.expr.free_symbols
        return self._watch.line_of(shapes.replacements_slocs.get(symbol))

    def _places(self, symbol: Any) -> list[Place]:
        return [place for place, own in self._watch.symbols.items() if self._current(own) == self._current(symbol)]

    def _steered(self, condition: Any, found: Verdict) -> set[Any]:
        """The symbols that a condition in the module's own code fixes."""
        if (pair := self._compared(condition)) and isinstance(condition, sympy.Eq):  # They are one symbol by now.
            found.tied.append((self._first_place(pair[1]), self._first_place(pair[0])))
            found.coincident.append(self._first_place(pair[1]))
            return set()
        if not self._compared(self._current(condition)):  # As after `mask.view(batch, -1)`.
            batches = [s for s in self._free(self._current(condition)) if self._first_place(s)[1] == 0]
            for other in (s for s in batches[1:] if self._given[s] == self._given[batches[0]]):
                self._tie(other, batches[0], found)
        condition = self._current(condition)
        free, is_comparison = self._free(condition), bool(self._compared(condition))
        if not free or _holds_from(condition, {}):
            return set()
        if is_comparison:
            pairs = (free, free[::-1])
            tried = [
                {a: n} for a, b in pairs for n in (1, *(self._given[b] + d for d in (-1, 0, 1)), 2 * self._given[b])
            ]
        elif _holds_from(condition, self._given):
            tried = [{s: n} for s in free for n in self._smaller(condition, s)] + [dict.fromkeys(free, 1)]
        else:
            return set(free)
        answers = (self._agrees_at(s) for s in tried if min(s.values()) > 0 and self._breaks(condition, s))
        # Of two axes, one that the module rejects alone may need to change along with a third.
        if all(answer or (answer is None and not is_comparison) for answer in answers):
            return set()
        if is_comparison and self._given[free[0]] == self._given[free[1]]:
            self._tie(free[1], free[0], found)
            return set()
        return set(free)

    def _free(self, condition: Any) -> list[Any]:
        return [symbol for symbol in self._given if symbol in condition.free_symbols]

    def _compared(self, condition: Any) -> list[Any] | None:
        """Its two symbols, if all it does is compare them."""
        if len(free := self._free(condition)) != 2 or not isinstance(condition, sympy.Rel):
            return None
        return free if condition.lhs - condition.rhs in (free[0] - free[1], free[1] - free[0]) else None

    def _first_place(self, symbol: Any) -> Place:
        return next(place for place, own in self._watch.symbols.items() if own == symbol)

    def _tie(self, follower: Any, leader: Any, found: Verdict) -> None:
        found.tied.append((self._first_place(follower), self._first_place(leader)))
        self._ties = {a: leader if b == follower else b for a, b in self._ties.items()} | {follower: leader}

    def _smaller(self, condition: Any, symbol: Any) -> list[int]:
        last = bisect_left(range(1, self._given[symbol]), True, key=lambda n: not self._breaks(condition, {symbol: n}))
        return sorted({*range(1, min(last, 8) + 1), last // 2, last})

    def _breaks(self, condition: Any, sizes: Mapping[Any, int]) -> bool:
        numbers = {symbol: sympy.Integer(n) for symbol, n in {**self._given, **sizes}.items()}
        try:
            return bool(self._current(condition).xreplace(numbers) is not sympy.true)
        except ZeroDivisionError:
            return True

    def _agrees_at(self, sizes: Mapping[Any, int]) -> bool | None:
        key = tuple(changed := {place: n for symbol, n in sizes.items() for place in self._places(symbol)}.items())
        if key not in self._answers:
            answer = self.agrees_on(with_sizes(self._examples, dict(changed)))
            if answer is None and len(sizes) == 1:
                # Inputs whose sizes go together need not share a symbol.
                shapes = {name: x.shape for name, x in self._examples.items()}
                like = {(axis, shapes[name][axis]): n for (name, axis), n in changed}
                wider = {p: like[k] for p in self._watch.symbols if (k := (p[1], shapes[p[0]][p[1]])) in like}
                if len(wider) > len(key) and self.agrees_on(with_sizes(self._examples, wider)) is False:
                    answer = False
            self._answers[key] = answer
        return self._answers[key]

    def agrees_on(self, inputs: Tensors) -> bool | None:
        """Whether the trace gives the module's results. None if the module rejects the inputs."""
        # An example of zeros would hide most differences.
        noise = torch.Generator().manual_seed(0)
        varied = {
            name: x + torch.randn(x.shape, generator=noise).to(x.dtype) if x.is_floating_point() else x
            for name, x in inputs.items()
        }
        try:
            expected = list(self._module(varied).values())
        except InputError:
            return None
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                flat = self._program._graph_module_flat_inputs(tuple(x.clone() for x in varied.values()), {})
                found = _Replay(self._program.graph_module).run(*flat, enable_io_processing=False)
        except Exception:  # an operator may raise anything
            return False
        # The trace has further results for numbers, which come last.
        return len(found) >= len(expected) and all(map(self._same, found, expected))

    def _same(self, found: Any, expected: Any) -> bool:
        if not self._exactly:
            found, expected = found.squeeze(), expected.squeeze()
        if found.shape != expected.shape or not expected.is_floating_point():
            return bool(torch.equal(found, expected))
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * scale
        return bool(torch.allclose(found, expected, 0, tolerance, equal_nan=True))


def described(fixed: Mapping[Place, object], examples: Tensors) -> list[str]:
    """A line for each cause."""
    causes: dict[str, list[Place]] = {}
    for place, cause in sorted(fixed.items(), key=lambda item: (list(examples).index(item[0][0]), item[0][1])):
        causes.setdefault(str(cause or "the module"), []).append(place)
    return [f"{_axes(places, examples)} by {cause}" for cause, places in causes.items()]


def _axes(places: Sequence[Place], examples: Tensors) -> str:
    first, *others = (f"axis {axis} of {quoted(name)}" for name, axis in places)
    sizes = ", ".join(str(examples[name].shape[axis]) for name, axis in places)
    return (
        f"{', '.join([first, *others[:-1]])} and {others[-1]} are fixed at {sizes}"
        if others
        else f"{first} is fixed at {sizes}"
    )
