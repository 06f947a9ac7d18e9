"""Labels, categories and maps. A map is a dict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tensmith.errors import quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.numpy_ops.table import implements, prepares

_KINDS = {"tensor": None, "string": object, "int64": np.int64, "float": np.float32}
_DEFAULTS = {"O": ("string", "_Unused"), "i": ("int64", -1), "f": ("float", -0.0)}


def places_in(keys: Iterable[Any]) -> Callable[[Array], Array]:
    """Finds each element among the keys: the place of the last that equals it, or -1. NaN equals NaN."""
    table = {key: place for place, key in enumerate(keys)}
    of_nan = max((place for key, place in table.items() if key != key), default=-1)

    def places(x: Array) -> Array:
        found = np.fromiter(map(table.get, x.ravel().tolist(), repeat(-1)), np.intp, x.size).reshape(x.shape)
        return np.where(np.isnan(x), of_nan, found) if x.dtype.kind == "f" else found

    return places


def _one_of(attrs: Mapping[str, Any], role: str) -> Array:
    for kind, dtype in _KINDS.items():
        if (given := attrs.get(f"{role}_{kind}s", attrs.get(f"{role}_{kind}"))) is not None:
            return np.asarray(given, dtype).ravel()
    raise ValueError(f"it has no {role}")


def label_table(attrs: Mapping[str, Any], from_strings: bool) -> tuple[Array, Array]:
    """The keys of a LabelEncoder or a CategoryMapper, and their values followed by the default."""
    if (names := attrs.get("classes_strings", attrs.get("cats_strings"))) is None:
        keys, values = _one_of(attrs, "keys"), _one_of(attrs, "values")
    else:
        pair = np.array(names, object), np.array(attrs.get("cats_int64s", range(len(names))), np.int64)
        keys, values = pair if from_strings else pair[::-1]
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    kind, usual = _DEFAULTS[values.dtype.kind]
    default = np.asarray(attrs.get("default_tensor", attrs.get(f"default_{kind}", usual)), values.dtype)
    return keys, np.append(values, default.reshape(1))


@prepares("LabelEncoder", "CategoryMapper")
def label_encoder(**attrs: Any) -> Callable[[Array], Any]:
    tables = [label_table(attrs, from_strings) for from_strings in (False, True)]
    ways = [(places_in(keys.tolist()), values) for keys, values in tables]

    def encode(x: Array) -> Any:
        places, values = ways[x.dtype == object]
        return values[places(x)]

    return encode


@prepares("OneHotEncoder")
def one_hot_encoder(
    *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Callable[[Array], Array]:
    count, places_of = len(cats_strings or cats_int64s), places_in(cats_strings or cats_int64s)

    def encode(x: Array) -> Array:
        places = places_of(x if x.dtype == object else x.astype(np.int64)).ravel()
        if not zeros and (places < 0).any():
            raise ValueError(f"{quoted(str(x.flat[places.argmin()]))} is not one of its categories")
        hot = np.zeros((x.size, count), np.float32)
        hot[np.arange(x.size), places] = places >= 0
        return hot.reshape(*x.shape, count)

    return encode


@prepares("ZipMap")
def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    labels: Sequence[Any] = classlabels_int64s or classlabels_strings

    def zipped(x: Array) -> list[dict[Any, float]]:
        if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
            raise ValueError(f"it has {len(labels)} labels for scores of shape {x.shape}")
        if x.ndim == 1 or len(x) < len(labels):
            return [dict(zip(labels, row, strict=True)) for row in x.reshape(-1, len(labels)).tolist()]
        # Filling copies a column at a time is about three times as fast as making each from pairs.
        maps: list[dict[Any, Any]] = list(map(dict.copy, repeat(dict.fromkeys(labels), len(x))))
        for label, column in zip(labels, x.T.tolist(), strict=True):
            for scores, score in zip(maps, column, strict=True):
                scores[label] = score
        return maps

    return zipped


def _only_map(x: Any) -> Mapping[Any, Any]:
    """ONNX Runtime also takes a map in a list of one."""
    (found,) = x if isinstance(x, list | tuple | np.ndarray) and len(x) == 1 else (x,)
    if not isinstance(found, Mapping):
        raise ValueError(f"it takes one dict, not a {type(found).__name__}")
    return found


@prepares("DictVectorizer")
def dict_vectorizer(
    *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = (), dtype: Any
) -> Callable[[Any], Array]:
    vocabulary: Sequence[Any] = string_vocabulary or int64_vocabulary
    blank = "" if np.dtype(dtype).kind == "O" else 0
    return lambda x: np.array([list(map(_only_map(x).get, vocabulary, repeat(blank)))], dtype)


@implements("CastMap")
def cast_map(x: Any, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else f"{np.float32(value):f}"

    def whole(value: Any) -> int:
        return int(value) if str(value).lstrip("+-").isdecimal() else int(float(value))

    given, keys = _only_map(x), sorted(_only_map(x))
    convert: Callable[[Any], Any]
    convert, dtype, blank = {"TO_STRING": (text, "O", "0.f"), "TO_INT64": (whole, "i8", 0)}.get(
        cast_to, (float, "f", 0)
    )
    if map_form == "SPARSE" and keys and keys[0] < 0:
        raise ValueError(f"the key {keys[0]} is negative")
    wanted = range(max_map) if map_form == "SPARSE" else keys
    return np.array([[convert(given[key]) if key in given else blank for key in wanted]], dtype)
