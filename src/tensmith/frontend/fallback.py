"""Nodes that generated code does not cover, kept as ONNX for the runtime to interpret."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx import NodeProto

from tensmith.errors import UnsupportedError
from tensmith.graph.nodes import Value

if TYPE_CHECKING:
    from tensmith.frontend.scope import Scope


def read(scope: Scope, node: NodeProto, inputs: Sequence[Value | None], reason: str) -> Sequence[Value]:
    raise UnsupportedError(reason)
