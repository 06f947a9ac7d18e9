"""Runs a native operator on values of unknown rank, by compiling it alone once their arrays arrive."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensmith.graph.arrays import DType

_KEPT_PROGRAMS = 256

Signature = tuple[tuple[str, DType, tuple[int | None, ...]], ...]


@lru_cache(_KEPT_PROGRAMS)
def _compiled(model: bytes, signature: Signature, seed: int | None, owner: object) -> Any:
    from tensmith.compiler.entry import compile

    proto = onnx.ModelProto.FromString(model)
    del proto.graph.input[:]
    for name, dtype, shape in signature:
        proto.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
    for output in proto.graph.output:
        output.ClearField("type")
    # Whatever was asked of the whole model, these keep to it.
    return compile(proto, threads=1, arithmetic="plain", seed=seed)


def specializing(model: onnx.ModelProto, seed: int | None) -> Callable[..., tuple[Any, ...]]:
    """Equal nodes share their programs. The model's initializers are those inputs that are constants."""
    (node,), data = model.graph.node, model.SerializeToString()
    skipped = {"", *(tensor.name for tensor in model.graph.initializer)}
    owner = object() if node.op_type == "Dropout" else None  # Each has a random stream of its own.
    seed = seed if owner else None

    def run(*arguments: Sequence[Any]) -> tuple[Any, ...]:
        feeds = {name: np.asarray(x) for name, x in zip(node.input, arguments, strict=False) if name not in skipped}
        # The rank of a result may hang on the length of a list of integers, so those are fixed if need be.
        for fixed in ("", "iu"):
            signature = tuple(
                (name, x.dtype, x.shape if x.dtype.kind in fixed else (None,) * x.ndim) for name, x in feeds.items()
            )
            compiled = _compiled(data, signature, seed, owner)
            if all(fallback.op != node.op_type for fallback in compiled.fallbacks):
                break
        return tuple(compiled.run(feeds).values())

    return run
