"""A model that is run step by step, with some of its outputs fed back into its inputs."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.carrying import checked_pairs, may_withhold, starting_shape
from tensmith.runtime.executor import Executor
from tensmith.runtime.feeds import check_names, conform
from tensmith.runtime.in_place import Forecast, Reserve, Shape, Storage, make_room
from tensmith.runtime.memory import kernel_ready, reserved_bytes
from tensmith.runtime.program import ROOM, UNDO
from tensmith.runtime.quick_step import QuickStep

if TYPE_CHECKING:
    from tensmith.runtime.model import Model


@dataclass(frozen=True)
class _InPlace:
    """The caches of one program. A storage may be swapped for a larger one with the same contents."""

    executor: Executor
    forecast: Forecast
    storages: list[Storage]
    names: tuple[str, ...]  # Of their inputs.


@dataclass(slots=True)
class _State:
    """What is carried between two steps. A step that ends well replaces it as a whole."""

    values: Mapping[str, Any]  # By input name. Nothing writes into these.
    in_place: _InPlace | None = None
    shapes: Sequence[Shape] = ()  # Of what the storages hold.
    quick: QuickStep | None = None
    unfinished: list[int] = field(default_factory=list)  # For each, the notes that a failed step may have left.

    def restore(self) -> None:
        for storage, count in zip(self.in_place.storages if self.in_place else (), self.unfinished, strict=False):
            storage.undo(count)
        self.unfinished.clear()

    def expect(self, changes: Sequence[int]) -> None:
        """The next run will overwrite that many elements of each cache."""
        for storage, count in zip(self.in_place.storages if self.in_place else (), changes, strict=False):
            storage.clear_notes(count)
        self.unfinished.extend(changes)

    def contents(self) -> dict[str, Any]:
        """Those in storage are views."""
        held = zip(self.in_place.names, self.in_place.storages, self.shapes, strict=True) if self.in_place else ()
        return {**self.values, **{name: storage.contents(shape) for name, storage, shape in held}}


def _shape(value: Any) -> Shape:
    """A sequence has none."""
    return getattr(value, "shape", ())


def _is_empty_batch(value: Any) -> bool:
    """Of matrices, as keys and values are."""
    return len(shape := _shape(value)) > 2 and shape[0] == 0


class Stream:
    """Made by `Model.stream`. Streams are independent of each other, and each takes one step at a time."""

    _reserve: Reserve = staticmethod(reserved_bytes)

    def __init__(self, model: Model, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None) -> None:
        if not isinstance(initial, Mapping | None):
            raise InputError('initial must give an array for each input\'s name, as in {"state": zeros}')
        self._model, self._lock, initial = model, threading.Lock(), initial or {}
        self._carry = checked_pairs(model._executors[0].program, carry)
        if carry is None and not self._carry and not initial:
            raise InputError('no output is named like an input\'s next value; pair them with carry={"output": "input"}')
        self._may_withhold = may_withhold(model._executors[0].program)
        self._ports = {port.name: port for port in (*model.inputs, *model._defaults)}
        check_names(initial, list(self._ports.values()), "input")
        own = {name: deepcopy(conform(self._ports[name], initial)) for name in initial}
        self._carried = frozenset(self._carry.values())
        self._fed = [port for port in model.inputs if port.name not in self._carried]
        self._fixed = {name: value for name, value in own.items() if name not in self._carried}
        self._first = self._state = _State({name: value for name, value in own.items() if name in self._carried})
        self._executor: Executor | None = None  # The one that ran the last step.

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """One step. Carried tensors are neither passed nor returned. If it fails, the stream is as it was before."""
        with self._lock:
            try:
                outputs, self._state = self._quickly(feeds) or self._step(self._conformed(feeds))
            except MemoryError as error:
                raise InputError(f"this step needs more memory than there is: {error}") from None
        return outputs

    def reset(self) -> None:
        """Goes back to before the first step."""
        with self._lock:
            self._state, self._executor = self._first, None

    def copy(self) -> Stream:
        """Another stream that goes on from here, on its own."""
        with self._lock:
            self._state.restore()
            other, state = object.__new__(type(self)), self._state
            vars(other).update(vars(self), _lock=threading.Lock())
            if state.in_place:
                other._state = _State({n: x if n in state.values else x.copy() for n, x in state.contents().items()})
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Stream:
        return self.copy()

    def _adopt(self, initial: Mapping[str, Any]) -> None:
        """Starts again from these, which nobody else may change. Unlike the constructor, it does not copy them."""
        own = {name: kernel_ready(conform(self._ports[name], initial)) for name in initial}
        self._fixed = {name: value for name, value in own.items() if name not in self._carried}
        self._first = self._state = _State({name: value for name, value in own.items() if name in self._carried})

    def _contents(self) -> dict[str, Any]:
        """What is carried, by input name. The next step may write into it."""
        with self._lock:
            self._state.restore()
            return self._state.contents()

    def _reorder(self, rows: Array) -> None:
        """For beam search. Each carried tensor's row `n` becomes what its row `rows[n]` was."""
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        with self._lock:
            state = self._state
            state.restore()
            for storage, shape in zip(state.in_place.storages if state.in_place else (), state.shapes, strict=True):
                held = storage.contents(shape)
                held[moved] = held[rows[moved]]
            self._state = replace(state, values={name: value[rows] for name, value in state.values.items()})

    def _shorten(self, axis: int, length: int) -> None:
        """Keeps that many positions of each carried tensor. `axis` must be the one along which they grow."""
        with self._lock:
            state = self._state
            state.restore()
            values = {name: value.take(range(length), axis) for name, value in state.values.items()}
            shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for shape in state.shapes]
            self._state = replace(state, values=values, shapes=shapes)

    def _whole_call(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self._model.run(feeds)

    def _quickly(self, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], _State] | None:
        state = self._state
        if not (state.quick and state.in_place) or type(feeds) is not dict or not self._carried.isdisjoint(feeds):
            return None
        given, storages = {**self._fixed, **feeds, **state.values}, state.in_place.storages
        # A step that failed may have moved the caches.
        if storages[0] is not state.quick.storages[0] or not (found := state.quick.plan(given, state.shapes)):
            return None
        if state.in_place.forecast.overwrites:
            state.restore()
            if max(changes := self._forecast(given, state)[3], default=0) > storages[0].notes:
                return None
            state.expect(changes)
        plan, arrays, after = found
        return self._split(state.quick.run(plan, arrays), state.values, state.in_place, after, state.quick)

    def _conformed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError("run takes a dict of arrays by input name")
        for name in feeds:
            if name in self._carried:
                raise InputError(f"input {quoted(name)} is carried by the stream. Give its first value in `initial`.")
            if name not in self._ports:
                check_names([name], self._fed, "input")
        given = self._fixed | {name: conform(self._ports[name], feeds) for name in feeds}
        for port in self._fed:
            if port.name not in given:
                raise InputError(f"input {quoted(port.name)} is missing")
        return given

    def _step(self, given: dict[str, Any]) -> tuple[dict[str, Any], _State]:
        model, state = self._model, self._state
        if state is self._first:
            state = _State(self._starting_values(given) | dict(state.values))
        if not model._executors[0].program.main.caches and (model._shortcut or model._blended):
            return self._split(self._whole_call({**given, **state.values}), state.values)
        names = given.keys() | self._carried if state.in_place else given.keys() | state.values.keys()
        supplied = frozenset(port.name for port in model._defaults if port.name in names)
        attempt = partial(self._attempt, given, state)
        self._executor, result = model._execute(names, supplied, attempt, self._executor)
        return result

    def _starting_values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        executor = self._model._executors[0]
        ports, caches = executor.program.inputs, {cache.input: cache for cache in executor.program.main.caches}
        missing = [n for n, port in enumerate(ports) if port.name in self._carried - self._first.values.keys()]
        outputs, known = {name: output for output, name in self._carry.items()}, {**given, **self._first.values}
        shapes, values = {name: _shape(value) for name, value in known.items()}, {}
        for port in map(ports.__getitem__, missing):
            start = starting_shape(executor.program, port, outputs[port.name], self._fed, shapes)
            values[port.name] = np.full(start, "" if port.dtype == object else 0, port.dtype)
        # The graph may fix a size that the file leaves open, such as the width of a head.
        if caches and (forecast := Forecast(executor)).is_known:
            arrays = [(values if n in missing else known)[port.name] for n, port in enumerate(ports)]
            for (n, cache), shape in zip(caches.items(), forecast(arrays, list(map(_shape, arrays)))[0], strict=True):
                if n in missing:
                    empty = [
                        guess or size * (axis != cache.axis)
                        for axis, (guess, size) in enumerate(zip(arrays[n].shape, shape, strict=True))
                    ]
                    values[ports[n].name] = np.zeros(empty, ports[n].dtype)
        return values

    def _attempt(
        self, given: Mapping[str, Any], state: _State, executor: Executor, symbols: dict[str, int]
    ) -> tuple[dict[str, Any], _State]:
        state.restore()
        held = state if state.in_place and state.in_place.executor is executor else self._stored(state, executor)
        if held and (result := self._in_place(given, held, symbols)):
            return result
        everything = {**given, **state.contents()}
        arguments = [conform(port, everything) for port in executor.program.inputs]
        outputs = self._model._results(executor, executor.run(arguments, symbols, {}), self._carry)
        return self._split(outputs, {n: everything[n] for n in self._carried if n in everything})

    def _stored(self, state: _State, executor: Executor) -> _State | None:
        """The state with a program's caches in storage. They are all in place, or none is."""
        program, values = executor.program, state.contents()
        pairs = {program.outputs[cache.output].name: program.inputs[cache.input] for cache in program.main.caches}
        if not pairs or any(self._carry.get(name) != port.name for name, port in pairs.items()):
            return None
        if not (forecast := Forecast(executor)).is_known:
            return None
        arrays = [conform(port, values) for port in pairs.values()]
        storages = [Storage(cache, x, self._reserve) for cache, x in zip(program.main.caches, arrays, strict=True)]
        names = tuple(port.name for port in pairs.values())
        rest = {name: value for name, value in values.items() if name not in names}
        return _State(rest, _InPlace(executor, forecast, storages, names), [x.shape for x in arrays])

    @staticmethod
    def _forecast(given: Mapping[str, Any], state: _State) -> tuple[list[Any], list[Shape], int, list[int]]:
        """The program's inputs other than the caches, and then what `Forecast` gives."""
        assert state.in_place
        program = state.in_place.executor.program
        arrays: list[Any] = [given.get(port.name) for port in program.inputs]
        shapes = list(map(_shape, arrays))
        for cache, shape in zip(program.main.caches, state.shapes, strict=True):
            shapes[cache.input] = shape
        return arrays, *state.in_place.forecast(arrays, shapes)

    def _in_place(
        self, given: Mapping[str, Any], state: _State, symbols: dict[str, int]
    ) -> tuple[dict[str, Any], _State] | None:
        """None if the inputs do not fit the caches. The usual way then says why."""
        assert state.in_place
        executor, storages, shortcut = state.in_place.executor, state.in_place.storages, self._model._shortcut
        rest = {name: conform(self._ports[name], state.values) for name in state.values}
        arrays, after, length, changes = self._forecast({**given, **rest}, state)
        if not make_room(storages, state.shapes, after, length, max(changes, default=0)):
            return None
        state.expect(changes)
        main, out = executor.program.main, {}
        for cache, storage, old, new in zip(main.caches, storages, state.shapes, after, strict=True):
            arrays[cache.input], out[main.outputs[cache.output]] = storage.disguised(old), storage.disguised(new)
        symbols |= {ROOM: storages[0].room, UNDO: 1}
        outputs = self._model._results(executor, executor.run(arrays, symbols, out), self._carry)
        for cache in main.caches:
            del outputs[executor.program.outputs[cache.output].name]
        quick = None
        if shortcut and shortcut.segment and shortcut.executor is executor:
            quick = QuickStep(executor, shortcut.segment, storages)
        return self._split(outputs, state.values, state.in_place, after, quick)

    def _split(
        self,
        outputs: Mapping[str, Any],
        before: Mapping[str, Any],
        in_place: _InPlace | None = None,
        shapes: Sequence[Shape] = (),
        quick: QuickStep | None = None,
    ) -> tuple[dict[str, Any], _State]:
        """The outputs for the caller, and the next state."""
        values, shown = dict(before), {}
        for name, value in outputs.items():
            if name not in self._carry:
                shown[name] = value
            elif not (self._may_withhold and self._carry[name] in values and _is_empty_batch(value)):
                values[self._carry[name]] = value
        return shown, _State(values, in_place, shapes, quick)
