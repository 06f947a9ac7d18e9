"""A PyTorch module's export, from the cache if it is there."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensmith.frontend.snapshot import Snapshot
from tensmith.runtime.arguments import Call

if TYPE_CHECKING:
    from tensmith.frontend.calls import Layout


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class Export:
    snapshot: Snapshot
    layout: Layout | None


def exported(module: Any, call: Call, dynamic_axes: Any = None, whole: bool = False) -> Export:
    from tensmith.frontend import pytorch
    from tensmith.frontend.source import Source

    flat = pytorch.FlatModule(module, call, whole=whole)
    proto = pytorch.to_onnx_as_general_as_possible(flat)
    return Export(Source(proto).snapshot(), flat.layouts.traced or flat.layouts.eager)
