"""Times each kernel of a model in its place in a real run, so that caches are as they would be."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensmith.graph.arrays import Array
from tensmith.runtime.executor import Executor
from tensmith.runtime.feeds import conform
from tensmith.runtime.host import run_host
from tensmith.runtime.model import Model
from tensmith.runtime.program import HostCall
from tensmith.runtime.segment import LoadedSegment, Plan
from tensmith.timing import Stopwatch, time_call

# Hears of a step once it has run: the step, its kind, its nodes, and its seconds, FLOPs and bytes.
Note: TypeAlias = Callable[[object, str, tuple[str, ...], float, int, int], None]


@dataclass(frozen=True)
class KernelTime:
    kind: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int


def time_kernels(model: Model, feeds: Mapping[str, Any], repeats: int) -> list[KernelTime]:
    """The median over `repeats` runs. A kernel inside a loop counts all of its turns."""
    model.run(feeds)
    given = {port.name: conform(port, feeds) for port in model.inputs + model._defaults if port.name in feeds}

    def attempt(executor: Executor, symbols: dict[str, int]) -> None:
        executor.run([given[port.name] for port in executor.program.inputs], symbols, {})

    executor = copy.copy(model._execute(given, frozenset(given) - {port.name for port in model.inputs}, attempt)[0])
    runs: dict[int, tuple[str, tuple[str, ...], list[list[float]]]] = {}

    def note(step: object, kind: str, nodes: tuple[str, ...], *amounts: float) -> None:
        totals = runs.setdefault(id(step), (kind, nodes, [[0, 0, 0] for _ in range(repeats)]))[2]
        totals[repeat] = [a + b for a, b in zip(totals[repeat], amounts, strict=True)]

    _time_steps(executor, note)
    for repeat in range(repeats):  # noqa: B007  (`note` reads it)
        attempt(executor, {})
    return [
        KernelTime(kind, nodes, statistics.median(t[0] for t in totals), int(totals[0][1]), int(totals[0][2]))
        for kind, nodes, totals in runs.values()
    ]


@contextmanager
def timing_kernels(model: Model, note: Note) -> Iterator[None]:
    """Times the model's own runs. No other thread may run it meanwhile: each kernel needs the arena of the last."""
    shortcut, make_executor, hooks = model._shortcut, model._executor, []

    def timed(executor: Executor) -> Executor:
        hooks.append((executor, executor.run_segment, executor.run_host))
        _time_steps(executor, note)
        return executor

    vars(model).update(_shortcut=None, _executor=lambda program: timed(make_executor(program)))
    try:
        for executor in model._executors:
            timed(executor)
        yield
    finally:
        del vars(model)["_executor"]
        model._shortcut = shortcut
        for executor, run_segment, run_steps in hooks:
            executor.run_segment, executor.run_host = run_segment, run_steps


def _time_steps(executor: Executor, note: Note) -> None:
    def timed_segment(loaded: LoadedSegment, plan: Plan, arrays: Sequence[Array]) -> None:
        times = [time_call(loaded.run, single, arrays) for single in list(loaded.single_launches(plan))]
        for launch, seconds in zip(loaded.segment.launches, times, strict=True):
            if plan.registers[launch.tasks]:
                note(
                    launch,
                    launch.kind,
                    launch.nodes,
                    seconds,
                    plan.registers[launch.flops],
                    plan.registers[launch.bytes],
                )

    def timed_host(call: HostCall, arguments: list[Any], run_body: Any) -> Sequence[Any]:
        with Stopwatch() as watch:
            results = run_host(call, arguments, run_body)
        if not call.bodies:
            note(call, f"{call.attrs.get('op', call.op)} in Python", (call.node,), watch.seconds, 0, 0)
        return results

    executor.run_segment, executor.run_host = timed_segment, timed_host
