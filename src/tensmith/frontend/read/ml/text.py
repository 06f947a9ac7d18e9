"""Operators on text and maps for which ONNX infers no shape. NumPy runs them, and what follows can be native."""

from typing import Any

import numpy as np
from onnx import NodeProto

from tensmith.errors import ModelError
from tensmith.frontend.onnx_types import UNKNOWN, dtype_of, to_onnx
from tensmith.frontend.read.binding import contributed, reader
from tensmith.frontend.read.fallback import in_numpy
from tensmith.frontend.read.ml.features import STRING
from tensmith.frontend.read.ml.scores import ML, one_of
from tensmith.frontend.read.scope import Scope
from tensmith.graph.dtypes import FLOAT32, INT32, INT64
from tensmith.graph.nodes import Type, Value


@contributed("Tokenizer", any_type=True)
def tokenizer(
    x: Value,
    *,
    scope: Scope,
    node: NodeProto,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Value:
    if x.type.dtype != STRING:
        raise ModelError("it takes a tensor of strings")
    shape = None if x.type.shape is None else (*x.shape, UNKNOWN)
    return in_numpy(scope, node, [x], Type(STRING, shape), "it takes strings")


@contributed("MurmurHash3", any_type=True)
def murmur_hash(x: Value, *, scope: Scope, node: NodeProto, seed: int = 0, positive: int = 1) -> Value:
    if x.type.dtype is None or x.dtype.itemsize < 4:
        raise ModelError("it takes strings, or numbers of 32 or 64 bits")
    hashes = Type(np.dtype(np.uint32) if positive else INT32, x.type.shape)
    return in_numpy(scope, node, [x], hashes, "generated code does not cover this operator")


@reader("DictVectorizer", domain=ML, any_type=True)
def dict_vectorizer(x: Value, *, scope: Scope, node: NodeProto, **vocabularies: Any) -> Value:
    if len(vocabularies) != 1 or not (element := to_onnx(x.type).map_type.value_type.tensor_type.elem_type):
        raise ModelError("it takes a map and one vocabulary")
    return in_numpy(scope, node, [x], Type(dtype_of(element), (1, *map(len, vocabularies.values()))), "it takes a map")


@reader("CastMap", domain=ML, any_type=True)
def cast_map(
    x: Value, *, scope: Scope, node: NodeProto, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    dtype = (FLOAT32, INT64, STRING)[one_of(cast_to, ("TO_FLOAT", "TO_INT64", "TO_STRING"), "a type")]
    width = max(max_map, 0) if one_of(map_form, ("DENSE", "SPARSE"), "a form of map") else UNKNOWN
    return in_numpy(scope, node, [x], Type(dtype, (1, width)), "it takes a map")
