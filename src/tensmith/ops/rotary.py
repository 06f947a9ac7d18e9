"""Rotary position embedding."""

from tensmith.errors import ModelError
from tensmith.graph import facts, sizes
from tensmith.graph.expr import Expr, of_size, when
from tensmith.graph.nodes import Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import apply, reshape
from tensmith.ops.registry import Kind, composite, operator
from tensmith.ops.tensor import Tensor


@operator("Rotate", Kind.MAPPED)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, pairs: Size, interleaved: int) -> Tensor:
    """Turns the first `pairs` pairs along the last axis of `x`, and keeps what follows them."""
    facts.require(sizes.at_least(x.shape[-1], 2 * pairs), "a head of size {} has no {} pairs", x.shape[-1], pairs)
    cosines, sines = (angles.stretched_to((*x.shape[:-1], pairs)) for angles in (cos, sin))

    def at(*i: Size) -> Expr:
        *row, column = i

        # Spelled without a choice, so that a loop over the two halves, or the two of a pair, needs no masks.
        pair, second = (column // 2, column % 2) if interleaved else (column % pairs, column // pairs)
        partner = 2 * pair + 1 - second if interleaved else pair + (1 - second) * pairs
        across = x[(*row, partner)].widened() * sines[(*row, pair)].widened()
        along = x[i].widened() * cosines[(*row, pair)].widened()
        turned = (along + across * of_size(2 * second - 1, along.dtype)).to(x.dtype)
        return when(sizes.less(column, 2 * pairs), turned, x[i])

    return Tensor(x.shape, x.dtype, at)


@composite("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: Size = 0,
) -> Value:
    cos, sin = (c if position_ids is None else apply("Gather", c, position_ids) for c in (cos_cache, sin_cache))
    if (
        (x.rank != 4 and (x.rank != 3 or num_heads < 1))
        or (cos.rank, sin.rank) != (3, 3)
        or sizes.less(rotary_embedding_dim, 0) == 1
    ):
        raise ModelError("it needs a batch, a sequence and heads, and one row of angles for each token")
    if not x.dtype == cos.dtype == sin.dtype:
        raise ModelError(f"it cannot turn {x.dtype} by angles of {cos.dtype} and {sin.dtype}")
    heads = x if x.rank == 4 else reshape(x, *x.shape[:2], num_heads, x.shape[2] // num_heads)
    head_axis = 1 if x.rank == 4 else 2
    cos, sin = (reshape(v, *v.shape[:head_axis], 1, *v.shape[head_axis:]) for v in (cos, sin))
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    return reshape(apply("Rotate", heads, cos, sin, pairs=pairs, interleaved=interleaved), *x.shape)
