"""Where a change of rounding could show: which values may be exact, and which decide a step such as Floor.

Each answer is found once and kept through edits, so that the search stays linear.
"""

from collections.abc import Iterable
from enum import IntEnum
from weakref import WeakKeyDictionary, WeakSet

from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Graph, Node, Value, ancestors
from tensmith.ops.registry import OPERATORS
from tensmith.rewrite.constants import DEFERRED, is_constant
from tensmith.rewrite.weights import PRODUCTS, constant_weights, has_whole_weights

NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization")
# Besides whatever makes integers or booleans of floats, these jump where their operand crosses a threshold.
_STEPS = {"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink", "OneHot"}
# These do make integers or booleans, but the last digit does not decide them, or a level more or less is expected.
_TOLERANT = {"IsNaN", "IsInf", "QuantizeLinear", "DynamicQuantizeLinear"}
# No exact value comes out of these, and so none that goes in matters.
_MIXING = {*NORMS, "LSTM", "GRU", "RNN"}
_IRRATIONAL = {"Exp", "Log", "Erf", "Sin", "Cos", "Tanh", "Sigmoid", "Softplus", "Gelu", "Swish", "Mish"}
_IRRATIONAL |= {"Softmax", "LogSoftmax"}


def _mixes(node: Node) -> bool:
    """Whether the node rounds whatever it is given, as a layer with trained weights does."""
    if node.op in PRODUCTS and node.operands[1].op in ("DequantizeLinear", "UnpackWeights"):
        return True
    return node.op in _MIXING or (constant_weights(node) is not None and not has_whole_weights(node.outputs[0]))


def _is_float(value: Value) -> bool:
    """Or may hold floats, as a sequence does."""
    return value.type.dtype is None or value.type.dtype in FLOATS


class Steps:
    """The values that reach a step, by way of anything but a layer that rounds them anyway."""

    def __init__(self, nodes: Iterable[Node], decisive: Iterable[Value] = ()) -> None:
        """`decisive` values reach a step outside these nodes."""
        self._ahead: WeakSet[Value] = WeakSet()
        self._mark(decisive)
        for node in nodes:
            self.note(node, node.operands)

    def __contains__(self, value: Value) -> bool:
        return value in self._ahead

    def note(self, node: Node, operands: Iterable[Value]) -> None:
        """The node has come to read these."""
        if is_step(node) or (any(v in self._ahead for v in node.outputs) and not _mixes(node)):
            self._mark(operands)

    def follow_bodies_of(self, node: Node) -> bool:
        """Whether what its bodies give may reach a step: after the node, or in the next round of a loop."""
        return any(v in self._ahead for v in node.outputs) or (node.op != "If" and is_step(node))

    def _mark(self, values: Iterable[Value]) -> None:
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if value not in self._ahead and _is_float(value):
                self._ahead.add(value)
                waiting += value.node.operands if value.node and not _mixes(value.node) else ()


_HAS_STEP: WeakKeyDictionary[Graph, bool] = WeakKeyDictionary()


def _inputs_reach_a_step(body: Graph) -> bool:
    if body not in _HAS_STEP:
        steps = Steps(body.nodes)
        _HAS_STEP[body] = any(value in steps for value in body.inputs)
    return _HAS_STEP[body]


def is_step(node: Node) -> bool:
    """Whether the last digit of an operand may change a result by far more."""
    if node.op not in OPERATORS:  # Of a fallback nothing is known, and TopK, NonZero and trees are among them.
        if node.attrs.get("smooth"):
            return False
        bodies = node.bodies.values()
        return any(map(_inputs_reach_a_step, bodies)) if bodies else node.op not in (DEFERRED, "Roots")
    if node.op in _TOLERANT or (node.op == "Equal" and node.inputs[0] is node.inputs[1]):  # That is a test for NaN.
        return False
    return node.op in _STEPS or not all(map(_is_float, node.outputs))


class _Level(IntEnum):
    EXACT = 0  # Or it may be.
    ROUNDED_OR_ZERO = 1  # As after a ReLU or a mask. An exact value to which this is added may stay exact.
    ROUNDED = 2


class Rounded:
    """The values that already carry a rounding error in proportion to their size.

    Inputs and constants do not. Nor need their views, casts, sums and products, which may be of whole numbers.
    """

    def __init__(self) -> None:
        self._levels: WeakKeyDictionary[Value, _Level] = WeakKeyDictionary()

    def __call__(self, value: Value) -> bool:
        for node in ancestors([value], stop=self):
            self._levels.update(dict.fromkeys(node.outputs, self._level_after(node)))
        return self._level(value) > _Level.EXACT

    def __contains__(self, value: object) -> bool:
        """Whether its level is known without a look at its operands."""
        assert isinstance(value, Value)
        if value not in self._levels and (node := value.node):
            if node.op not in OPERATORS or is_step(node) or not _is_float(value):
                self._levels[value] = _Level.EXACT
            elif node.op in _IRRATIONAL or _mixes(node):
                self._levels[value] = _Level.ROUNDED
        return value in self._levels

    def _level(self, value: Value) -> _Level:
        return self._levels.get(value, _Level.EXACT)

    def _level_after(self, node: Node) -> _Level:
        data = [v for v in node.operands if _is_float(v)] or list(node.operands)
        levels = [self._level(v) for v in data] or [_Level.EXACT]
        if node.op in ("Add", "Sub"):
            return _Level.ROUNDED if _Level.ROUNDED in levels else min(levels)
        if node.op in ("Mul", "Div", "Pow", *PRODUCTS):
            factors = [self._level(v) for v in data if not (is_constant(v) and (v.array is None or v.array.all()))]
            return max(min(factors, default=_Level.EXACT), min(max(levels), _Level.ROUNDED_OR_ZERO))
        if node.op in ("Relu", "Clip", "Pad", "Trilu", "HardSwish", "HardSigmoid"):
            return min(levels[0], _Level.ROUNDED_OR_ZERO)
        if node.op == "FusedAttention":
            return levels[2]
        return levels[0] if node.op in ("Resize", "PRelu") else min(levels)  # It may choose any of its operands.
