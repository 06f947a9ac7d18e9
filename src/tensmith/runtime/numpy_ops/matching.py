"""Matches a regular expression as RE2 does for ONNX Runtime: the longest match wins, and no text takes long.

Python's `re` prefers the first alternative, and can backtrack for ever. It gets only patterns where neither matters.
"""

import re
import string
from collections.abc import Iterator
from typing import Any

from tensmith.errors import quoted
from tensmith.runtime.numpy_ops.re2_syntax import Tree, parsed

_MOST_STEPS, _KEPT_MOVES = 100_000, 100_000
_WORD = frozenset(string.ascii_letters + string.digits + "_")
_END, _ACCEPT = "", 0

# The steps of the pattern that the text so far may have led to, and a character of the same kind as its last.
State = tuple[frozenset[int], str]


def _kind(character: str) -> str:
    return "a" if character in _WORD else character if character in ("\n", _END) else " "


def _holds(assertion: str, before: str, after: str) -> bool:
    if assertion in "bB":
        return ((before in _WORD) != (after in _WORD)) == (assertion == "b")
    beside = before if assertion in "A^" else after
    return beside == _END or (beside == "\n" and assertion in "^$")


def _in_python(tree: Tree) -> re.Pattern[str] | None:
    """For a row of classes of which only the last repeats, as most patterns for words and separators are."""
    *first, last = (tree[1] if tree[0] == "all" else [tree]) or [tree]
    _, repeated, least, most = last if last[0] == "repeat" else ("repeat", last, 1, 1)
    if any(part[0] != "one" for part in (*first, repeated)) or not (first or least):
        return None
    return re.compile("".join(part[1] for part in (*first, repeated)) + f"{{{least},{'' if most is None else most}}}")


class Pattern:
    """An automaton whose moves are worked out as the texts need them."""

    def __init__(self, source: str) -> None:
        self._source, tree = source, parsed(source)
        self._quick = _in_python(tree)
        self._steps: list[tuple[Any, list[int]]] = [(None, [])]  # A class, an assertion or None, and what may follow.
        self._start = frozenset([self._built(tree, _ACCEPT)])
        self._moves: dict[tuple[State, str], tuple[bool, State | None]] = {}

    def _step(self, test: Any, following: list[int]) -> int:
        if len(self._steps) > _MOST_STEPS:
            raise ValueError(f"the pattern {quoted(self._source)} is too large")
        self._steps.append((test, following))
        return len(self._steps) - 1

    def _built(self, tree: Tree, after: int) -> int:
        """The step at which a match of `tree` begins that goes on to `after`."""
        kind, content, *counts = tree
        if kind in ("one", "at"):
            return self._step(re.compile(content) if kind == "one" else content, [after])
        if kind == "any":
            return self._step(None, [self._built(option, after) for option in content])
        first = after
        if kind == "repeat":
            least, most = counts
            if most is None:
                first = self._step(None, [after])
                self._steps[first][1].append(self._built(content, first))
            for _ in range(least, most or 0):
                first = self._step(None, [after, self._built(content, first)])
            content = [content] * least
        for part in reversed(content):
            first = self._built(part, first)
        return self._step(None, [first])

    def _move(self, state: State, character: str) -> tuple[bool, State | None]:
        """Whether a match ends before the character, and the state after it."""
        waiting, reached, onward = list(state[0]), set[int](), set[int]()
        while waiting:
            if (step := waiting.pop()) not in reached:
                reached.add(step)
                test, following = self._steps[step]
                if isinstance(test, re.Pattern):
                    onward.update(following if test.match(character) else ())
                elif test is None or _holds(test, state[1], character):
                    waiting += following
        if len(self._moves) > _KEPT_MOVES:
            self._moves.clear()
        move = _ACCEPT in reached, (frozenset(onward), _kind(character)) if onward else None
        self._moves[state, character] = move
        return move

    def _longest(self, text: str, start: int, hopeless: set[tuple[State, int]]) -> int:
        """Where the longest match from `start` ends, or -1. Remembering what led nowhere keeps a search linear."""
        state: State | None = (self._start, _kind(text[start - 1 : start]))
        end, place, since = -1, start, []
        while state and (state, place) not in hopeless:
            since.append((state, place))
            key = state, text[place : place + 1]
            ends, state = self._moves.get(key) or self._move(*key)
            if ends:
                end, since = place, []
            place += 1
        hopeless.update(since[1:])
        return end

    def _spans(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        start, hopeless = 0, set[tuple[State, int]]()
        while start < len(text):
            end = self._longest(text, start, hopeless)
            if end - start >= shortest:
                yield start, end
            start = max(end, start + 1) if end - start >= shortest else start + 1

    def matches(self, text: str) -> bool:
        return bool(self._quick.fullmatch(text)) if self._quick else self._longest(text, 0, set()) == len(text)

    def found_in(self, text: str, shortest: int) -> list[str]:
        """The matches from left to right. After one that is too short, the search goes on from its second character."""
        if self._quick:
            found = self._quick.findall(text)
            if shortest == 1 or all(len(word) >= shortest for word in found):
                return found
        return [text[start:end] for start, end in self._spans(text, shortest)]

    def split(self, text: str) -> list[str]:
        """An empty match takes the character after it."""
        if self._quick:
            return self._quick.split(text)
        edges = [0, *(edge for start, end in self._spans(text, 0) for edge in (start, max(end, start + 1))), len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
