"""Operators that ONNX does not define, read as the standard ones that they stand for. Most are ONNX Runtime's own."""

from tensmith.frontend.read.contributed import (  # noqa: F401  (they fill CONTRIBUTED)
    activations,
    attention,
    blocked,
    blockwise,
    embedding,
    experts,
    general,
    grouped_attention,
    integer_products,
    layers,
    legacy,
    norms,
    quantized,
    recurrent,
    rotary,
)
