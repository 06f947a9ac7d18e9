"""A compiled model."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tensmith.errors import InputError, UnsupportedError, needing_memory, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime import built
from tensmith.runtime.arguments import Convention, Parameters, check_keywords
from tensmith.runtime.container import encoded
from tensmith.runtime.executor import Executor
from tensmith.runtime.feeds import check_destination, check_names, conform
from tensmith.runtime.in_place import destinations
from tensmith.runtime.memory import aligned_copy
from tensmith.runtime.openmp import dismiss_openmp_threads
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import APART, ROOM, UNUSUAL_DATA, Fallback, Port, Program
from tensmith.runtime.segment import BrokenAssumption
from tensmith.runtime.shortcut import shortcut_of
from tensmith.runtime.stream import Stream
from tensmith.runtime.system import after_fork, release_freed_memory, release_llvm_pages
from tensmith.runtime.trust import note_unchecked
from tensmith.tiling.run.blending import run_blended
from tensmith.tiling.run.limits import Tiling
from tensmith.tiling.run.runner import busiest

# Programs kept for inputs that the first cannot run. Each holds its own weights.
KEPT_PROGRAMS = 8
# Small models come in numbers, and each would have to fault the linker back in.
_LARGE_WEIGHTS = 1 << 24
# In seconds. For a shorter call, starting PyTorch's threads again would cost more than their spinning does.
_WORTH_THE_CORES = 5e-4
T = TypeVar("T")

# Held while a model gets another program. A child of a fork has no thread to release it, so it takes a new one.
_extending = [threading.RLock()]
after_fork(lambda: _extending.__setitem__(0, threading.RLock()))


@needing_memory("load this model")
def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Opens a file that `tensmith build` or `Model.save` made. It holds machine code: trust it as you would a program.

    `threads` defaults to the cores that the process may use.
    """
    first, *others = built.read(path)
    return Model(first, thread_count(threads), None, others)


def _unpickled(data: bytes, threads: int, recompile: built.Recompile | None) -> Model:
    first, *others = built.programs_in(aligned_copy(data), "the pickled model")
    return Model(first, threads, recompile, others)


class Model:
    """Made by `tensmith.compile` or `tensmith.load`. Any number of threads may call one at once."""

    device = "cpu"
    _convention: Convention | None = None  # If it was compiled from a module.
    _seconds = 0.0  # Of the last call.

    def __init__(
        self, program: Program, threads: int, recompile: built.Recompile | None, others: Sequence[Program] = ()
    ) -> None:
        """Without `recompile`, inputs that `program` cannot run have only the `others`."""
        self.inputs: tuple[Port, ...] = program.inputs
        self.outputs: tuple[Port, ...] = program.outputs
        self.fallbacks: tuple[Fallback, ...] = program.fallbacks
        self.threads = threads
        note_unchecked(op for each in (program, *others) for op in each.unchecked)
        self._recompile, self._programs = recompile, (program, *others)
        self._examples: list[dict[str, int]] = []  # Sizes that have needed another program.
        self._defaults = program.defaults
        self._executors = [self._executor(program)]
        self._shortcut = shortcut_of(self._executors[0]) if self.device == "cpu" else None
        self._blended = program.blended_tiles
        self.tiling: Tiling | None = None  # How the last call was cut up, under `memory_limit` or `blended_tiles`.

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Any]:
        """The outputs by name, in the graph's order: fresh arrays, or those in `out`, filled in."""
        try:
            if self._shortcut and not out and (outputs := self._shortcut.run(feeds)):
                return outputs
            if self._blended and isinstance(feeds, Mapping):
                check_names(out or {}, self.outputs, "output")
                given = {**feeds, **{port.name: conform(replace(port, shape=None), feeds) for port in self.inputs}}
                outputs, self.tiling = run_blended(lambda tile: self._run(tile, {}), given, out or {}, self._blended)
                return outputs
            return self._run(feeds, out or {})
        except MemoryError as error:
            raise InputError(f"these inputs need more memory than there is: {error}") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the inputs in order or by name, or the arguments of the module that it was compiled from.

        One output comes unwrapped, several as a tuple. Torch in gives torch out.
        """
        names = [port.name for port in self.inputs]
        if self._convention:
            feeds = self._convention.feeds(names, args, kwargs)
        elif len(args) > len(names) or (len(args) < len(names) and not kwargs):
            raise InputError(f"the model takes {len(names)} inputs, but got {len(args)}")
        elif kwargs:
            feeds = Parameters(tuple(names), (), {}).named(args, kwargs)
            check_keywords(feeds, [*names, *(port.name for port in self._defaults)], names)
        else:
            feeds = dict(zip(names, args, strict=True))
        torch = sys.modules.get("torch")
        tensors = [x for x in feeds.values() if isinstance(x, torch.Tensor)] if torch else []
        if torch and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise InputError("an input requires gradients, which a compiled model does not give. Use torch.no_grad().")
        if tensors and self.threads > 1 and self._seconds > _WORTH_THE_CORES:
            dismiss_openmp_threads()
        start = time.perf_counter()
        outputs = list(self.run(feeds).values())
        self._seconds = time.perf_counter() - start
        if torch and tensors:
            outputs = [torch.from_numpy(y) if isinstance(y, np.ndarray) else y for y in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stream(self, carry: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> Stream:
        """For running step by step, with some outputs fed back into inputs. Those stay inside the stream.

        `carry` gives an input's name for each such output's. By default the usual names are paired, such as `present.*`
        with `past_key_values.*`. A carried input starts as in `initial`, or else as zeros with no past. Any other
        input in `initial` serves every step that does not pass it.
        """
        return Stream(self, carry, initial)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `tensmith.load`, atomically."""
        self._require_cpu("saved")
        programs: Sequence[Program] = self._programs
        if self._recompile:
            programs = built.self_contained(programs[0], self._recompile, list(self._examples))
        built.write(path, programs)

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_cpu("pickled")
        state = {"_convention": self._convention} if self._convention else None
        return _unpickled, (b"".join(encoded(self._programs)), self.threads, self._recompile), state

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        vars(self).clear()
        if not is_exiting():  # By then this module's names may be gone.
            release_freed_memory()

    def _executor(self, program: Program) -> Executor:
        executor = Executor(program, self.threads)
        if program.weights.nbytes > _LARGE_WEIGHTS:
            release_llvm_pages()
        return executor

    def _replace_first(self, program: Program) -> None:
        """By the same one with its weights elsewhere. Calls and streams that have begun finish with the old one."""
        with _extending[0]:
            self._programs = (program, *self._programs[1:])
            self._executors = [self._executor(program), *self._executors[1:]]
            self._shortcut = shortcut_of(self._executors[0])

    def _require_cpu(self, done: str) -> None:
        if self.device != "cpu":
            raise UnsupportedError(f"only a model for the CPU can be {done}; compile this one in each process")

    def _run(self, feeds: Mapping[str, Any], out: Mapping[str, Array]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError("run takes a dict of arrays by input name. To pass them in order, call the model itself.")
        check_names(feeds, self.inputs + self._defaults, "input")
        check_names(out, self.outputs, "output")
        for name, destination in out.items():
            check_destination(name, destination)
        supplied = frozenset(port.name for port in self._defaults if port.name in feeds)
        given = {port.name: conform(port, feeds) for port in self.inputs}
        given |= {port.name: conform(port, feeds) for port in self._defaults if port.name in supplied}

        def attempt(executor: Executor, symbols: dict[str, int]) -> dict[str, Any]:
            main, arguments = executor.program.main, [given[port.name] for port in executor.program.inputs]
            by_place = {n: out[port.name] for n, port in enumerate(self.outputs) if port.name in out}
            direct, in_place = destinations(main.caches, arguments, by_place)
            symbols[ROOM] = int(in_place)
            slots = {main.outputs[place]: y for place, y in direct.items()}
            return self._results(executor, executor.run(arguments, symbols, slots))

        outputs = self._execute(given, supplied, attempt)[1]
        for name, destination in out.items():
            if outputs[name] is not destination:
                check_destination(name, destination, np.asarray(outputs[name]))
        for name, destination in out.items():
            if outputs[name] is not destination:
                destination[...] = outputs[name]
        return outputs | dict(out)

    def _results(
        self, executor: Executor, values: Sequence[Any], carry: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Each is an array of its own, unless it is an input that is only to be carried on."""
        if executor.tiled:
            self.tiling = busiest(executor.tiled.values())
        if not carry:
            return executor.handed_over(values)
        inputs, outputs = executor.program.inputs, zip(self.outputs, executor.program.main.outputs, strict=True)
        staying = {
            port.name for port, slot in outputs if slot < len(inputs) and carry.get(port.name) == inputs[slot].name
        }
        return executor.handed_over(values, staying)

    def _execute(
        self,
        given: Collection[str],
        supplied: frozenset[str],
        attempt: Callable[[Executor, dict[str, int]], T],
        first: Executor | None = None,
    ) -> tuple[Executor, T]:
        """Tries programs for the inputs of those names until one's assumptions hold, compiling one if need be."""
        seen: dict[str, int] = {}
        tried: list[Executor] = []
        blamed = ""
        for _ in range(4 * KEPT_PROGRAMS):
            if first and not tried and len(first.program.inputs) == len(given) == len(self.inputs):
                executor: Executor | None = first
            elif (executor := self._fitting(given, tried)) is None:
                with _extending[0]:
                    if (executor := self._fitting(given, tried)) is None:
                        executor = self._executor(self._another(supplied, seen, blamed))
                        self._executors = [self._executors[0], *self._executors[1:][2 - KEPT_PROGRAMS :], executor]
            assert executor
            symbols: dict[str, int] = {}
            try:
                return executor, attempt(executor, symbols)
            except BrokenAssumption as broken:
                blamed = str(broken)
                seen |= {name: n for name, n in symbols.items() if name not in APART}
                seen |= {UNUSUAL_DATA: 1} if blamed == UNUSUAL_DATA else {}
                tried.append(executor)
        raise InputError("the ranks inside the model keep changing with these inputs, so no program fits them")

    def _fitting(self, given: Collection[str], tried: Sequence[Executor]) -> Executor | None:
        fitting = (e for e in self._executors if len(e.program.inputs) == len(given) and e not in tried)
        return next((e for e in fitting if all(port.name in given for port in e.program.inputs)), None)

    def _another(self, supplied: frozenset[str], seen: dict[str, int], blamed: str) -> Program:
        if self._recompile:
            program = self._recompile(supplied, seen)
            note_unchecked(set(program.unchecked) - set(self._programs[0].unchecked))
            if not supplied:
                self._examples = [*self._examples, seen][2 - KEPT_PROGRAMS :]
            return program
        if supplied:
            raise UnsupportedError(
                f"input {quoted(min(supplied))} has a default, which a built file has folded in; "
                "to supply it, compile the ONNX model"
            )
        for program in self._programs:
            if not any(program is executor.program for executor in self._executors):
                return program
        raise UnsupportedError(
            f"at node {quoted(blamed)} these sizes need a program that the built file lacks; "
            "build it with their --shape, or run the compiled model on them before saving it"
        )
