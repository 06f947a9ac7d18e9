"""Finds the runs of steps that need no Python, and gives each a script."""

from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from tensmith.backends.cpu.script.control import Kinds, always_raises, script_of
from tensmith.backends.cpu.script.sizes import planner_of
from tensmith.backends.cpu.script.writer import NotScriptable
from tensmith.runtime.program import CONTROL_FLOW, Bind, HostCall, Routine, Script, Segment, Step, slots_of


def is_native(step: Step, routine: Routine, kinds: Kinds) -> bool:
    if any(kinds[id(routine)][slot] is None for each in slots_of(step) for slot in each):
        return False
    if not isinstance(step, HostCall):
        return True
    bodies = [body for body in step.bodies.values() if not (step.op == "If" and always_raises(body))]
    return step.op in CONTROL_FLOW and all(
        None not in kinds[id(body)] and all(is_native(inner, body, kinds) for inner in body.steps) for body in bodies
    )


def scripted(routine: Routine, kinds: Kinds) -> Routine:
    """A segment on its own gets a planner instead, so that a known shape costs nothing but its launches."""
    scripts: list[Script] = []
    for native, run in groupby(range(len(routine.steps)), lambda n: is_native(routine.steps[n], routine, kinds)):
        places = list(run)
        working = [routine.steps[n] for n in places if not isinstance(routine.steps[n], Bind)]
        if native and (len(working) > 1 or any(isinstance(step, HostCall) for step in working)):
            with suppress(NotScriptable):
                scripts.append(script_of(routine, places[0], places[-1] + 1, kinds))
    covered = {n for script in scripts for n in range(script.first, script.end)}

    def alone(step: Step) -> Step:
        if isinstance(step, HostCall):
            return replace(step, bodies={name: scripted(body, kinds) for name, body in step.bodies.items()})
        return replace(step, planner=planner_of(step)) if isinstance(step, Segment) else step

    steps = tuple(step if n in covered else alone(step) for n, step in enumerate(routine.steps))
    return replace(routine, steps=steps, scripts=tuple(scripts))
