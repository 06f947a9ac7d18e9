"""Brings each opset's way of writing an operator to the one form in the operator table."""

from tensmith.frontend.read.operators import (  # noqa: F401  (they fill READERS)
    arithmetic,
    attention,
    casts,
    control_flow,
    fourier,
    indexing,
    layers,
    quantization,
    random,
    regions,
    resize,
    selection,
    shapes,
    slices,
    windows,
)
