"""Which operators onnx.reference may compute unannounced, and the warning about any other."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tensmith.errors import quoted

if TYPE_CHECKING:
    from onnx import NodeProto

# Operators, with the attributes that they may have. tests/runtime/test_trust.py compares each with ONNX Runtime, and
# fails unless its cases cover exactly these.
TRUSTED: dict[str, tuple[str, ...]] = {
    "Cast": ("to", "saturate"),
    "CastLike": ("saturate",),
    "DequantizeLinear": ("axis", "block_size"),
    "Det": (),
    "MelWeightMatrix": ("output_datatype",),
    "QuantizeLinear": ("axis", "block_size", "output_dtype", "saturate"),
    # On values of unknown rank, these are not worth compiling.
    **dict.fromkeys(["Abs", "Add", "Exp", "MatMul", "Mul", "Neg", "Relu", "Sqrt", "Sub"], ()),
    **dict.fromkeys(["And", "Greater", "Less", "Not", "Or"], ()),
}

_gathered: ContextVar[set[str] | None] = ContextVar("unchecked", default=None)


def is_trusted(node: NodeProto) -> bool:
    return node.op_type in TRUSTED and all(attribute.name in TRUSTED[node.op_type] for attribute in node.attribute)


@contextmanager
def gathering_unchecked() -> Iterator[set[str]]:
    """Holds the warnings back, for a program that will give them each time it is loaded."""
    token = _gathered.set(found := set[str]())
    try:
        yield found
    finally:
        _gathered.reset(token)


def note_unchecked(ops: Iterable[str]) -> None:
    """These operators are left to onnx.reference, but are not trusted."""
    unchecked = sorted(set(ops))
    if (gathered := _gathered.get()) is not None:
        gathered.update(unchecked)
    elif unchecked:
        warnings.warn(
            f"this model leaves {', '.join(map(quoted, unchecked))} to onnx.reference, which has not been checked for "
            "that and may be wrong; compare the results with `tensmith verify`",
            stacklevel=2,
        )
