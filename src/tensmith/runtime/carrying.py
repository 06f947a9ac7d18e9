"""Which outputs a stream feeds back into which inputs, and what those hold at first."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tensmith.errors import InputError, quoted
from tensmith.runtime.feeds import check_names, shape_text
from tensmith.runtime.program import Bind, HostCall, Passed, Port, Program, Segment, Tape

_AFTER = frozenset(["new", "next", "updated", "out", "output", "n"])
_BEFORE = frozenset(["old", "prev", "previous", "in", "input", "initial", "init"])
_STATES = frozenset(["state", "cache", "memory", "h", "c"])
T = TypeVar("T")  # A size, or whatever stands for one.


def _words(name: str) -> list[str]:
    """Of "present.0.key", "stateN" or "hn"."""
    parted = re.sub(r"^([hc])([n0])$", r"\1_\2", name)
    return [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", parted)]


def _stem(name: str, tense: str, markers: frozenset[str]) -> tuple[str, ...] | None:
    """What two names of one state have in common."""
    words = _words(name)
    if tense in words:
        joined = " ".join(word for word in words if word != tense)
        return tuple(joined.replace("key value", "", 1).split())
    rest = [word for word in words if word not in {m.removesuffix("s") for m in markers}]
    if rest in (["h", "0"], ["c", "0"]):
        return (rest[0],)
    # A network's "hidden states" are what flows through it.
    return tuple(rest) if _STATES.intersection(rest) and "hidden_states" not in name else None


def usual_pairs(inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
    """By the usual names. A name that would fit several is left out."""
    before = [(_stem(port.name, "past", _BEFORE), port.name) for port in inputs]
    after = [(_stem(port.name, "present", _AFTER), port.name) for port in outputs]
    stems = [[stem for stem, _ in side] for side in (before, after)]
    unique = {stem for stem in stems[0] if stem is not None and stems[0].count(stem) == stems[1].count(stem) == 1}
    return {output: dict(before)[stem] for stem, output in after if stem in unique}


def _made(program: Program, place: int) -> tuple[Passed, Tape] | None:
    """An output as the segment that makes it has it."""
    segments, slot = (step for step in program.main.steps if isinstance(step, Segment)), program.main.outputs[place]
    return next(((passed, each.tape) for each in segments for passed in each.results if passed.slot == slot), None)


def _as_made(program: Program, place: int) -> Port:
    """An output with the fixed sizes that the compiler has found, since a file's own notes may lack them."""
    if not (found := _made(program, place)):
        return program.outputs[place]
    passed, tape = found
    numbers = dict(enumerate(tape.constants, len(tape.symbols)))
    return Port(program.outputs[place].name, passed.dtype, tuple(numbers.get(n) for n in passed.shape))


def may_withhold(program: Program) -> bool:
    """A decoder with two branches gives its cross-attention cache once, and an empty batch from then on."""
    return any(isinstance(step, HostCall) and step.op == "If" for step in program.main.steps)


def checked_pairs(program: Program, carry: Mapping[str, str] | None) -> dict[str, str]:
    inputs = {port.name: port for port in (*program.inputs, *program.defaults)}
    if carry is None:
        carry = usual_pairs(list(inputs.values()), program.outputs)
    elif not isinstance(carry, Mapping) or not all(isinstance(name, str) for name in carry.values()):
        raise InputError('carry must give an input\'s name for each output\'s, as in {"stateN": "state"}')
    check_names(carry, program.outputs, "output")
    check_names(list(carry.values()), list(inputs.values()), "input")
    if len(set(carry.values())) < len(carry):
        raise InputError("carry feeds two outputs into one input")
    for place, port in enumerate(program.outputs):
        if port.name in carry and not _may_feed(made := _as_made(program, place), taken := inputs[carry[port.name]]):
            raise InputError(
                f"output {quoted(made.name)} is {made.dtype} {shape_text(made.shape)}, and cannot be carried into "
                f"input {quoted(taken.name)}, which is {taken.dtype} {shape_text(taken.shape)}"
            )
    return dict(carry)


def _may_feed(made: Port, taken: Port) -> bool:
    if made.dtype is not None and made.dtype != taken.dtype:
        return False
    if made.shape is None or taken.shape is None:
        return True
    pairs = zip(made.shape, taken.shape, strict=False)
    return len(made.shape) == len(taken.shape) and all(
        a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def _sizes_made(program: Program, place: int, given: Mapping[str, Sequence[T]]) -> tuple[list[int], dict[int, T]]:
    """The axes of an output whose size is worked out, as a window's is, and the sizes that it takes from `given`."""
    if not (found := _made(program, place)):
        return [], {}
    (passed, tape), inputs = found, dict(enumerate(port.name for port in program.inputs))
    binds = (
        s for s in program.main.steps if isinstance(s, Bind) and not s.from_elements and inputs.get(s.slot) in given
    )
    bound = {name: n for b in binds for name, n in zip(b.symbols, given[inputs[b.slot]], strict=False)}
    known = {register: bound[name] for register, name in enumerate(tape.symbols) if name in bound}
    passed_on = set(range(len(tape.symbols) + len(tape.constants)))
    for register, (op, operands) in enumerate(tape.operations, len(passed_on)):
        if op == "select" and passed_on.issuperset(operands[1:]):  # As broadcasting does.
            passed_on.add(register)
    changing = [axis for axis, n in enumerate(passed.shape) if n not in passed_on]
    return changing, {axis: known[n] for axis, n in enumerate(passed.shape) if n in known}


def starting_shape(
    program: Program, port: Port, output: str, others: Sequence[Port], given: Mapping[str, Sequence[T]]
) -> list[T | int]:
    """Of the input that an output feeds. No time has passed, and a batch is as large as in the `given` shapes."""
    if port.dtype is None or port.shape is None:
        raise InputError(f"the shape of input {quoted(port.name)} is not known, so the stream needs it in `initial`")
    changing, taken = _sizes_made(program, [each.name for each in program.outputs].index(output), given)
    shapes = [(each.shape, given[each.name]) for each in others if each.dtype is not None and each.shape]
    named = {name: n for declared, shape in shapes for name, n in zip(declared, shape, strict=True) if name}
    start: list[T | int] = [n if isinstance(n, int) else 0 for n in port.shape]
    is_text = port.dtype.kind == "O"
    timeless = [
        (axis, n)
        for axis, n in enumerate(port.shape)
        if not isinstance(n, int) and axis not in changing and not re.search("past|seq|len|time", str(n).lower())
    ]
    for axis, _ in timeless[: 0 if is_text else 1]:  # The batch.
        start[axis] = taken.get(axis, shapes[0][1][0] if shapes else 1)
    for axis, name in timeless:
        start[axis] = named.get(name or "", start[axis])
    return start
