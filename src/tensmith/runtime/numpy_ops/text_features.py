"""From text to numbers: tokens, counts of n-grams, and hashes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tensmith.errors import quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.numpy_ops.encoders import places_in
from tensmith.runtime.numpy_ops.matching import Pattern
from tensmith.runtime.numpy_ops.strings import padded
from tensmith.runtime.numpy_ops.table import implements, prepares

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


@prepares("Tokenizer")
def tokenizer(
    *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Callable[[Array], Array]:
    by_characters = list(separators) == [""] if separators else tokenexp == "."
    if not (separators or tokenexp):
        raise ValueError("it needs either separators or a tokenexp")
    if mincharnum < 1 or (by_characters and mincharnum > 1):
        raise ValueError(f"its mincharnum cannot be {mincharnum}")
    patterns = [Pattern(source) for source in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        if by_characters:
            return list(text)
        if not separators:
            return patterns[0].found_in(text, mincharnum)
        pieces = [text]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in pattern.split(piece) if len(part) >= mincharnum]
        return pieces

    def tokenize(x: Array) -> Array:
        rows = list(map(tokens, x.ravel().tolist()))
        if mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        return padded(rows, x.shape, pad_value)[0]

    return tokenize


class _Grams:
    """N-grams of one length, as rows of word numbers. Each prefix gets a number, from which the next word leads on."""

    def __init__(self, grams: Array, first: int, words: int) -> None:
        self.length, self._words, self._levels = grams.shape[1], words, []
        prefixes = np.zeros(len(grams), np.int64)
        for word in grams.T:
            codes, prefixes = np.unique(prefixes * words + word, return_inverse=True)
            self._levels.append(codes)
        self._numbers = np.empty(len(codes), np.int64)
        self._numbers[prefixes] = first + np.arange(len(grams))

    def found(self, words: Array, starts: Array, step: int) -> tuple[Array, Array]:
        """The row and the number of each n-gram whose words are `step` apart. `starts` are those of known words."""
        width, flat = words.shape[1], words.ravel()
        starts = starts[starts % width < width - (self.length - 1) * step]
        prefixes = np.zeros(len(starts), np.int64)
        for place, codes in enumerate(self._levels):
            word = flat[starts + place * step]
            wanted = prefixes * self._words + word
            prefixes = np.minimum(np.searchsorted(codes, wanted), len(codes) - 1)
            known = (codes[prefixes] == wanted) & (word >= 0)
            starts, prefixes = starts[known], prefixes[known]
        return starts // width, self._numbers[prefixes]


@prepares("TfIdfVectorizer")
def tf_idf_vectorizer(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_strings: Sequence[str] = (),
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Callable[[Array], Array]:
    pool = np.array(pool_strings or pool_int64s, object)
    places, columns, width = places_in(pool.tolist()), np.array(ngram_indexes, np.int64), max(ngram_indexes) + 1
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ValueError(f"{quoted(mode)} is not a mode")
    if not 1 <= min_gram_length <= max_gram_length or min(max_skip_count, *ngram_indexes) < 0:
        raise ValueError("its lengths must rise from 1, and its skips and indexes cannot be negative")
    if weights and len(weights) != len(columns):
        raise ValueError(f"it has {len(weights)} weights for {len(columns)} n-grams")
    numbers, kinds, used = places(pool), [], 0
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        count, rest = divmod(end - start, length)
        if rest or not 0 <= start <= end or used + count > len(columns):
            raise ValueError(f"its pool does not hold the {length}-grams that its counts and indexes say")
        if count and min_gram_length <= length <= max_gram_length:
            kinds.append(_Grams(numbers[start:end].reshape(count, length), used, len(pool)))
        used += count
    factors = np.array(weights, np.float32) if weights and mode != "TF" else np.ones(len(columns), np.float32)

    def occurrences(words: Array) -> Iterator[tuple[Array, Array]]:
        starts = np.flatnonzero(words >= 0)
        for grams in kinds if starts.size else ():
            for skip in range(1 if grams.length == 1 else min(max_skip_count + 1, words.shape[1])):
                yield grams.found(words, starts, skip + 1)

    def vectorize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"it takes a vector or a matrix, not a tensor of shape {x.shape}")
        y = np.zeros((*x.shape[:-1], width), np.float32)
        for rows, grams in occurrences(places(np.atleast_2d(x))):
            if mode == "IDF":
                y.reshape(-1)[rows * width + columns[grams]] = factors[grams]
            else:
                np.add.at(y.reshape(-1), rows * width + columns[grams], factors[grams])
        return y

    return vectorize


def _rotated(x: Array, bits: int) -> Any:
    return x << bits | x >> 32 - bits


def _murmur(keys: Array, seed: int) -> Any:
    """MurmurHash3_x86_32 of each row of bytes."""
    count, length = keys.shape
    whole = np.zeros((count, -(-length // 4) * 4), np.uint8)
    whole[:, :length] = keys
    blocks = _rotated(whole.view("<u4") * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    state: Any = np.full(count, seed % 2**32, np.uint32)
    for place, block in enumerate(blocks.T):
        state = _rotated(state ^ block, 13) * 5 + np.uint32(0xE6546B64) if place < length // 4 else state ^ block
    state ^= np.uint32(length)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * np.uint32(factor)
    return state


@implements("MurmurHash3")
def murmur_hash(x: Array, *, seed: int = 0, positive: int = 1) -> Any:
    if x.dtype != object:
        hashes = _murmur(x.ravel().view(np.uint8).reshape(x.size, x.itemsize), seed)
    else:
        texts = [text.encode() for text in x.ravel().tolist()]
        lengths = np.fromiter(map(len, texts), np.int64, x.size)
        starts, data = np.cumsum(lengths) - lengths, np.frombuffer(b"".join(texts), np.uint8)
        hashes = np.empty(x.size, np.uint32)
        for length in np.unique(lengths).tolist():
            same = lengths == length
            hashes[same] = _murmur(data[starts[same, None] + np.arange(length)], seed)
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)
