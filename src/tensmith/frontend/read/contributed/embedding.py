"""The first layer of a BERT-like encoder."""

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import contributed
from tensmith.frontend.read.contributed.rotary import rows_at
from tensmith.graph.dtypes import INT32
from tensmith.graph.nodes import Value, constant
from tensmith.ops.build import apply, cast


def token_counts(ids: Value, mask: Value | None) -> Value:
    """How many tokens of each sequence are not padding. Without a mask, ONNX Runtime gives zeros."""
    if mask is None:
        return apply("Expand", constant(0, INT32), shape=ids.shape[:1])
    return apply("ReduceSum", cast(apply("Equal", mask, 1), INT32), axes=(1,), keepdims=0)


@contributed("EmbedLayerNormalization")
def embed_layer_norm(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if any(x and x.rank != 2 for x in (input_ids, segment_ids, mask, position_ids)):
        raise ModelError("its ids and its mask must be (batch, tokens)")
    tokens = input_ids.shape[1]
    total = apply(
        "Add", rows_at(word_embedding, input_ids, tokens), rows_at(position_embedding, position_ids or 0, tokens)
    )
    if segment_embedding:
        total = apply(
            "Add",
            total,
            rows_at(segment_embedding, segment_ids, tokens) if segment_ids else rows_at(segment_embedding, 0, 1),
        )
    return [apply("LayerNormalization", total, gamma, beta, epsilon=epsilon), token_counts(input_ids, mask), total]
