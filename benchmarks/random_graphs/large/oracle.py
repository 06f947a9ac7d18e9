"""Evaluates a graph in float64, with what the promises allow for each element. It uses nothing of Tensmith's."""

import itertools
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

TOLERANCE = 1e-4  # Of the sum of |x||w|.
# For a rounded elementwise result. It is many roundings, since a rewrite may move a product ahead of such a step.
ROUNDING = 1e-5
WHOLE, OVERFLOW = 2**24, 1e36
STEPS = {"Floor": np.floor, "Ceil": np.ceil, "Round": np.round, "Sign": np.sign}


@dataclass(frozen=True)
class Known:
    """Arrays of one shape."""

    value: np.ndarray  # NaN where no number is promised.
    shared: np.ndarray  # A position's errors may be as large as these, as norms over its channels.
    own: np.ndarray  # One element's may be this large. Inputs that meet only zero weights there do not count.
    exact: np.ndarray
    may_be_positive: np.ndarray
    may_be_negative: np.ndarray
    spoiled: np.ndarray  # It must not be finite.

    @staticmethod
    def given(array):
        finite, none = np.isfinite(array), np.zeros(array.shape)
        return Known(np.where(finite, array.astype(float), np.nan), none, none, finite, array > 0, array < 0, ~finite)

    @property
    def parts(self):
        return [getattr(self, field.name) for field in fields(self)]

    @property
    def whole(self):
        return self.exact & (self.value == np.rint(self.value))

    @property
    def range(self):
        error = np.where(self.exact, 0, self.own)
        low, high = self.value - error, self.value + error
        return np.maximum(low, np.where(self.may_be_negative, -np.inf, 0)), np.minimum(
            high, np.where(self.may_be_positive, np.inf, 0)
        )

    def moved(self, move):
        return Known(*map(move, self.parts))


def _rounded(value, shared, own, exact, positive, negative, spoiled, rounding=ROUNDING):
    size = np.abs(value)
    shared, own = shared + rounding * size, own + rounding * size
    # Where float32 may overflow on the way, or an operand is not known, neither is the result.
    value = np.where(size + shared / TOLERANCE < OVERFLOW, value, np.nan)
    return Known(*np.broadcast_arrays(value, shared, own, exact & ~np.isnan(value), positive, negative, spoiled))


def _stays_whole(value, shared):
    """Whether every partial sum is below 2**24, in any order."""
    return np.abs(value) + 2 * shared / TOLERANCE < WHOLE


def _negated(x):
    return replace(x, value=-x.value, may_be_positive=x.may_be_negative, may_be_negative=x.may_be_positive)


def _fits(value, a, b):
    return a.exact & b.exact & (value == value.astype(np.float32))


def _add(a, b, literal=False):
    """If `literal`, a step follows, so the operation must be done as it is written."""
    value, shared = a.value + b.value, a.shared + b.shared
    exact = _fits(value, a, b) & (literal | (shared == 0) | (a.whole & b.whole & _stays_whole(value, shared)))
    signs = a.may_be_positive | b.may_be_positive, a.may_be_negative | b.may_be_negative
    y = _rounded(value, shared, a.own + b.own, exact, *signs, a.spoiled | b.spoiled)
    # The difference of two given numbers has its true sign.
    sure = shared == 0
    return replace(
        y, may_be_positive=np.where(sure, value > 0, signs[0]), may_be_negative=np.where(sure, value < 0, signs[1])
    )


def _multiply(a, b, literal=False, divides=False):
    """A divisor is a constant."""
    value, factor = (a.value / b.value, 1 / np.abs(b.value)) if divides else (a.value * b.value, np.abs(b.value))
    shared, own = (ea * factor + eb * (np.abs(a.value) + ea) for ea, eb in ((a.shared, b.shared), (a.own, b.own)))
    exact = _fits(value, a, b) & (literal | (a.whole & b.whole & _stays_whole(value, shared) & (not divides)))
    positive = (a.may_be_positive & b.may_be_positive) | (a.may_be_negative & b.may_be_negative)
    negative = (a.may_be_positive & b.may_be_negative) | (a.may_be_negative & b.may_be_positive)
    return _rounded(value, shared, own, exact, positive, negative & (a is not b), a.spoiled | b.spoiled)


def _layer(x, w, product, bias=None):
    """`w` has its columns last. `product` multiplies arrays like `x` by those like `w`, with the channels last."""
    size, meets, others = np.abs(w), (w != 0).astype(float), tuple(range(w.ndim - 1))
    bias = np.zeros(w.shape[-1]) if bias is None else bias.value
    allowed = TOLERANCE * np.abs(x.value)
    terms = product(allowed + x.shared, size)
    value, shared = product(x.value, w) + bias, terms + TOLERANCE * np.abs(bias)
    # An input counts with the norm of all of its weights, but only for the outputs that it meets.
    own = product(allowed, meets * np.linalg.norm(w, axis=-1, keepdims=True)) + TOLERANCE * np.linalg.norm(bias)
    own += product(x.own, size) if x.own.any() else 0

    def meeting(marked, columns=True):
        """In these columns, whether any marked input meets a weight. The others count as met."""
        if not np.any(columns):
            return np.ones(value.shape, bool)
        return (
            product(marked.astype(float), meets) > 0 if marked.any() else np.zeros(value.shape, bool)
        ) | ~np.asarray(columns)

    is_whole = (w == np.rint(w)).all(others) & (bias == np.rint(bias))
    exact = (terms == 0) | (~meeting(~x.whole, is_whole) & (shared / TOLERANCE < WHOLE))
    up, down = (w >= 0).all(others), (w <= 0).all(others)
    above, below = meeting(x.may_be_positive, up | down), meeting(x.may_be_negative, up | down)
    signs = np.where(up, above, below) | (bias > 0), np.where(up, below, above) | (bias < 0)
    return _rounded(value, shared, own, exact, *signs, meeting(x.spoiled), rounding=0)


def _gemm(x, w, c=None, transB=0, alpha=1.0):
    matrix = w.value.T if transB else w.value
    if alpha == 1:
        return _layer(x, matrix, np.matmul, c)
    y = _multiply(_layer(x, matrix, np.matmul), Known.given(np.array(alpha)))
    return y if c is None else _add(y, c)


def _conv(x, w, bias=None, *, pads, strides, dilations, group):
    """There is one group, or one for each channel."""
    kernel = w.value.shape[2:]

    def product(array, weights):
        padded = np.pad(np.moveaxis(array, 1, -1), [(0, 0), *zip(pads, pads[len(kernel) :], strict=False), (0, 0)])
        each = zip(kernel, strides, dilations, padded.shape[1:], strict=False)
        cuts = [[slice(t * gap, n - (taps - 1 - t) * gap, s) for t in range(taps)] for taps, s, gap, n in each]
        windows = zip(itertools.product(*cuts), weights, strict=True)
        return sum(padded[:, *cut] @ tap if group == 1 else padded[:, *cut] * tap for cut, tap in windows)

    by_tap = np.ascontiguousarray(w.value.reshape(*w.value.shape[:2], -1).T)
    return _layer(x, by_tap, product, bias).moved(lambda part: np.moveaxis(part, -1, 1))


def _reduce(x, axes=None, *, keepdims=1, is_mean):
    along = {"axis": tuple(map(int, axes.value)), "keepdims": bool(keepdims)}
    total = partial(np.mean if is_mean else np.sum, **along)
    value, size = total(x.value), TOLERANCE * total(np.abs(x.value))
    shared = total(x.shared) + size
    exact = x.whole.all(**along) & (shared / TOLERANCE < WHOLE) & (not is_mean)
    flags = (part.any(**along) for part in (x.may_be_positive, x.may_be_negative, x.spoiled))
    return _rounded(value, shared, total(x.own) + size, exact, *flags)


def _batch_norm(x, scale, bias, mean, variance):
    """The operator does not say that it takes its difference first."""
    each = (-1, *[1] * (x.value.ndim - 2))
    factor = (scale.value / np.sqrt(variance.value + np.float32(1e-5))).reshape(each)
    factor, bias, mean = (Known.given(c.reshape(each)) for c in (factor, bias.value, -mean.value))
    y = _add(_add(_multiply(x, factor), _multiply(mean, factor)), bias)
    return replace(y, exact=np.zeros_like(y.exact))


def _relu(x):
    none = np.zeros_like(x.exact)
    return replace(x, value=np.maximum(x.value, 0), may_be_negative=none, spoiled=none)


def _monotone(function, x, is_step=True):
    value, (low, high) = function(x.value), map(function, x.range)
    error = np.maximum(np.abs(high - value), np.abs(value - low))
    value = np.where(np.isnan(x.value + x.own), np.nan, value)
    signs = np.maximum(low, high) > 0, np.minimum(low, high) < 0
    exact, none = (error == 0) & is_step, np.zeros_like(x.exact)
    return _rounded(value, error, error, exact, *signs, none, rounding=0 if is_step else ROUNDING)


def _cast(x, to):
    if helper.tensor_dtype_to_np_dtype(to).kind == "f":
        return x
    return _monotone(lambda v: np.where(np.abs(v) < 2**31, np.trunc(v), np.nan), x)


def _slice(x, starts, ends, axes):
    cut = (*[slice(None)] * int(axes.value[0]), slice(int(starts.value[0]), int(ends.value[0])))
    return x.moved(lambda part: part[cut])


def _pad(x, pads):
    widths = pads.value.astype(int).reshape(2, -1).T
    return replace(x.moved(lambda part: np.pad(part, widths)), exact=np.pad(x.exact, widths, constant_values=True))


def _repeat(x, _, scales, **__):
    for axis, times in enumerate(scales.value):
        x = x.moved(partial(np.repeat, repeats=int(times), axis=axis))
    return x


def _operators(literal):
    return {
        "Add": partial(_add, literal=literal),
        "Sub": lambda a, b: _add(a, _negated(b), literal),
        "Mul": partial(_multiply, literal=literal),
        "Div": partial(_multiply, literal=literal, divides=True),
        "MatMul": _gemm,
        "Gemm": _gemm,
        "Conv": _conv,
        "ReduceMean": partial(_reduce, is_mean=True),
        "ReduceSum": partial(_reduce, is_mean=False),
        "BatchNormalization": _batch_norm,
        "Relu": _relu,
        "Sqrt": partial(_monotone, np.sqrt, is_step=False),
        "Cast": _cast,
        "Greater": lambda x, c: _monotone(lambda v: (v > c.value) * 1.0, x),
        "GreaterOrEqual": lambda x, c: _monotone(lambda v: (v >= c.value) * 1.0, x),
        "Slice": _slice,
        "Pad": _pad,
        "Resize": _repeat,
        "Unsqueeze": lambda x, axes: x.moved(lambda part: np.expand_dims(part, int(axes.value[0]))),
        "Concat": lambda *xs, axis: Known(*(np.concatenate(p, axis) for p in zip(*(x.parts for x in xs), strict=True))),
    } | {name: partial(_monotone, function) for name, function in STEPS.items()}


class Oracle:
    """For a graph with one output, in opset 18."""

    def __init__(self, model):
        self.graph = model.graph
        ends_in_step = self.graph.node[-1].op_type in {*STEPS, "Cast", "Greater", "GreaterOrEqual"}
        self._operators = _operators(literal=ends_in_step)
        self._constants = {tensor.name: Known.given(numpy_helper.to_array(tensor)) for tensor in self.graph.initializer}

    @np.errstate(all="ignore")
    def ask(self, feeds) -> Known:
        values = self._constants | {name: Known.given(x) for name, x in feeds.items()}
        for node in self.graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            values[node.output[0]] = self._operators[node.op_type](*map(values.get, node.input), **attributes)
        return values[self.graph.output[0].name]
