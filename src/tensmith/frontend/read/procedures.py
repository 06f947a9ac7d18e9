"""Nodes that no index map can state, and that have a hand-written kernel in `backends/cpu/procedures/`.

A procedure reads whole row-major arrays and writes any number of them. If a result's size depends on data, one node
counts, `Scope.count_of` makes a size of that, and another fills the result.
"""

from collections.abc import Hashable, Sequence

from tensmith.frontend.read.scope import Scope
from tensmith.graph.nodes import PROCEDURE, Node, Type, Value
from tensmith.graph.sizes import Size
from tensmith.ops.build import current_origin
from tensmith.ops.tensor import NotNative


def procedure(
    scope: Scope, name: str, inputs: Sequence[Value | None], types: Sequence[Type], work: Size = 0, **attrs: Hashable
) -> tuple[Value, ...]:
    """The results of the kernel `name`. On a device, the ONNX node that is being read falls back as a whole.

    Tables go among the inputs, as constants. `work` is roughly its operations, by which a launch is cut for Ctrl-C.
    Rewrites keep the last digits of its operands, unless it has `smooth=True`.
    """
    if scope.context.on_device:
        raise NotNative("only the CPU has a kernel for it")
    return Node(PROCEDURE, inputs, {"op": name, "work": work, **attrs}, types, (current_origin(),)).outputs


def leave_constants_to_numpy(*inputs: Value | None) -> None:
    """A procedure is never folded, but a fallback is."""
    if all(value is None or value.array is not None for value in inputs):
        raise NotNative("it is computed at compile time")
