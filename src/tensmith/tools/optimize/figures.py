"""The size and the speed of a model before and after a change."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensmith.errors import TensmithError
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes
from tensmith.frontend.write.saving import size_on_disk
from tensmith.timing import median_milliseconds
from tensmith.tools.measure.child import EngineError
from tensmith.tools.measure.feeds import Feeds, shapes_of
from tensmith.tools.measure.flops import count_flops
from tensmith.tools.measure.oracle import open_session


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


def _medians(sources: Sequence[Source], feeds: Feeds, seconds: float) -> Sequence[float | None] | None:
    with suppress(EngineError):
        sessions = [session for source in sources if (session := open_session(source, optimizing=True))]
        if len(sessions) == len(sources):
            return median_milliseconds([partial(session.seconds, feeds) for session in sessions], seconds)
    return None
