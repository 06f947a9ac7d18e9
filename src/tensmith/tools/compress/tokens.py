"""Models that read tokens: the other inputs that go with those, and how far two predictions of the next are apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_initializers, all_nodes
from tensmith.graph.dtypes import Array
from tensmith.runtime.program import Port
from tensmith.tools.measure.feeds import Feeds

_MASK = "attention_mask"
# Rows of logits that are compared at a time, so that they stay in cache.
_ROWS_AT_ONCE = 8
_MADE_UP_BATCHES = 4


def settled_ports(source: Source) -> tuple[Port, ...]:
    """The inputs. A file may leave open the width of a cache's heads, which an empty cache must have right."""
    declared = ports(source)[0]
    if not any(port.name.startswith("past") and not isinstance((port.shape or [0])[-1], int) for port in declared):
        return declared
    found = (value.type.shape or () for value in import_graph(source).inputs)
    return tuple(
        replace(
            port,
            shape=port.shape and tuple(n if isinstance(n, int) else m for m, n in zip(port.shape, shape, strict=True)),
        )
        for port, shape in zip(declared, found, strict=True)
    )


def token_port(ports: Sequence[Port]) -> Port | None:
    named = (port for port in ports if port.name.endswith("input_ids") or port.name in ("ids", "tokens"))
    return next((port for port in named if port.dtype is not None and port.dtype.kind == "i" and port.shape), None)


def completed(feeds: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """With the inputs that follow from the tokens, as at the start of a text: a mask, positions and empty caches."""
    found, tokens = dict(feeds), token_port(ports)
    missing = [port for port in ports if port.name not in found and port.dtype is not None and port.shape is not None]
    if not tokens or tokens.name not in found or not missing:
        return found
    for name in {tokens.name, _MASK} & found.keys():
        found[name] = np.array(found[name], ndmin=len(tokens.shape or ()))
    shape = found[tokens.name].shape
    seen = found.get(_MASK, np.ones(shape, int))
    for port in missing:
        declared = port.shape or ()
        if port.name == _MASK and len(declared) == len(shape):
            found[port.name] = seen.astype(port.dtype)
        elif port.name == "position_ids" and len(declared) == len(shape):
            found[port.name] = np.maximum(seen.cumsum(-1) - 1, 0).astype(port.dtype)
        elif port.name == "token_type_ids":
            found[port.name] = np.zeros(shape, port.dtype)
        elif port.name == "use_cache_branch":
            found[port.name] = np.zeros([1] * len(declared), port.dtype)
        elif port.name.startswith("past"):
            free = iter([shape[0]] if sum(not isinstance(n, int) for n in declared) > 1 else [])
            found[port.name] = np.zeros([n if isinstance(n, int) else next(free, 0) for n in declared], port.dtype)
    return found


def table_sizes(source: Source) -> set[int]:
    """The numbers of rows of the matrices in which something is looked up, as they are or transposed."""
    nodes = list(all_nodes(source.proto.graph.node))
    shapes = {tensor.name: list(tensor.dims) for tensor in all_initializers(source.proto.graph)}
    shapes |= {
        n.output[0]: shapes[n.input[0]][::-1] for n in nodes if n.op_type == "Transpose" and n.input[0] in shapes
    }
    tables = (shapes.get(node.input[0], ()) for node in nodes if node.op_type == "Gather")
    return {shape[0] for shape in tables if len(shape) == 2}


def logits_among(outputs: Feeds, source: Source) -> str | None:
    """The output that has a score for each row of the largest table, at each position of each text."""
    vocabulary = max(table_sizes(source), default=None)
    scores = (name for name, y in outputs.items() if isinstance(y, np.ndarray) and y.dtype.kind == "f" and y.ndim == 3)
    return next((name for name in scores if outputs[name].shape[-1] == vocabulary), None)


def made_up_texts(source: Source, ports: Sequence[Port], example: Feeds) -> Iterator[Feeds]:
    """Like the example, with tokens from the whole vocabulary."""
    tokens, random = token_port(ports), np.random.default_rng(0)
    for _ in range(_MADE_UP_BATCHES):
        if tokens and (sizes := table_sizes(source)):
            ids = example[tokens.name]
            yield {**example, tokens.name: random.integers(max(sizes), size=ids.shape).astype(ids.dtype)}


def first_tokens(feeds: Feeds, ports: Sequence[Port], count: int) -> Feeds:
    """The start of a batch's first text."""
    tokens = token_port(ports)
    shape = np.shape(feeds[tokens.name] if tokens else ())
    if len(shape) != 2:
        return feeds
    return {
        name: x[:1, :count] if x.shape == shape else x[:1] if x.ndim > 1 and len(x) == shape[0] else x
        for name, x in feeds.items()
    }


class Divergence:
    """Kullback-Leibler, of found from expected logits, in nats for a token. Padding is left out."""

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, found: Array, expected: Array, feeds: Feeds) -> None:
        mask = np.asarray(feeds.get(_MASK, ()))
        is_real = mask > 0 if mask.shape == expected.shape[:-1] else np.ones(expected.shape[:-1], bool)
        rows = np.flatnonzero(is_real)
        for some in np.array_split(rows, max(len(rows) // _ROWS_AT_ONCE, 1)):
            q, p = (_log_softmax(y.reshape(-1, y.shape[-1])[some]) for y in (found, expected))
            with np.errstate(invalid="ignore"):
                self._total += float(np.where(p > -np.inf, np.exp(p) * (p - q), 0).sum(dtype=float))
        self._count += len(rows)

    @property
    def mean(self) -> float:
        return max(self._total, 0) / max(self._count, 1) if np.isfinite(self._total) else np.inf


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float32, copy=False) - logits.max(1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
