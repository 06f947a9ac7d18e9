"""Random numbers: each random node has a stream, which follows from the model's seed and the node's place in it."""

from __future__ import annotations

import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.program import HostCall, Program, Routine, Step
from tensmith.runtime.system import after_fork

# The node that gives a random node its seed and the number of the call. It takes a dropout's ratio, to check it.
RANDOM_KEY = "RandomKey"

_streams: dict[int, tuple[int, Iterator[int]]] = {}
_unseeded: dict[int, tuple[int, Iterator[int]]] = {}
after_fork(_unseeded.clear)  # Or every worker would repeat its parent's numbers.
_shared: np.random.SeedSequence | None = None


def reseed(seed: int) -> None:
    """Fixes the streams of the random nodes that have no seed of their own and have not run yet."""
    global _shared
    _shared = np.random.SeedSequence(seed % 2**64)


def _spawned(seeds: np.random.SeedSequence) -> int:
    return int(seeds.spawn(1)[0].generate_state(1, np.uint64)[0])


def shared_seed() -> int | None:
    """For the next node that has none, once `reseed` has been called."""
    return None if _shared is None else _spawned(_shared)


def checked_seed(seed: Any) -> int | None:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer)):
        raise InputError(f"seed must be a whole number, not {quoted(repr(seed))}")
    return None if seed is None else int(seed) % 2**64


def seeded(program: Program, seed: int | None) -> Program:
    """With a seed for each node that may draw numbers and has none of its own."""
    if seed is None:
        return program
    seeds = np.random.SeedSequence(seed)

    def of_step(step: Step) -> Step:
        if not isinstance(step, HostCall):
            return step
        if step.op in (RANDOM_KEY, "Fallback") and step.attrs.get("seed") is None:
            return replace(step, attrs=step.attrs | {"seed": _spawned(seeds)})
        return replace(step, bodies={name: of_routine(body) for name, body in step.bodies.items()})

    def of_routine(routine: Routine) -> Routine:
        return replace(routine, steps=tuple(map(of_step, routine.steps)))

    return replace(program, main=of_routine(program.main))


def next_key(call: HostCall, arguments: list[Any], run_body: object) -> Sequence[Array]:
    if not 0 <= (ratio := float(arguments[0])) <= 1:
        raise InputError(f"node {quoted(call.node)} (Dropout): its ratio must be from 0 to 1, not {ratio:g}")
    streams = _streams if id(call) in _streams else _unseeded
    if id(call) not in streams:
        seed = shared_seed() if call.attrs["seed"] is None else call.attrs["seed"]
        streams = _unseeded if seed is None else _streams
        streams.setdefault(id(call), (secrets.randbits(64) if seed is None else seed % 2**64, itertools.count()))
        weakref.finalize(call, streams.pop, id(call), None)
    seed, numbers = streams[id(call)]
    return [np.array([seed, next(numbers)], np.uint64).view(np.int64)]
