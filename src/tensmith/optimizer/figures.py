"""The size and the speed of a model before and after a change."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensmith.compiler import count_flops
from tensmith.errors import TensmithError
from tensmith.frontend.export.saving import size_on_disk
from tensmith.frontend.export.subgraphs import all_nodes
from tensmith.frontend.source import Source
from tensmith.measure.feeds import Feeds, shapes_of
from tensmith.measure.oracle import Oracle, RejectedError

_FEWEST_RUNS, _MOST_RUNS = 3, 200


@dataclass(frozen=True)
class Figures:
    """`milliseconds` is the median in ONNX Runtime at its highest optimization level, if it runs the model."""

    nodes: int
    flops: int | None
    bytes: int
    milliseconds: float | None


def figures_of(sources: Sequence[Source], feeds: Feeds | None, seconds: float) -> list[Figures]:
    times = _medians(sources, feeds, seconds) if feeds is not None and seconds else None
    return [
        Figures(len(list(all_nodes(s.proto.graph.node))), _flops(s, feeds), size_on_disk(s.proto), milliseconds)
        for s, milliseconds in zip(sources, times or [None] * len(sources), strict=True)
    ]


def _flops(source: Source, feeds: Feeds | None) -> int | None:
    with suppress(TensmithError):
        return None if feeds is None else count_flops(source, shapes_of(feeds))
    return None


def _medians(sources: Sequence[Source], feeds: Feeds, seconds: float) -> tuple[float, ...] | None:
    """The models take turns, so that a machine that speeds up or slows down does so for all."""
    oracles = [Oracle(source, optimizing=True) for source in sources]
    if any(oracle.engine != "onnxruntime" for oracle in oracles):
        return None
    times: list[list[float]] = [[] for _ in oracles]
    end = time.perf_counter() + seconds
    while len(times[0]) <= _FEWEST_RUNS or (len(times[0]) < _MOST_RUNS and time.perf_counter() < end):
        for oracle, own in zip(oracles, times, strict=True):
            began = time.perf_counter()
            try:
                oracle.ask(feeds)
            except RejectedError:
                return None
            own.append(time.perf_counter() - began)
    return tuple(1e3 * statistics.median(own[1:]) for own in times)
