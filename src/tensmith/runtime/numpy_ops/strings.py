"""Operators on tensors of strings, which are arrays of Python's."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tensmith.errors import quoted
from tensmith.graph.arrays import Array, DType
from tensmith.runtime.numpy_ops.matching import Pattern
from tensmith.runtime.numpy_ops.table import implements, prepares

_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_WHOLE = re.compile(r"\s*[-+]?[0-9]+\s*")


def each(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], blank: str) -> tuple[Array, Array]:
    """A list of strings for each position of `shape`, along a new last axis. Also their lengths."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    table = np.empty((len(rows), lengths.max(initial=0)), object)
    table.fill(blank)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), object)
    return table.reshape(*shape, table.shape[1]), lengths.reshape(shape)


implements("StringConcat")(np.add)


@implements("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts = x.ravel().tolist() if delimiter else map(str.strip, x.ravel().tolist())
    return padded([text.split(delimiter or None, maxsplit) if text else [] for text in texts], x.shape, "")


@prepares("RegexFullMatch")
def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    matches = Pattern(pattern).matches
    return lambda x: each(matches, x, np.bool_)


def _lower(text: str) -> str:
    """Letter for letter, as C's towlower does it. Python alone would lengthen one, and end words in another sigma."""
    return (text if text.isascii() else text.replace("\u0130", "i").replace("\u03a3", "\u03c3")).lower()


def _upper(text: str) -> str:
    if len(changed := text.upper()) == len(text):
        return changed
    return "".join(next(form for form in (c.upper(), c.title(), c) if len(form) == 1) for c in text)


@prepares("StringNormalizer")
def string_normalizer(
    *, case_change_action: str = "NONE", is_case_sensitive: int = 0, locale: str = "", stopwords: Sequence[str] = ()
) -> Callable[[Array], Array]:
    actions: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    if case_change_action not in actions:
        raise ValueError(f"{quoted(case_change_action)} is not a change of case")
    change, compared = actions[case_change_action], actions["NONE" if is_case_sensitive else "LOWER"]
    dropped = frozenset(map(compared, stopwords))

    def normalize(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise ValueError(f"it takes one row of strings, not a tensor of shape {x.shape}")
        texts = x.ravel().tolist()
        kept = [text for text in texts if compared(text) not in dropped] or [""] * bool(texts) if dropped else texts
        return np.array(list(map(change, kept)), object).reshape(*x.shape[:-1], len(kept))

    return normalize


def cast_text(x: Array, *, dtype: DType) -> Array:
    """A Cast from or to strings."""

    def written(number: float) -> str:
        text = f"{number:.8g}"  # As ONNX Runtime writes it, which is what the keys of a later lookup expect.

        return _NOT_FINITE.get(text, text)

    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        is_whole = x.dtype.kind == "b" or "int" in x.dtype.name
        return each(lambda number: str(int(number)), x) if is_whole else each(written, x.astype(np.float64))
    if dtype.kind in "iu":
        return each(lambda text: int(text if _WHOLE.fullmatch(text) else float(text)) % 2**64, x, "u8").astype(dtype)
    return each(float, x, np.float64).astype(dtype)
