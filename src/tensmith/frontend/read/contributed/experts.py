"""A mixture of experts. Tokens are sorted by expert, so an expert's weights are read once, and only if needed."""

import math
from collections.abc import Callable
from itertools import pairwise

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import biased, silu
from tensmith.frontend.read.operators.attention import positions
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT64
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, matrix_transpose, narrow, reshape
from tensmith.ops.folding import SHAPE_ELEMENTS_LIMIT
from tensmith.ops.tensor import NotNative

# Of some rows, a layer's number from 0 to 2, and an expert's: their product with its weights.
Product = Callable[[Value, int, int], Value]

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": lambda x: apply("Relu", x),
    "relu2": lambda x: apply("Pow", apply("Relu", x), 2),
    "gelu": lambda x: apply("Gelu", x, approximate="tanh"),
    "silu": silu,
}


def _best(scores: Value, count: int) -> Value:
    """Each row's `count` best columns, best first. No two are the same, whatever ties or NaNs it has."""
    tokens, experts = scores.shape
    scores = apply("Where", apply("IsNaN", scores), -math.inf, scores)
    own, other = reshape(scores, tokens, experts, 1), reshape(scores, tokens, 1, experts)
    is_later = apply("Greater", positions(experts), reshape(positions(experts), experts, 1))
    ahead = apply("Or", apply("Greater", other, own), apply("And", apply("Equal", other, own), is_later))
    ranks = reshape(apply("ReduceSum", cast(ahead, INT64), axes=(2,)), tokens, 1, experts)
    return apply("ArgMax", cast(apply("Equal", ranks, reshape(positions(count), count, 1)), INT64), axis=2, keepdims=0)


def _sorted(scope: Scope, picks: Value, experts: int) -> tuple[Value, list[Size]]:
    """The place of each pick once they are in the order of their experts, and where each expert's picks end."""
    (count,) = picks.shape
    chosen = cast(apply("Equal", reshape(positions(experts), experts, 1), picks), INT64)
    earlier = reshape(apply("CumSum", reshape(chosen, experts * count), axis=0, exclusive=1), experts, count)
    places = reshape(apply("GatherElements", earlier, reshape(picks, 1, count)), count)
    totals = apply("CumSum", apply("ReduceSum", chosen, axes=(1,), keepdims=0), axis=0)
    step = SHAPE_ELEMENTS_LIMIT
    ends = (n for at in range(0, experts, step) for n in scope.sizes_of(narrow(totals, 0, at, min(step, experts - at))))
    return places, list(ends)


def mixture(
    scope: Scope, x: Value, scores: Value, experts: Size, expert: Callable[[Value, int], Value], k: int, normalized: int
) -> Value:
    """Sends each token to its `k` best experts, and sums their answers by the softmax of the scores."""
    if not isinstance(experts, int) or not 0 < k <= experts or x.rank < 2 or scores.rank != 2:
        raise ModelError(f"it needs a matrix of scores, and a fixed number of experts that is at least k = {k}")
    tokens = facts.same(sizes.product(x.shape[:-1]), scores.shape[0], "the numbers of tokens and of rows of scores")
    facts.same(scores.shape[1], experts, "the numbers of scores and of experts")
    scores, count = cast(scores, FLOAT32), tokens * k
    picks = _best(scores, k)
    if normalized:
        shares = apply("Softmax", apply("GatherElements", scores, picks, axis=1))
    else:
        shares = apply("GatherElements", apply("Softmax", scores), picks, axis=1)
    places, ends = _sorted(scope, reshape(picks, count), experts)
    blank = apply("Expand", constant(0, INT64), shape=(count,))
    senders = apply("ScatterElements", blank, places, apply("Div", positions(count), k))
    rows, answers = reshape(x, tokens, x.shape[-1]), []
    for number, (start, end) in enumerate(pairwise([0, *ends])):
        in_order = sizes.all_of(sizes.at_least(end, start), sizes.at_least(count, end))
        facts.require(in_order, "an expert cannot take tokens {} to {}", start, end)
        own = apply("Gather", rows, narrow(senders, 0, start, sizes.maximum(end - start, 0)))
        answers.append(expert(own, number))
    returned = apply("Gather", apply("Concat", *answers, axis=0), reshape(places, tokens, k))
    weighted = apply("Mul", returned, reshape(cast(shares, x.dtype), tokens, k, 1))
    return reshape(apply("ReduceSum", weighted, axes=(1,), keepdims=0), *x.shape)


def feed_forward(
    scope: Scope,
    product: Product,
    biases: tuple[Value | None, ...],
    has_third: bool,
    activation_type: str,
    swiglu_fusion: int,
    alpha: float,
    beta: float,
    limit: float,
    limit_after: int,
) -> Callable[[Value, int], Value]:
    """One expert, as a function of its rows and its number. The third layer, if any, multiplies the first."""
    is_gated = activation_type in ("swiglu", "geglu")
    if not is_gated and activation_type not in _ACTIVATIONS:
        raise NotNative(f"Tensmith lacks its activation {quoted(activation_type)}")

    def layer(x: Value, which: int, number: int) -> Value:
        bias = biases[which]
        return biased(scope, product(x, which, number), bias and narrow(bias, 0, number, 1))

    def gated(gate: Value, linear: Value) -> Value:
        if activation_type == "geglu":
            return apply("Mul", _ACTIVATIONS["gelu"](gate), linear)
        gate = gate if limit_after else apply("Min", gate, limit)
        gate = apply("Mul", gate, apply("Sigmoid", apply("Mul", gate, alpha)))
        linear = apply("Add", apply("Clip", linear, -limit, limit), beta)
        return apply("Mul", apply("Min", gate, limit) if limit_after else gate, linear)

    def expert(x: Value, number: int) -> Value:
        first = layer(x, 0, number)
        half = first.shape[1] // 2
        if not is_gated:
            hidden = _ACTIVATIONS[activation_type](first)
            hidden = apply("Mul", hidden, layer(x, 2, number)) if has_third else hidden
        elif has_third:
            hidden = gated(first, layer(x, 2, number))
        elif swiglu_fusion == 2:
            hidden = gated(narrow(first, 1, 0, half), narrow(first, 1, half, half))
        else:
            hidden = gated(narrow(first, 1, 0, half, 2), narrow(first, 1, 1, half, 2))
        return layer(hidden, 1, number)

    return expert


@contributed("MoE")
def mixture_of_experts(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    scope: Scope,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,  # It has no effect in ONNX Runtime on the CPU.
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    weights = [w for w in (fc1_weights, fc2_weights, fc3_weights) if w]
    if any(w.rank != 3 for w in weights):
        raise ModelError("its weights must be (experts, outputs, inputs)")
    for stack in filter(None, (*weights, fc1_bias, fc2_bias, fc3_bias)):
        facts.same(stack.shape[0], fc1_weights.shape[0], "the numbers of experts in its weights")

    def product(rows: Value, which: int, number: int) -> Value:
        own = reshape(narrow(weights[which], 0, number, 1), *weights[which].shape[1:])
        return apply("MatMul", rows, matrix_transpose(own))

    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    expert = feed_forward(scope, product, (fc1_bias, fc2_bias, fc3_bias), bool(fc3_weights), activation_type, *gating)
    return mixture(scope, x, router_probs, fc1_weights.shape[0], expert, k, normalize_routing_weights)
