"""The layers that carry a state in place of a cache: linear attention, and the causal convolution before it."""

from collections.abc import Sequence

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.activations import decay_rate, silu
from tensmith.frontend.read.contributed.norms import channels_first, channels_to_last
from tensmith.frontend.read.procedures import procedure
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from tensmith.graph.nodes import Type, Value, constant, size_constant
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, cast, matrix_transpose, narrow, reshape
from tensmith.ops.tensor import NotNative

_LONGEST_WINDOW = 8


def _newest(states: Value | None, window: int) -> Value | None:
    """With a window, the states after each of the last tokens are stacked along a first axis."""
    if not 0 <= window <= _LONGEST_WINDOW:
        raise ModelError(f"its state_window must be from 0 to {_LONGEST_WINDOW}")
    if not (states and window):
        return states
    facts.same(states.shape[0], window, "the numbers of past states given and needed")
    return reshape(narrow(states, 0, window - 1, 1), *states.shape[1:])


def _stacked(states: Sequence[Value], tokens: Size) -> Value:
    """A place that no token of this call belongs to holds zeros."""
    is_filled = (size_constant([sizes.at_least(tokens, len(states) - n)], (), BOOL) for n in range(len(states)))
    kept = (apply("Where", filled, state, 0) for filled, state in zip(is_filled, states, strict=True))
    return apply("Concat", *(reshape(state, 1, *state.shape) for state in kept), axis=0)


@contributed("CausalConvWithState")
def causal_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    scope: Scope,
    ndim: int = 1,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> list[Value]:
    if ndim != 1:
        raise NotNative("Tensmith convolves with a state along one axis only, as ONNX Runtime does")
    if activation not in ("none", "silu", "swish") or weight.rank != 3 or x.rank < 3 or dilation < 1:
        raise ModelError(f"it needs filters of rank 3 and a known activation, and has {quoted(activation)}")

    def inward(v: Value) -> Value:
        return channels_first(reshape(v, *v.shape[:2], sizes.product(v.shape[2:]))) if channels_last else v

    def outward(v: Value) -> Value:
        return reshape(channels_to_last(v), v.shape[0], v.shape[2], *x.shape[2:]) if channels_last else v

    signal, past, reach = inward(x), _newest(past_state, state_window), (weight.shape[2] - 1) * dilation
    facts.require(sizes.at_least(reach, 0), "its filters are empty")
    past = inward(past) if past else apply("Expand", constant(0, x.dtype), shape=(*signal.shape[:2], reach))
    facts.same(past.shape[-1], reach, "the lengths of the state that are given and needed")
    whole, tokens = apply("Concat", past, signal, axis=2), signal.shape[2]
    y = scope.standard("Conv", whole, weight, bias, group=weight.shape[0], dilations=[dilation])
    states = [outward(narrow(whole, 2, sizes.maximum(tokens - back, 0), reach)) for back in range(state_window or 1)]
    return [
        outward(y if activation == "none" else silu(y)),
        _stacked(states[::-1], tokens) if state_window else states[0],
    ]


@contributed("LinearAttention")
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    scope: Scope,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # A hint for the GPU.
    state_window: int = 0,
) -> list[Value]:
    if any(x and x.rank != 3 for x in (query, key, value, decay, beta)) or min(q_num_heads, kv_num_heads) < 1:
        raise ModelError("it takes tensors of (batch, tokens, heads * depth), and at least one head")
    if update_rule not in ("linear", "gated", "delta", "gated_delta"):
        raise ModelError(f"{quoted(update_rule)} is not a rule for updating its state")
    if ("gated" in update_rule and not decay) or ("delta" in update_rule and not beta):
        raise ModelError(f"the rule {quoted(update_rule)} needs an input that is missing, 'decay' or 'beta'")
    (batch, tokens, _), depth = query.shape, query.shape[2] // q_num_heads
    for x in filter(None, (key, value, decay, beta)):
        facts.same(x.shape[0], batch, "the batches of its inputs")
        facts.same(x.shape[1], tokens, "the numbers of tokens in its inputs")
    heads = max(q_num_heads, kv_num_heads)
    operands = [
        _for_heads(query, depth, heads),
        _for_heads(key, depth, kv_num_heads),
        value,
        decay if "gated" in update_rule else None,
        beta if "delta" in update_rule else None,
    ]
    attrs = {"q_num_heads": heads, "kv_num_heads": kv_num_heads, "update_rule": update_rule, "scale": scale}
    state, parts, states = _newest(past_state, state_window), list[Value](), list[Value]()
    start: Size = 0
    for back in reversed(range(state_window or 1)):
        end = sizes.maximum(tokens - back, 0)
        q, k, v, *gates = (x and narrow(x, 1, start, sizes.maximum(end - start, 0)) for x in operands)
        if scope.context.on_device or query.dtype == FLOAT64:
            y, state = scope.standard_outputs("LinearAttention", (q, k, v, state, *gates), 2, attrs)
        else:
            y, state = _by_kernel(scope, [q, k, v, state, *gates], heads, kv_num_heads, scale)
        parts, states, start = [*parts, y], [*states, state], end
    y = apply("Concat", *parts, axis=1) if state_window else parts[0]
    y = reshape(y, batch, tokens, heads * (value.shape[2] // kv_num_heads))
    return [y, _stacked(states, tokens) if state_window else states[0]]


def _by_kernel(scope: Scope, operands: Sequence[Value | None], heads: int, shared: int, scale: float) -> list[Value]:
    """Every shape is made or checked here, because the kernel checks none."""
    query, key, value, past, decay, beta = operands
    assert query and key and value
    (batch, tokens, _), depth, width = query.shape, query.shape[2] // heads, value.shape[2] // shared
    facts.require(sizes.equal(heads % shared, 0), "{} heads cannot share {}", heads, shared)

    def split(x: Value, *last: Size) -> Value:
        return reshape(cast(x, FLOAT32), batch, tokens, *last)

    factor = scale or apply("Reciprocal", apply("Sqrt", cast(size_constant([depth], (), INT64), FLOAT32)))
    shape = batch, shared, depth, width
    state = reshape(cast(past, FLOAT32), *shape) if past else apply("Expand", constant(0, FLOAT32), shape=shape)
    q, k, v = apply("Mul", split(query, heads, depth), factor), split(key, shared, depth), split(value, shared, width)
    if decay:
        decay = apply("Exp", split(decay, shared, decay.shape[2] // shared))
        decay = decay if decay.shape[3] == 1 else reshape(apply("Expand", decay, shape=(depth,)), *k.shape)
    if beta:
        beta = reshape(apply("Expand", split(beta, beta.shape[2]), shape=(shared,)), batch, tokens, shared)
    kinds, work = [Type(FLOAT32, (batch, tokens, heads, width)), state.type], 8 * batch * tokens * heads * depth * width
    y, state = procedure(scope, "LinearAttention", [q, k, v, state, decay, beta], kinds, work, smooth=True)
    return [cast(reshape(y, batch, tokens, heads * width), query.dtype), cast(state, (past or query).dtype)]


def _for_heads(x: Value, depth: Size, heads: int) -> Value:
    """Repeats each of the joined heads of `x`, until there are `heads`."""
    (batch, tokens, width), own = x.shape, x.shape[2] // depth
    facts.require(sizes.equal(heads % own, 0), "{} heads cannot share {}", heads, own)
    if own == heads:
        return x
    spread = apply("Expand", reshape(x, batch, tokens, own, 1, depth), shape=(1, 1, 1, heads // own, 1))
    return reshape(spread, batch, tokens, width * (heads // own))


def _unit_length(x: Value) -> Value:
    return apply("Div", x, apply("Sqrt", apply("Add", apply("ReduceSumSquare", x, axes=(x.rank - 1,)), 1e-12)))


@contributed("GatedDeltaNet")
def gated_delta_net(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    scope: Scope,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> list[Value]:
    """LinearAttention with its heads apart, its state transposed and its gates built in."""
    if cu_seqlens or state_update_capacity:
        raise NotNative("its cu_seqlens and state_update are for serving on a GPU; build the model with -e cpu")
    if gate_activation not in ("none", "softplus", "qwen", "sigmoid", "kda") or beta_activation not in (
        "none",
        "sigmoid",
    ):
        raise NotNative(f"Tensmith lacks its activation {quoted(gate_activation)} or {quoted(beta_activation)}")
    lead = query.shape[:-2] if key else query.shape[:-1]
    if key and value and not initial_state and len(lead) == 2:
        shape = lead[0], *value.shape[-2:], key.shape[-1]
        initial_state = apply("Expand", constant(0, FLOAT32), shape=shape)
    if not initial_state or initial_state.rank != 4:
        raise ModelError("it needs an initial_state of (batch, heads, width, depth)")
    batch, heads, width, depth = initial_state.shape
    tokens = lead[1] if len(lead) == 2 else lead[0] // sizes.maximum(batch, 1)
    if not (key and value):
        half = (query.shape[-1] - heads * width) // 2
        facts.require(sizes.at_least(half, 0), "its packed input is narrower than its {} values", heads * width)
        query, key, value = (narrow(query, -1, n * half, count) for n, count in enumerate((half, half, heads * width)))

    def split(x: Value, last: Size) -> Value:
        return reshape(cast(x, FLOAT32), batch, tokens, sizes.product(x.shape[len(lead) :]) // last, last)

    def joined(x: Value) -> Value:
        return reshape(x, batch, tokens, x.shape[2] * x.shape[3])

    q, k = (_unit_length(split(x, depth)) if qk_l2_norm else split(x, depth) for x in (query, key))
    if decay:
        decay = split(decay, sizes.product(decay.shape[len(lead) :]) // heads)
        if gate_activation != "none":
            if not (a_log and dt_bias):
                raise ModelError("its gate_activation needs the inputs 'a_log' and 'dt_bias'")
            rate, shift = (
                apply("Exp", reshape(a_log, heads, 1)),
                reshape(dt_bias, heads, sizes.product(dt_bias.shape) // heads),
            )
            if gate_activation in ("softplus", "qwen"):
                decay = decay_rate(decay, shift, apply("Neg", rate))
            else:
                decay = apply("Mul", apply("Sigmoid", apply("Mul", apply("Add", decay, shift), rate)), gate_lower_bound)
    if beta:
        beta = apply("Sigmoid", split(beta, 1)) if beta_activation == "sigmoid" else split(beta, 1)
    if not (isinstance(heads, int) and isinstance(shared := q.shape[2], int)):
        raise NotNative("its numbers of heads are known only at run time")
    y, state = linear_attention(
        joined(q),
        joined(k),
        joined(split(value, width)),
        matrix_transpose(initial_state),
        *(x and joined(x) for x in (decay, beta)),
        scope=scope,
        q_num_heads=shared,
        kv_num_heads=heads,
        update_rule=update_rule,
        scale=scale,
    )
    return [reshape(cast(y, query.dtype), *lead, heads, width), matrix_transpose(state)]
