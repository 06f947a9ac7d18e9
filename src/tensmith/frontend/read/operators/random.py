"""Random tensors, from the generator that dropout uses."""

from typing import Any

import numpy as np

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.graph.dtypes import FLOAT32, FLOATS, NATIVE, DType, arithmetic_type
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Shape
from tensmith.ops.build import apply, cast, widened
from tensmith.ops.dropout import random_key
from tensmith.ops.tensor import NotNative


def _drawn(shape: Shape, dtype: DType, seed: float | None, normal: bool) -> Value:
    if dtype not in FLOATS or any(isinstance(n, int) and n < 0 for n in shape):
        raise ModelError(f"it cannot draw a {dtype} tensor of shape {shape}")
    key = random_key(constant(0, FLOAT32), None if seed is None else int(np.float32(seed).view(np.uint32)))
    return apply("RandomNumbers", key, shape=shape, dtype=arithmetic_type(dtype), normal=normal)


@reader("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_tensor(
    like: Value | None = None, *, op: str, shape: Shape = (), dtype: DType | None = None, **attrs: Any
) -> Value:
    if dtype is None:
        dtype = like.dtype if like else FLOAT32
    normal, low = "Normal" in op, attrs.get("low", 0.0)
    scale, shift = (attrs.get("scale", 1.0), attrs.get("mean", 0.0)) if normal else (attrs.get("high", 1.0) - low, low)
    drawn = _drawn(like.shape if like else shape, dtype, attrs.get("seed"), normal)
    return cast(apply("Add", apply("Mul", drawn, scale), shift), dtype)


@reader("Bernoulli")
def bernoulli(chances: Value, *, dtype: DType | None = None, seed: float | None = None) -> Value:
    if dtype is not None and dtype not in NATIVE:
        raise NotNative(f"generated code has no {dtype}")
    drawn = _drawn(chances.shape, chances.dtype, seed, normal=False)
    return cast(apply("Less", drawn, widened(chances)), chances.dtype if dtype is None else dtype)
