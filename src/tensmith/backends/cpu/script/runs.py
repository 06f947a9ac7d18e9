"""Finds the runs of steps that need no Python, and gives each a script."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from tensmith.backends.cpu.script.control import Kinds, always_raises, script_of
from tensmith.backends.cpu.script.sizes import planner_of
from tensmith.backends.cpu.script.writer import NotScriptable
from tensmith.runtime.program import CONTROL_FLOW, Bind, HostCall, Routine, Script, Segment, Step, slots_of


def needing_python(step: Step, routine: Routine, kinds: Kinds, native: Container[str] = CONTROL_FLOW) -> Iterator[Step]:
    """The step, or those inside it, that no script can do. `native` are the calls that it can."""
    call = step if isinstance(step, HostCall) else None
    bodies = [body for body in call.bodies.values() if not (call.op == "If" and always_raises(body))] if call else []
    inner = [each for body in bodies for part in body.steps for each in needing_python(part, body, kinds, native)]
    held = [kinds[id(routine)][slot] for each in slots_of(step) for slot in each]
    held += [kind for body in bodies for kind in kinds[id(body)]]
    if inner:
        yield from inner
    elif None in held or (call and call.op not in native):
        yield step


def scripted(routine: Routine, kinds: Kinds) -> Routine:
    """A segment on its own gets a planner instead, so that a known shape costs nothing but its launches."""
    scripts: list[Script] = []
    is_native = [not any(needing_python(step, routine, kinds)) for step in routine.steps]
    for native, run in groupby(range(len(routine.steps)), is_native.__getitem__):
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
