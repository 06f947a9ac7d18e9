"""Parses a regular expression as RE2 does, which is the syntax that ONNX names.

Python's differs: its classes and word boundaries take in all of Unicode, its `$` also matches before a last newline,
and it lacks `\\pL`, `[[:alpha:]]`, `\\Q` and flags in the middle.
"""

import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, NoReturn, TypeAlias

from tensmith.errors import quoted

# ("one", a class in Python's syntax), ("at", an assertion), ("all", parts), ("any", parts)
# or ("repeat", a part, the least, the most or None).
Tree: TypeAlias = tuple[Any, ...]
Ranges: TypeAlias = Sequence[tuple[int, int]]

_MOST_REPEATS, _DEEPEST = 1000, 100
# Each pair of characters is a range.
_PERL = {"d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az"}
_POSIX = {"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f"}
_POSIX |= {"digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  "}
_POSIX |= {"upper": "AZ", "word": _PERL["w"], "xdigit": "09AFaf"}
_CONTROLS = dict(zip("aftnrv", "\a\f\t\n\r\v", strict=True))
_EVERYTHING = [(0, sys.maxunicode)]


def _pairs(ends: str) -> Ranges:
    return [(ord(low), ord(high)) for low, high in zip(ends[::2], ends[1::2], strict=True)]


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in (*sorted(ranges), (sys.maxunicode + 1, 0)):
        gaps += [(start, low - 1)] * (start < low)
        start = max(start, high + 1)
    return gaps


def _class(ranges: Ranges) -> str:
    return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]" if ranges else "(?!)"


@cache
def _cases() -> list[str]:
    """The forms of each letter that has several. None lies beyond the second plane."""
    forms: dict[str, str] = {}
    for c in map(chr, range(1 << 17)):
        if c.lower() != c.upper():
            forms[c.casefold()] = forms.get(c.casefold(), "") + c
    return [cases for cases in forms.values() if len(cases) > 1]


@cache
def _categories() -> list[tuple[str, int, int]]:
    found, start = [], 0
    for name, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        found.append((name, start, (start := start + len(list(run))) - 1))
    return [entry for entry in found if entry[0] != "Cn"]


class _Parser:
    def __init__(self, source: str) -> None:
        self.source, self.place, self.flags = source, 0, set[str]()

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(f"the pattern {quoted(self.source)} {cause} at position {self.place}")

    def take(self, expression: str) -> re.Match[str] | None:
        if found := re.compile(expression, re.DOTALL).match(self.source, self.place):
            self.place = found.end()
        return found

    def choice(self, depth: int) -> Tree:
        if depth > _DEEPEST:
            self.fail("is nested too deeply")
        options = [self.sequence(depth)]
        while self.take(r"\|"):
            options.append(self.sequence(depth))
        return options[0] if len(options) == 1 else ("any", options)

    def sequence(self, depth: int) -> Tree:
        parts: list[Tree] = []
        may_repeat = False
        while not self.take(r"(?=[|)]|\Z)"):
            # Only the longest match or the whole text is ever wanted, so it makes no difference what is greedy.
            if count := self.take(r"(?:([*+?])|\{([0-9]{1,8})(,?)([0-9]{0,8})\})\??"):
                sign, low, comma, high = count.groups()
                least = int(sign == "+") if sign else int(low)
                most = 1 if sign == "?" else int(high) if high else None if sign or comma else least
                if not (may_repeat and parts and least <= (least if most is None else most) <= _MOST_REPEATS):
                    self.fail("has a bad repetition")
                parts[-1] = ("repeat", parts[-1], least, most)
            elif literal := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
                parts += [self.one(_pairs(c + c)) for c in literal[1]]
            elif flags := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self.flags = self.flags.union(flags[1]).difference(flags[2] or "")
            else:
                parts.append(self.atom(depth))
            may_repeat = not count
        return parts[0] if len(parts) == 1 else ("all", parts)

    def atom(self, depth: int) -> Tree:
        if group := self.take(r"\((?:\?([imsU]*)(?:-([imsU]+))?:|\?P?<\w+>|(?!\?))"):
            outer, self.flags = self.flags, self.flags.union(group[1] or "").difference(group[2] or "")
            inner, self.flags = self.choice(depth + 1), outer
            return inner if self.take(r"\)") else self.fail("lacks a closing parenthesis")
        if self.take(r"\("):
            self.fail("has a kind of group that RE2 lacks")
        if edge := self.take(r"([$^])|\\([AzbB])"):
            return "at", edge[2] or (edge[1] if "m" in self.flags else "A" if edge[1] == "^" else "z")
        if self.take(r"\."):
            return self.one(_EVERYTHING if "s" in self.flags else _complement(_pairs("\n\n")))
        if opening := self.take(r"\[(\^?)"):
            ranges = list(self.members())
            while not self.take(r"\]"):
                ranges += self.members()
            return self.one(self.negated(ranges) if opening[1] else ranges)
        named = self.named_class()
        return self.one([(code := self.character(), code)] if named is None else named)

    def folded(self, ranges: Ranges) -> Ranges:
        if "i" not in self.flags:
            return ranges
        within = re.compile(_class(ranges)).search
        return [*ranges, *((ord(c), ord(c)) for cases in _cases() if within(cases) for c in cases)]

    def negated(self, ranges: Ranges) -> Ranges:
        return _complement(self.folded(ranges))

    def one(self, ranges: Ranges) -> Tree:
        return "one", _class(self.folded(ranges))

    def members(self) -> Ranges:
        if posix := self.take(r"\[:(\^?)([a-z]+):\]"):
            ranges = _pairs(_POSIX.get(posix[2]) or self.fail("names an unknown class"))
            return self.negated(ranges) if posix[1] else ranges
        if (named := self.named_class()) is not None:
            return named
        low = self.character()
        high = self.character() if self.take(r"-(?!\])") else low
        return [(low, high)] if low <= high else self.fail("has a range that runs backward")

    def named_class(self) -> Ranges | None:
        if perl := self.take(r"\\([dswDSW])"):
            return self.negated(_pairs(_PERL[perl[1].lower()])) if perl[1].isupper() else _pairs(_PERL[perl[1]])
        if not (unicode := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name = unicode[3] or unicode[4]
        ranges = _EVERYTHING if name == "Any" else [(a, b) for kind, a, b in _categories() if kind.startswith(name)]
        if not ranges:
            self.fail("names a Unicode class that is not a general category, such as L or Nd,")
        return self.negated(ranges) if (unicode[1] == "P") != bool(unicode[2]) else ranges

    def character(self) -> int:
        if octal := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return int(octal[1], 8)
        if hexadecimal := self.take(r"\\x(?:([0-9a-fA-F]{2})|\{0*((?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4})\})"):
            return int(hexadecimal[1] or hexadecimal[2], 16)
        if escaped := self.take(r"\\([aftnrv\0-/:-@\[-`{-\x7f])"):
            return ord(_CONTROLS.get(escaped[1], escaped[1]))
        plain = self.take(r"[^\\]")
        return ord(plain[0]) if plain else self.fail("has an unknown escape or an unclosed class")


def parsed(source: str) -> Tree:
    parser = _Parser(source)
    tree = parser.choice(0)
    return tree if parser.place == len(source) else parser.fail("has a closing parenthesis too many")
