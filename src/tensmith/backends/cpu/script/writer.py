"""Writes a script's instructions, and lays out its memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from tensmith.backends.cpu.script.interpreter import INSTRUCTIONS
from tensmith.graph.arithmetic import OPERATIONS
from tensmith.runtime import call as layout

_NUMBERS = {name: number for number, name in enumerate(INSTRUCTIONS)}
_JUMPS_UNLESS = {"==": "jump_unless_equal", "!=": "jump_if_equal", "<": "jump_unless_less"}
_CACHE_LINE_PAIR = 16  # In words.


class NotScriptable(Exception):
    """Python must run these steps."""


@dataclass(frozen=True)
class Cell:
    word: int


# What is known while the script is written stays a number, and costs no instruction.
Number: TypeAlias = Cell | int


class Writer:
    def __init__(self, arrays: int = 0) -> None:
        """`arrays` is the most that one of its segments is passed."""
        self._code: list[int] = []
        self._memory = [0] * (layout.SCRIPT_CALL + layout.BASES + layout.FIRST_ARRAY + arrays)
        # Workers read the call, so nothing that changes more often shares its cache lines.
        self.words([0] * (-len(self._memory) % _CACHE_LINE_PAIR))
        self._constants: dict[int, Cell] = {}
        self._giving_up = layout.GAVE_UP

    def finish(self) -> tuple[bytes, bytes]:
        """The instructions, and the memory as it is at first."""
        self.emit("stop", layout.FINISHED)
        return np.array(self._code, "<i4").tobytes(), np.array(self._memory, "<u8").tobytes()

    def words(self, initial: Iterable[Number]) -> int:
        """Consecutive words, filled in here. Each takes the low 64 bits of its number."""
        first = len(self._memory)
        for word, value in enumerate(initial, first):
            self._memory.append(0 if isinstance(value, Cell) else value % 2**64)
            if isinstance(value, Cell):
                self.emit("put", word, value)
        self._memory += [0] * (len(self._memory) % 2)
        return first

    def cell(self, initial: int = 0) -> Cell:
        if not -(2**127) <= initial < 2**127:
            raise NotScriptable
        return Cell(self.words([initial, initial >> 64]))

    def held(self, number: Number) -> Cell:
        """A cell that has the number, and must not be changed."""
        if isinstance(number, Cell):
            return number
        if number not in self._constants:
            self._constants[number] = self.cell(number)
        return self._constants[number]

    def emit(self, name: str, *operands: Cell | int) -> None:
        """Here an `int` is the operand itself."""
        assert len(operands) + 1 == INSTRUCTIONS[name].__code__.co_argcount, name
        self._code += [_NUMBERS[name], *(x.word if isinstance(x, Cell) else x for x in operands)]

    def do(self, name: str, *operands: Number) -> None:
        self.emit(name, *map(self.held, operands))

    def result(self, name: str, *operands: Cell | int) -> Cell:
        self.emit(name, out := self.cell(), *operands)
        return out

    def variable(self, initial: Number) -> Cell:
        return self.result("move", self.held(initial))

    def compute(self, op: str, *operands: Number) -> Number:
        if all(isinstance(x, int) for x in operands):
            return OPERATIONS[op](*operands)
        if op in ("add", "mul") and (neutral := int(op == "mul")) in operands:
            return operands[1 - operands.index(neutral)]
        return self.result(op, *map(self.held, operands))

    def fold(self, op: str, operands: Iterable[Number], start: Number) -> Number:
        known_first = sorted(operands, key=lambda x: isinstance(x, Cell))
        return reduce(lambda a, b: self.compute(op, a, b), known_first, start)

    def product(self, factors: Iterable[Number]) -> Number:
        return self.fold("mul", factors, 1)

    def leave_unless(self, a: Number, relation: str, b: Number, exits: list[int]) -> None:
        """Jumps to where `exits` are later `joined`."""
        self.emit(_JUMPS_UNLESS[relation], self.held(a), self.held(b), 0)
        exits.append(len(self._code) - 1)

    def leave(self, exits: list[int]) -> None:
        self.emit("jump", 0)
        exits.append(len(self._code) - 1)

    @contextmanager
    def joined(self) -> Iterator[list[int]]:
        """Gives the exits to the end of the block."""
        exits: list[int] = []
        yield exits
        for place in exits:
            self._code[place] = len(self._code)

    @contextmanager
    def when(self, a: Number, relation: str, b: Number) -> Iterator[None]:
        with self.joined() as exits:
            self.leave_unless(a, relation, b, exits)
            yield

    @contextmanager
    def forever(self) -> Iterator[list[int]]:
        with self.joined() as exits:
            start = len(self._code)
            yield exits
            self.emit("jump", start)

    @contextmanager
    def giving_up_with(self, why: int) -> Iterator[None]:
        """For the stops inside that have no reason of their own."""
        outer, self._giving_up = self._giving_up, why
        yield
        self._giving_up = outer

    def stop_if(self, a: Number, relation: str, b: Number, why: int | None = None) -> None:
        why = self._giving_up if why is None else why
        if isinstance(a, int) and isinstance(b, int):
            if {"==": a == b, "!=": a != b, "<": a < b}[relation]:
                self.emit("stop", why)
        elif a != b or relation == "==":
            with self.when(a, relation, b):
                self.emit("stop", why)
