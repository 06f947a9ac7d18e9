"""The nodes that Python runs: control flow that has no script, and the way to the fallbacks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.program import HostCall, Routine
from tensmith.runtime.seeds import RANDOM_KEY, next_key

RunBody: TypeAlias = Callable[[Routine, Sequence[Any]], list[Any]]


def run_host(call: HostCall, arguments: list[Any], run_body: RunBody) -> Sequence[Any]:
    """The results of `call`. No argument is changed, but a result may be one of them."""
    return _RUNNERS[call.op](call, arguments, run_body)


def _error(call: HostCall, message: str) -> InputError:
    return InputError(f"node {quoted(call.node)} ({call.op}): {message}")


def _single(call: HostCall, array: Array, what: str) -> Any:
    if np.size(array) != 1:
        raise _error(call, f"its {what} must be one element, but has shape {np.shape(array)}")
    return array.item()


def _if(call: HostCall, arguments: list[Any], run_body: RunBody) -> Sequence[Any]:
    taken = "then_branch" if _single(call, arguments[0], "condition") else "else_branch"
    return run_body(call.bodies[taken], arguments[1:])


def _loop(call: HostCall, arguments: list[Any], run_body: RunBody) -> Sequence[Any]:
    limit, condition, *rest = arguments
    carried = call.attrs["carried"]
    state, captured = rest[:carried], rest[carried:]
    step_shape, condition_shape = call.attrs["counter_shapes"]
    counted_only = condition is None and limit is not None  # ONNX then ignores the condition that the body gives.
    going = condition is None or _single(call, condition, "condition")
    steps: list[Sequence[Array]] = []
    for step in count() if limit is None else range(int(_single(call, limit, "trip count"))):
        if not (going or counted_only):
            break
        counters = np.full(step_shape, step, np.int64), np.full(condition_shape, going, np.bool_)
        condition, *results = run_body(call.bodies["body"], [*counters, *state, *captured])
        going, state = _single(call, condition, "condition"), results[:carried]
        _add_step(call, steps, results[carried:])
    return [*state, *_stacked(call, steps)]


def _add_step(call: HostCall, steps: list[Sequence[Array]], outputs: Sequence[Array]) -> None:
    """A change of shape is refused at once, since the loop may go on until memory is full."""
    for first, part in zip(steps[0] if steps else (), outputs, strict=False):
        if first.shape != part.shape:
            raise _error(call, f"a scan output has shape {first.shape} in one step and {part.shape} in another")
    if outputs:
        steps.append(outputs)


def _stacked(call: HostCall, steps: Sequence[Sequence[Array]]) -> list[Array]:
    """Each scan output, with the steps along a new first axis."""
    if not steps:
        return [np.empty((0, *shape), dtype) for dtype, shape in call.attrs["empty_steps"]]
    return [np.stack(column) for column in zip(*steps, strict=True)]


def _scan(call: HostCall, arguments: list[Any], run_body: RunBody) -> Sequence[Any]:
    attrs: Mapping[str, Any] = call.attrs
    carried = attrs["carried"]
    end = carried + attrs["num_scan_inputs"]
    state, captured = arguments[:carried], arguments[end:]
    ways_in = zip(arguments[carried:end], attrs["scan_input_axes"], attrs["scan_input_directions"], strict=True)
    scanned = [np.moveaxis(x, axis, 0)[:: -1 if backward else 1] for x, axis, backward in ways_in]
    if len(lengths := sorted({len(x) for x in scanned})) > 1:
        raise _error(call, f"its scanned inputs must be equally long, but have {lengths[0]} and {lengths[1]} steps")
    steps: list[Sequence[Array]] = []
    for step in range(lengths[0]):
        slices = (x[step, ...].copy() for x in scanned)
        results = run_body(call.bodies["body"], [*state, *slices, *captured])
        state = results[:carried]
        _add_step(call, steps, results[carried:])
    ways_out = zip(_stacked(call, steps), attrs["scan_output_axes"], attrs["scan_output_directions"], strict=True)
    outputs = (np.moveaxis(y[:: -1 if backward else 1], 0, axis) for y, axis, backward in ways_out)
    return [*state, *map(np.ascontiguousarray, outputs)]


def _raise(call: HostCall, arguments: list[Any], run_body: RunBody) -> Sequence[Any]:
    raise InputError(f"these inputs lead to a subgraph that cannot run: {call.attrs['message']}")


@cache
def _fallbacks() -> ModuleType:
    from tensmith.runtime import fallback  # Imports onnx, which most programs never need.

    return fallback


def run_fallback(call: HostCall, arguments: list[Any], run_body: RunBody | None = None) -> Sequence[Any]:
    fallback = _fallbacks()
    try:
        return list(fallback.evaluator_of(call)(arguments))
    except fallback.EvaluationError as error:
        raise InputError(f"node {quoted(call.node)} ({call.attrs['op']}): {error}") from error


_RUNNERS = {"If": _if, "Loop": _loop, "Scan": _scan, "Raise": _raise, "Fallback": run_fallback, RANDOM_KEY: next_key}
