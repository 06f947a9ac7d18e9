"""A PyTorch module's export, from the cache if it is there. A hit imports neither the exporter nor onnx."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.frontend.snapshot import Copy, Snapshot
from tensmith.runtime import cache
from tensmith.runtime.arguments import Call
from tensmith.runtime.container import checksum_of
from tensmith.runtime.feeds import fits_together
from tensmith.runtime.memory import SMALLEST_MAPPED
from tensmith.runtime.program import Port

if TYPE_CHECKING:
    from tensmith.frontend.calls import Layout
    from tensmith.frontend.source import Source

_MOST_SHAPES = 8


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class Export:
    snapshot: Snapshot
    layout: Layout | None
    inputs: tuple[Port, ...]
    shapes: Mapping[str, tuple[int, ...]]  # Of the example that it was made from.
    notes: tuple[str, ...]
    source: Source | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Origin:
    """What a model that the tools made from a module must know to stand in for it."""

    module: Any
    call: Call
    layout: Layout | None


def exported(
    module: Any,
    call: Call,
    dynamic_axes: Any = None,
    whole: bool = False,
    any_example: bool = False,
    parsed: bool = False,
) -> Export:
    """`whole` is as in `FlatModule`. With `any_example`, one that was made at other sizes will do if it takes these.

    With `parsed`, either `source` is there, or protobuf can parse the snapshot.
    """
    shapes, family = {name: tuple(x.shape) for name, x in call.feeds.items()}, _key(module, call, dynamic_axes, whole)
    known = [dict(each) for each in (family and cache.fetch(family)) or ()]
    tried = (_fetched(cache.key_of(family, each), each) for each in known if any_example or each == shapes)
    export = next((found for found in tried if found and fits_together(found.inputs, shapes)), None)
    if export is None or (parsed and export.snapshot.copies[0].size >= 2**31):
        key = family and cache.key_of(family, shapes)
        export = _made(module, call, dynamic_axes, whole, shapes, key)
        if family and key and _stored(key, export):
            cache.store(family, [shapes, *(each for each in known if each != shapes)][:_MOST_SHAPES])
    if export.notes:
        silence = "To choose the dynamic axes, and silence this, pass dynamic_axes."
        warnings.warn("\n".join([*export.notes, silence]), stacklevel=_first_caller())
    return export if parsed else replace(export, source=None)  # It holds a copy of the weights.


def _first_caller() -> int:
    """The stack level of the user's code."""
    frame, level = sys._getframe(1), 1
    ours = Path(__file__).parents[1], Path(sys.modules["torch"].__file__ or "").parent
    while frame.f_back and (
        (path := Path(frame.f_code.co_filename)).name == "contextlib.py" or any(map(path.is_relative_to, ours))
    ):
        frame, level = frame.f_back, level + 1
    return level


def _key(module: Any, call: Call, dynamic_axes: Any, whole: bool) -> str | None:
    from tensmith.frontend.calls import unwrapped
    from tensmith.frontend.fingerprint import fingerprint

    if not cache.capacity() or not (digest := fingerprint(unwrapped(module), call.objects)):
        return None
    kinds = [(name, str(x.dtype), x.ndim) for name, x in call.feeds.items()]
    return cache.key_of("export", digest, call.form, kinds, dynamic_axes, whole)


def _made(
    module: Any, call: Call, dynamic_axes: Any, whole: bool, shapes: Mapping[str, tuple[int, ...]], key: str | None
) -> Export:
    from tensmith.frontend import pytorch
    from tensmith.frontend.read.model import ports
    from tensmith.frontend.source import Source

    written = pytorch.written(module, call, dynamic_axes, whole)
    source = Source(written.proto)
    snapshot = source.snapshot(key and cache.weights_key(key))
    return Export(snapshot, written.layout, tuple(ports(source)[0]), shapes, written.notes, source)


def _stored(key: str, export: Export) -> bool:
    """A large model is in the cache already, as an entry of its own."""
    model, layout = export.snapshot.model, export.layout
    assert model
    if layout and layout.held:
        return False
    small = model.data() if model.size < SMALLEST_MAPPED else None
    marks = model.digest, model.size, checksum_of(model.data())
    cache.store(key, (small, marks, layout and layout.pickled, export.inputs, export.notes))
    return True


def _fetched(key: str, shapes: Mapping[str, tuple[int, ...]]) -> Export | None:
    from tensmith.frontend.calls import Layout

    if not (entry := cache.fetch(key)):
        return None
    small, (digest, *marks), pickled, inputs, notes = entry
    data = cache.fetch_array(cache.weights_key(key)) if small is None else small
    if data is None or [len(data), checksum_of(data)] != marks:
        return None
    return Export(Snapshot(Copy.known(data, digest), None), pickled and Layout(pickled), inputs, shapes, notes)
