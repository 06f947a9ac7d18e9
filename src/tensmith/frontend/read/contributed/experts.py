"""A mixture of experts. Tokens are sorted by expert, so an expert's weights are read once, and only if needed."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import biased, silu
from tensmith.frontend.read.contributed.blockwise import matmul_n_bits
from tensmith.frontend.read.operators.attention import positions
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, INT64
from tensmith.graph.nodes import Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, matrix_transpose, narrow, reshape
from tensmith.ops.compressed import unpack_codes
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


def _own(stack: Value, number: int) -> Value:
    facts.require(sizes.less(number, stack.shape[0]), "some of its weights are for only {} experts", stack.shape[0])
    return reshape(narrow(stack, 0, number, 1), *stack.shape[1:])


def _best(scope: Scope, scores: Value, count: int) -> Value:
    """Each row's `count` best columns. Of two equal ones ONNX Runtime takes the later, and TopK the earlier."""
    last = scores.shape[1] - 1
    operands = narrow(scores, 1, last, last + 1, -1), constant([count], INT64)
    return apply("Sub", size_constant([last], (), INT64), scope.standard_outputs("TopK", operands, 2, {})[1])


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


def _mixture(
    scope: Scope,
    x: Value,
    scores: Value,
    experts: Size,
    expert: Callable[[Value, int], Value],
    k: int,
    normalized: int,
    weights: Value | None = None,
) -> Value:
    """Sends each token to its `k` best experts, and sums their answers by `weights` or the scores' softmax."""
    if not isinstance(experts, int) or not 0 < k <= experts or x.rank < 2 or scores.rank != 2:
        raise ModelError(f"it needs a matrix of scores, and a fixed number of experts that is at least k = {k}")
    tokens = facts.same(sizes.product(x.shape[:-1]), scores.shape[0], "the numbers of tokens and of rows of scores")
    facts.same(scores.shape[1], experts, "the numbers of scores and of experts")
    scores, count = cast(scores, FLOAT32), tokens * k
    picks = _best(scope, scores, k)
    if weights:
        shares = apply("GatherElements", cast(weights, FLOAT32), picks, axis=1)
        total = apply("ReduceSum", shares, axes=(1,))
        shares = apply("Where", apply("Equal", total, 0), 0, apply("Div", shares, total)) if normalized else shares
    elif normalized:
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


def _feed_forward(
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
        return biased(scope, product(x, which, number), bias and _own(bias, number))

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

    def product(rows: Value, which: int, number: int) -> Value:
        return apply("MatMul", rows, matrix_transpose(_own(weights[which], number)))

    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    expert = _feed_forward(scope, product, (fc1_bias, fc2_bias, fc3_bias), bool(fc3_weights), activation_type, *gating)
    return _mixture(scope, x, router_probs, fc1_weights.shape[0], expert, k, normalize_routing_weights)


@contributed("QMoE")
def quantized_experts(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *for_small_floats: Value | None,
    scope: Scope,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # The shapes of the scales tell it.
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    if quant_type != "int" or weights_prepacked == 1 or any(for_small_floats):
        raise NotNative("its weights are laid out for CUDA; build the model with -e cpu")
    layers = [
        (fc1_weights, fc1_scales, fc1_zero_points, fc1_expert_weight_bits or expert_weight_bits),
        (fc2_weights, fc2_scales, fc2_zero_points, fc2_expert_weight_bits or expert_weight_bits),
        (fc3_weights, fc3_scales, fc3_zero_points, fc3_expert_weight_bits or expert_weight_bits),
    ]

    def product(rows: Value, which: int, number: int) -> Value:
        (codes, scales, zeros, bits), depth = layers[which], rows.shape[1]
        if not (codes and scales and codes.rank == 3 and scales.rank in (2, 3)):
            raise ModelError("its weights must be (experts, outputs, bytes), with scales for each output")
        outputs, blocks = codes.shape[1], sizes.product(scales.shape[2:])
        if not (isinstance(depth, int) and isinstance(outputs, int) and isinstance(blocks, int)):
            raise NotNative("the widths of its layers are known only at run time")
        zeros = zeros and _own(zeros, number)
        if zeros and zeros.rank == 1:  # With one block to a row, they are packed across the rows.
            if zeros.array is None:
                raise NotNative("its zero points must be constants")
            zeros = constant(unpack_codes(zeros.array, 0, outputs, bits))
        shape: dict[str, Any] = {"K": depth, "N": outputs, "block_size": depth // blocks, "bits": bits}
        return matmul_n_bits(
            rows, _own(codes, number), _own(scales, number), zeros, accuracy_level=accuracy_level, **shape
        )

    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    expert = _feed_forward(scope, product, (fc1_bias, fc2_bias, fc3_bias), bool(fc3_weights), activation_type, *gating)
    return _mixture(scope, x, router_probs, fc1_weights.shape[0], expert, k, normalize_routing_weights, router_weights)
