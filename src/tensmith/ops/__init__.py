from tensmith.ops import (
    activations,
    attention,
    convolution,
    elementwise,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resize,
)

__all__ = [
    "activations",
    "attention",
    "convolution",
    "elementwise",
    "movement",
    "normalization",
    "pooling",
    "products",
    "reductions",
    "resize",
]
