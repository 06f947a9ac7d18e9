"""The Gelu family, gates, and the activations that fused layers name."""

from tensmith.errors import ModelError, quoted
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32
from tensmith.graph.nodes import Value
from tensmith.ops.build import apply, cast, narrow, reshape
from tensmith.ops.registry import OPERATORS, Kind
from tensmith.ops.tensor import NotNative


def biased(scope: Scope, x: Value, bias: Value | None) -> Value:
    return scope.standard("Add", x, bias) if bias else x


def silu(x: Value) -> Value:
    return apply("Mul", x, apply("Sigmoid", x))


def activated(scope: Scope, x: Value, activation: str, *parameters: float | None) -> Value:
    """The parameters are Clip's bounds, or else the activation's attributes in order. None leaves the default."""
    if not activation:
        return x
    if activation == "Clip":
        return scope.standard("Clip", x, *parameters[:2])
    if activation in ("ScaledTanh", "ParametricSoftplus"):
        alpha, beta, *_ = (1.0 if p is None else p for p in (*parameters, None, None))
        return scaled_curve(x, scope=scope, op=activation, alpha=alpha, beta=beta)
    operator = OPERATORS.get(activation)
    if not operator or operator.kind is not Kind.ELEMENTWISE or len(operator.parameters) != 1 + len(operator.defaults):
        raise NotNative(f"Tensmith lacks its activation {quoted(activation)}")
    names = [name for name in ("alpha", "beta", "gamma") if name in operator.defaults]
    if len(parameters) == 3:  # A product has an attribute for each name, whichever are used.
        parameters = tuple(p for name, p in zip(("alpha", "beta", "gamma"), parameters, strict=True) if name in names)
    return scope.standard(activation, x, **dict(zip(names, parameters, strict=False)))


@contributed("Gelu", "BiasGelu", "FastGelu", any_type=True)
def gelu(x: Value, bias: Value | None = None, *, scope: Scope, op: str) -> Value:
    return scope.standard("Gelu", biased(scope, x, bias), approximate="tanh" if op == "FastGelu" else "none")


@contributed("QuickGelu", any_type=True)
def quick_gelu(x: Value, *, scope: Scope, alpha: float = 1.702) -> Value:
    return scope.standard("Mul", x, scope.standard("Sigmoid", x if alpha == 1 else scope.standard("Mul", x, alpha)))


@contributed("ScaledTanh", "ParametricSoftplus", domain="", any_type=True)
def scaled_curve(x: Value, *, scope: Scope, op: str, alpha: float, beta: float) -> Value:
    curve = "Tanh" if op == "ScaledTanh" else "Softplus"
    return scope.standard("Mul", scope.standard(curve, scope.standard("Mul", x, beta)), alpha)


@contributed("ScaledSiLU")
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return silu(apply("Mul", x, cast(reshape(scale), x.dtype) if scale else alpha))


@contributed("BiasAdd", any_type=True)
def bias_add(x: Value, bias: Value, skip: Value, *, scope: Scope) -> Value:
    return biased(scope, biased(scope, x, bias), skip)


@contributed("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    x = apply("Add", x, bias)
    facts.require(sizes.equal(x.shape[-1] % 2, 0), "a width of {} cannot be halved", x.shape[-1])
    half = x.shape[-1] // 2
    return apply("Mul", narrow(x, -1, 0, half), apply("Gelu", narrow(x, -1, half, half)))


@contributed("BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """The axes from `axis` on count as one. The attribute only repeats what the shapes say."""
    if not -x.rank <= axis < x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    rows = reshape(apply("Add", x, bias), *x.shape[:axis], sizes.product(x.shape[axis:]))
    return reshape(apply("Softmax", rows), *x.shape)


@contributed("GatedAdd")
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None, *, scope: Scope) -> Value:
    if gate_weight:
        gate = apply("Sigmoid", scope.standard("MatMul", gate, gate_weight))
    return apply("Add", x, apply("Mul", y, gate))


def decay_rate(x: Value, bias: Value | None, scale: Value) -> Value:
    x = cast(x, FLOAT32)
    return apply("Mul", apply("Softplus", apply("Add", x, bias) if bias else x), scale)


@contributed("LinearAttentionGate")
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value | None]:
    return [cast(decay_rate(a, dt_bias, decay_scale), a.dtype), b and apply("Sigmoid", b)]
