"""The size and the speed of a model before and after a change."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tensmith.errors import TensmithError
from tensmith.frontend.source import Source
from tensmith.frontend.write.saving import size_on_disk
from tensmith.frontend.write.subgraphs import all_nodes
from tensmith.tools.measure.child import EngineError
from tensmith.tools.measure.feeds import Feeds, shapes_of
from tensmith.tools.measure.flops import count_flops
from tensmith.tools.measure.oracle import open_session

# A median needs three, and does not get better after a few hundred.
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
    with suppress(EngineError):
        sessions = [session for source in sources if (session := open_session(source, optimizing=True))]
        if len(sessions) == len(sources):
            for session in sessions:
                session.seconds(feeds)  # The first run allocates.
            rounds: list[list[float]] = []
            end = time.perf_counter() + seconds
            while len(rounds) < _FEWEST_RUNS or (len(rounds) < _MOST_RUNS and time.perf_counter() < end):
                rounds.append([session.seconds(feeds) for session in sessions])
            return tuple(1e3 * statistics.median(own) for own in zip(*rounds, strict=True))
    return None
