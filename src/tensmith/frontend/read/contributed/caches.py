"""Where new tokens go in a cache of keys or values, and which positions its rows then stand for."""

from dataclasses import dataclass

from tensmith.errors import ModelError
from tensmith.frontend.read.contributed.rotary import counted_from
from tensmith.frontend.read.operators.attention import positions
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT8, INT64, UINT8
from tensmith.graph.nodes import Value, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, narrow, reshape
from tensmith.runtime.program import UNUSUAL_DATA


def _number(size: Size) -> Value:
    return size_constant([size], (), INT64)


def _between(values: Value, low: Size, end: Size, blame: str = "") -> Value:
    """The same integers, checked at run time."""
    shift = size_constant([low], (), values.dtype)
    checked = apply("CheckPositions", apply("Sub", values, shift), extent=end - low, blame=blame)
    return apply("Add", checked, _number(low))


def _per_sequence(x: Value) -> Value:
    return reshape(x, x.shape[0], 1, 1, 1)


def _down(count: Size) -> Value:
    return reshape(positions(count), count, 1)


@dataclass(frozen=True)
class Appending:
    """The new tokens follow the whole of the past. Sequences are (batch,), and `last` is each one's last position."""

    tokens: Size
    held: Size
    total: Size
    last: Value

    @property
    def places(self) -> Value | Size:
        """The positions of the new tokens, as (batch, tokens), or else the first of them."""
        return self.held

    def queries_at(self) -> Value:
        if isinstance(places := self.places, Value):
            return reshape(places, places.shape[0], 1, self.tokens, 1)
        return reshape(positions(self.tokens, places), self.tokens, 1)

    def keys_at(self) -> Value:
        return positions(self.total)

    def real_keys(self) -> list[Value]:
        return [apply("LessOrEqual", self.keys_at(), _per_sequence(self.last))]

    def extended(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """The present cache, and the rows to attend to."""
        present = apply("Concat", past, new, axis=2) if past else new
        return present, present

    def for_keys(self, bias: Value) -> Value:
        """From a column for each position, one for each row that is attended to."""
        facts.require(sizes.at_least(bias.shape[-1], self.total), "its bias must cover {} keys", self.total)
        return narrow(bias, -1, 0, self.total)


@dataclass(frozen=True)
class Placing(Appending):
    """Each sequence has a length of its own, and the past may be a buffer with room to spare."""

    starts: Value

    @property
    def places(self) -> Value:
        return counted_from(self.starts, self.tokens)

    def extended(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        """What lies beyond a sequence becomes zero, since a weight of zero would not hide a NaN."""
        length, past = sizes.maximum(self.total, self.held), past or narrow(new, 2, 0, 0)
        kept = apply("KeepRows", past, self.starts, axis=2, length=length)
        present = apply("TensorScatter", kept, new, self.starts, axis=2)
        return present, narrow(present, 2, 0, self.total)


@dataclass(frozen=True)
class Sliding(Placing):
    """The cache keeps only the latest positions. When it is full, all that the window no longer needs go at once."""

    window: int

    def _oldest(self, count: Value) -> Value:
        """The position in the first row, once there have been `count` tokens."""
        slack = _number(self.held - self.window + 1)
        beyond = apply("Max", apply("Sub", count, _number(self.window)), 0)
        return _per_sequence(apply("Mul", apply("Div", beyond, slack), slack))

    def keys_at(self) -> Value:
        new = reshape(self.places, self.starts.shape[0], 1, 1, self.tokens)
        return apply("Concat", apply("Add", self._oldest(self.starts), positions(self.held)), new, axis=3)

    def _is_real(self, row: Value) -> Value:
        """Of the rows of the past, followed by the new ones."""
        filled = apply("Sub", _per_sequence(self.starts), self._oldest(self.starts))
        return apply("Or", apply("Less", row, filled), apply("GreaterOrEqual", row, _number(self.held)))

    def real_keys(self) -> list[Value]:
        return [*super().real_keys(), self._is_real(positions(self.held + self.tokens))]

    def extended(self, past: Value | None, new: Value) -> tuple[Value, Value]:
        assert past
        both = apply("Where", self._is_real(_down(self.held + self.tokens)), apply("Concat", past, new, axis=2), 0)
        starts, wanted = (
            _per_sequence(self.starts),
            apply("Add", self._oldest(apply("Add", self.last, 1)), _down(self.held)),
        )
        first = apply(
            "Where", apply("Less", wanted, starts), self._oldest(self.starts), apply("Sub", starts, _number(self.held))
        )
        is_filled = apply("LessOrEqual", wanted, _per_sequence(self.last))
        rows = apply("Expand", apply("Where", is_filled, apply("Sub", wanted, first), 0), shape=past.shape)
        return apply("Where", is_filled, apply("GatherElements", both, rows, axis=2), 0), both

    def for_keys(self, bias: Value) -> Value:
        bias = super().for_keys(bias)
        stack = self.starts.shape[0], *bias.shape[1:3]
        columns = apply("Expand", apply("Min", self.keys_at(), _number(self.total - 1)), shape=(*stack, 1))
        return apply("GatherElements", apply("Expand", bias, shape=(*stack, 1)), columns, axis=3)


def _assume_unpadded(last: Value, total: Size) -> bool:
    """Whether to take it that there is one sequence, with no padding. If only data can tell, a kernel checks it."""
    known = facts.current()
    if not facts.assume(sizes.equal(last.shape[0], 1)):
        return False
    if last.data is not None:
        return facts.assume(sizes.equal(last.data.item(), total - 1))
    return not known.general and UNUSUAL_DATA not in known.example


def arrangement(
    tokens: Size, held: Size, total: Size, last: Value, counts: Value | None = None, window: int = 0, grows: bool = True
) -> Appending:
    """`counts` say how many of the new tokens are real. Without them, only a first prompt may be padded at its end."""
    is_prompt = sizes.equal(total, tokens)
    fits = sizes.at_least(total, 1 if window else tokens)
    facts.require(fits, "a total length of {} cannot include {} new tokens", total, tokens)
    may_append = grows and not (counts or window) and (held == 0 or _assume_unpadded(last, total))
    if may_append and facts.assume(sizes.equal(total, held + tokens)):
        blame = "" if held == 0 else UNUSUAL_DATA
        return Appending(tokens, held, total, _between(last, sizes.select(is_prompt, 0, total - 1), total, blame))
    if counts:
        last = _between(last, 0, total)
        starts = apply("Sub", apply("Add", last, 1), _between(reshape(counts, *last.shape), 0, tokens + 1))
        starts = _between(starts, 0, (total if window else held) + 1)
    else:
        end = total if window else sizes.minimum(total, held + tokens)
        last = _between(last, sizes.select(sizes.at_least(tokens, total), 0, tokens - 1), end)
        starts = apply("Max", apply("Sub", last, _number(tokens - 1)), 0)
    if not window:
        return Placing(tokens, held, total, last, starts)
    facts.require(sizes.at_least(held, window), "a cache of {} tokens cannot hold a window of {}", held, window)
    return Sliding(tokens, held, total, last, starts, window)


def _per_head(scale: Value, x: Value) -> Value:
    return reshape(scale) if sizes.product(scale.shape) == 1 else reshape(scale, x.shape[1], 1, x.shape[3])


def to_codes(x: Value, scale: Value, bits: int) -> Value:
    """Signed bytes, or else two codes of 4 bits in each byte: the first one low, and each 8 above its value."""
    if bits not in (4, 8):
        raise ModelError("its kv_cache_bit_width must be 4 or 8")
    scale, top = _per_head(scale, x), 2 ** (bits - 1)
    steps = apply("Where", apply("Equal", scale, 0), 0, apply("Div", cast(x, FLOAT32), scale))
    codes = apply("Clip", apply("Round", steps), -top, top - 1)
    if bits == 8:
        return cast(codes, INT8)
    facts.require(sizes.equal(x.shape[3] % 2, 0), "a head of size {} cannot be packed in pairs", x.shape[3])
    low, high = (narrow(apply("Add", codes, top), 3, n, x.shape[3] // 2, 2) for n in (0, 1))
    return cast(apply("Add", low, apply("Mul", high, 16)), UINT8)


def from_codes(codes: Value, scale: Value, bits: int) -> Value:
    if bits == 4:
        pairs = reshape(codes, *codes.shape, 1)
        halves = apply("Concat", apply("BitwiseAnd", pairs, 15), apply("BitShift", pairs, 4, direction="RIGHT"), axis=4)
        codes = apply("Sub", cast(reshape(halves, *codes.shape[:3], 2 * codes.shape[3]), FLOAT32), 8)
    return apply("Mul", cast(codes, FLOAT32), _per_head(scale, codes))
