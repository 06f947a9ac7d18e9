"""The operators that scale, encode and select features. Those that take or give strings are left to NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from tensmith.errors import ModelError
from tensmith.frontend.read.binding import reader
from tensmith.frontend.read.fallback import in_numpy
from tensmith.frontend.read.ml.scores import ML, one_of
from tensmith.frontend.read.scope import Scope
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, Array, DType
from tensmith.graph.nodes import Type, Value, constant
from tensmith.ops.build import apply, cast, narrow, reshape
from tensmith.ops.tables import order_keys
from tensmith.ops.tensor import NotNative
from tensmith.runtime.numpy_ops.encoders import label_table

STRING: DType = np.dtype(object)
# Integer keys index a table directly if it has no more than this many places for each. Others are searched for.
_SPARSEST = 8


def _on_strings(scope: Scope, node: NodeProto, inputs: Sequence[Value], result: Type) -> Value:
    return in_numpy(scope, node, inputs, result, "it takes or gives strings")


def _require_rank(*values: Value) -> None:
    if any(value.type.shape is None for value in values):
        raise NotNative("the rank of an input is unknown")


def _for_each_feature(x: Value, numbers: Sequence[float], what: str) -> Value:
    """One number serves for all."""
    if len(numbers) == 1:
        return constant(numbers[0], x.dtype)
    if not numbers or not x.rank:
        raise ModelError(f"it has {len(numbers)} {what} for a tensor of rank {x.rank}")
    facts.same(x.shape[-1], len(numbers), f"the numbers of features and of {what}")
    return constant(numbers, x.dtype)


@reader("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    centred = apply("Sub", x, _for_each_feature(x, offset, "offsets"))
    return cast(apply("Mul", centred, _for_each_feature(x, scale, "scales")), FLOAT32)


@reader("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    reduction = ("ReduceMax", "ReduceL1", "ReduceL2")[one_of(norm, ("MAX", "L1", "L2"), "a norm")]
    if x.rank not in (1, 2):
        raise ModelError(f"it takes a row of features or a matrix of them, not a tensor of rank {x.rank}")
    x = x if x.dtype == FLOAT64 else cast(x, FLOAT32)
    counted = apply("Where", apply("IsNaN", x), -math.inf, x) if norm == "MAX" else x
    size = apply(reduction, counted, axes=(x.rank - 1,))
    return cast(apply("Div", x, apply("Where", apply("Equal", size, 0), 1, size)), FLOAT32)


@reader("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0) -> Value:
    return cast(apply("Greater", x if x.dtype in FLOATS else cast(x, FLOAT64), threshold), x.dtype)


@reader("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    is_float = x.dtype in FLOATS
    old, new = (
        (replaced_value_float, imputed_value_floats) if is_float else (replaced_value_int64, imputed_value_int64s)
    )
    missing = apply("IsNaN", x) if math.isnan(old) else apply("Equal", x if is_float else cast(x, INT64), old)
    return apply("Where", missing, _for_each_feature(x, new, f"imputed values of type {x.dtype}"), x)


def _looked_up(x: Value, keys: Array, values: Array) -> Value:
    """`values` ends in the default. Of equal keys the last counts, and NaN equals NaN."""
    ordered, last = np.unique(order_keys(keys)[::-1], return_index=True)
    if not len(ordered):
        return apply("Expand", constant(values[-1]), shape=x.shape)
    low, high, x, found = int(ordered[0]), int(ordered[-1]), apply("OrderKey", x), values[-2::-1][last]
    is_dense = keys.dtype not in FLOATS and high - low < _SPARSEST * len(ordered)
    # With a power of two for their length, the many tables of one model share a few kernels.
    table = np.full(1 << (high - low + 1 if is_dense else len(ordered)).bit_length(), values[-1])
    if is_dense:
        table[ordered.astype(INT64) - low] = found
        return apply("LookUp", constant(table), apply("Sub", cast(x, INT64), low))
    table[: len(ordered)], ordered = found, np.pad(ordered, (0, len(table) - len(ordered)), "edge")
    table[len(found) : -1] = found[-1]
    return apply("LookUp", constant(table), apply("FindSorted", constant(ordered[:-1]), x))


@reader("LabelEncoder", "CategoryMapper", domain=ML, any_type=True)
def label_encoder(x: Value, *, scope: Scope, node: NodeProto, **attrs: Any) -> Value:
    keys, values = label_table(attrs, from_strings=x.type.dtype == STRING)
    if x.type.dtype not in (None, keys.dtype):
        raise ModelError(f"its keys are {keys.dtype}, but its input is {x.dtype}")
    if STRING in (keys.dtype, values.dtype):
        return _on_strings(scope, node, [x], Type(values.dtype, x.type.shape))
    _require_rank(x)
    return _looked_up(x, keys, values)


@reader("OneHotEncoder", domain=ML, any_type=True)
def one_hot_encoder(
    x: Value,
    *,
    scope: Scope,
    node: NodeProto,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: int = 1,
) -> Value:
    _require_rank(x)
    if not (count := len(cats_strings if x.dtype == STRING else cats_int64s)):
        raise ModelError(f"it has no categories for an input of type {x.dtype}")
    if x.dtype == STRING:
        return _on_strings(scope, node, [x], Type(FLOAT32, (*x.shape, count)))
    # NaN has no integer, and processors disagree on what a cast makes of it.
    known = apply("Where", apply("Less", apply("Abs", x), 2.0**63), x, -(2.0**63)) if x.dtype in FLOATS else x
    places = _looked_up(cast(known, INT64), np.array(cats_int64s, INT64), np.arange(count + 1))
    if not zeros:
        places = apply("CheckPositions", places, extent=count)
    return cast(apply("Equal", reshape(places, *x.shape, 1), constant(np.arange(count))), FLOAT32)


@reader("ArrayFeatureExtractor", domain=ML, any_type=True)
def array_feature_extractor(x: Value, indices: Value, *, scope: Scope, node: NodeProto) -> Value:
    _require_rank(x, indices)
    if not x.rank:
        raise ModelError("it cannot choose features from a scalar")
    count, outer = sizes.product(indices.shape), x.shape[:-1] or (1,)
    if not x.is_native:
        return _on_strings(scope, node, [x, indices], Type(x.dtype, (*outer, count)))
    # An index of -1 is the last, which the export of a search for neighbours within a radius counts on.
    return apply("Gather", reshape(x, *outer, x.shape[-1]), reshape(indices, count), axis=-1)


@reader("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """Each input is cut, or filled with zeros, to its stated width."""
    if len(inputdimensions) != len(inputs) or min(inputdimensions) < 0:
        raise ModelError(f"{list(inputdimensions)} are not the widths of its {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows, given = (x.shape[0], sizes.product(x.shape[1:])) if x.rank > 1 else (1, sizes.product(x.shape))
        kept = sizes.minimum(given, width)
        parts.append(narrow(reshape(cast(x, FLOAT32), rows, given), 1, 0, kept))
        if kept != width:
            parts.append(apply("Expand", constant(0, FLOAT32), shape=(rows, width - kept)))
    joined = apply("Concat", *parts, axis=1)
    return reshape(joined, joined.shape[0], sum(inputdimensions))
