"""What a model looks like after each stage of the compiler, and how each of its layers will run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from tensmith.backends.cpu.bands import Chain
from tensmith.backends.cpu.generate import generate
from tensmith.backends.cpu.methods.choice import METHODS
from tensmith.backends.cpu.plan import Planned
from tensmith.backends.loop_nests import loads_under
from tensmith.backends.triton.methods.choice import METHODS as DEVICE_METHODS
from tensmith.backends.triton.plan import Planned as PlannedForDevice
from tensmith.compiler import stages
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import Source
from tensmith.graph.nodes import Graph, Value
from tensmith.graph.sizes import Shape
from tensmith.ops.tensor import loop_variables
from tensmith.options import Options
from tensmith.rewrite.search import Outcome
from tensmith.runtime.device.kernels import KernelSource
from tensmith.runtime.program import CONTROL_FLOW, HostCall, Routine, Segment
from tensmith.schedule.storage import Buffer
from tensmith.schedule.work import HostWork, Kernel, Loops, Procedure, Schedule


@dataclass(frozen=True)
class LayerRow:
    """A MatMul or convolution, or on a device an attention. `declined` gives the reason of each other method."""

    op: str
    nodes: tuple[str, ...]
    method: str
    declined: dict[str, str]


def _tensor_text(dtype: object, shape: Shape | None) -> str:
    return f"{dtype or 'sequence'}[{'...' if shape is None else ', '.join(map(str, shape))}]"


def _graph_lines(graph: Graph) -> Iterator[str]:
    names = {value: value.name for value in graph.inputs}

    def name(value: Value | None) -> str:
        if value is None or value.data is None:
            return "-" if value is None else names.setdefault(value, f"%{len(names)}")
        return str(value.data.tolist()) if value.data.size == 1 else f"weight {_tensor_text(value.dtype, value.shape)}"

    for node in graph.nodes:
        attrs = {key: a for key, a in node.attrs.items() if isinstance(a, int | float | str | tuple)}
        given = ", ".join([*map(name, node.inputs), *(f"{key}={a}" for key, a in attrs.items())])
        made = ", ".join(f"{name(v)}: {_tensor_text(v.type.dtype, v.type.shape)}" for v in node.outputs)
        yield f"{made} = {node.op}({given})"
        for body in (a for a in node.attrs.values() if isinstance(a, Graph)):
            yield from (f"    {line}" for line in _graph_lines(body))
    yield f"return {', '.join(map(name, graph.outputs))}"


def _schedule_lines(schedule: Schedule) -> Iterator[str]:
    names: dict[Buffer, str] = {}

    def text(buffer: Buffer) -> str:
        name = "weight" if buffer.contents else names.setdefault(buffer, f"b{len(names)}")
        return f"{name} {_tensor_text(buffer.dtype, buffer.shape)}"

    for step in schedule.steps:
        if isinstance(step, HostWork):
            yield step.node.op + ", in Python" * (step.node.op not in CONTROL_FLOW)
            yield from (f"    {line}" for body in step.bodies.values() for line in _schedule_lines(body))
        elif isinstance(step, Kernel):
            if isinstance(work := step.work, Loops):
                values, out = [store.value for store in work.stores], work.stores[0].buffer
            else:
                with schedule.facts.active():
                    values = [x[loop_variables(x.shape)] for x in (*work.operands, work.epilogue) if x]
                out = work.out.buffer
            read = dict.fromkeys(text(load.label) for value in values for load in loads_under(value))
            yield f"{step.kind} kernel for {', '.join(step.origins) or 'a copy'}"
            yield f"    reads {', '.join(read) or 'nothing'}"
            yield f"    writes {', '.join(map(text, work.results if isinstance(work, Procedure) else [out]))}"


def _routine_lines(routine: Routine, in_script: bool = False) -> Iterator[str]:
    for place, step in enumerate(routine.steps):
        if isinstance(step, HostCall):
            native = in_script or any(script.first <= place < script.end for script in routine.scripts)
            yield f"{step.op}, {'native' if native else 'in Python'}"
            yield from (f"    {line}" for body in step.bodies.values() for line in _routine_lines(body, native))
        elif isinstance(step, Segment):
            checks = Counter("assumption" if guard.message is None else "requirement" for guard in step.guards)
            yield f"segment for the sizes {', '.join(step.tape.symbols) or 'that are fixed'}"
            yield f"    {len(step.tape.operations)} operations on them"
            yield f"    {checks['requirement']} requirement(s), {checks['assumption']} assumption(s)"
            for launch in step.launches:
                yield "    repeat" if launch.body else f"    launch {launch.kind}"
                yield from (f"        launch {inner.kind}" for inner in launch.body)


def _rows_of(kernel: Kernel) -> Iterator[LayerRow]:
    if isinstance(last := kernel.work, Planned):
        for work in (*last.earlier, last) if isinstance(last, Chain) else (last,):
            choice, banded = work.plan.choice, ", in bands" * isinstance(last, Chain)
            larger = f", or {choice.at_large_batch.name} for a large batch" if choice.at_large_batch else ""
            declined = {m.name: choice.declined[m.name] for m in METHODS if m.name in choice.declined}
            yield LayerRow(work.node.op, work.node.origins, choice.method.name + larger + banded, declined)
    elif isinstance(last, PlannedForDevice):
        usual, *others = (variant.name for variant in last.plan.variants)
        elsewhere = f", or {' or '.join(dict.fromkeys(others))} at other sizes" if others else ""
        reasons = last.plan.choice.declined
        declined = {m.name: reasons[m.name] for m in DEVICE_METHODS if m.name in reasons}
        yield LayerRow(last.node.op, last.node.origins, usual + elsewhere, declined)


def layer_lines(layers: tuple[LayerRow, ...], why: bool) -> Iterator[str]:
    for layer in layers:
        yield f"{layer.op} for {', '.join(layer.nodes)}: {layer.method}"
        yield from (f"    not {method}: {reason}" for method, reason in layer.declined.items() if why)


class Listing:
    """Runs the compiler's stages, each when it is first asked for. Each of the `STAGES` gives lines of text."""

    def __init__(self, source: Source, options: Options, why: bool = False) -> None:
        self._source, self._options, self._why = source, options, why
        self._typical = stages.typical_for(source, options)

    @cached_property
    def _read(self) -> Graph:
        return import_graph(self._source, on_device=bool(self._options.device))

    @cached_property
    def _rewritten(self) -> Outcome:
        return stages.rewritten(self._read, self._typical, self._options)

    @cached_property
    def _scheduled(self) -> Schedule:
        work, self._typical = stages.scheduled(self._rewritten.graph, self._typical, self._options)
        return work

    @cached_property
    def _planned(self) -> Schedule:
        return stages.with_methods(self._scheduled, self._typical, self._options)

    def layers(self) -> tuple[LayerRow, ...]:
        return tuple(chain(*self._planned.each_kernel(_rows_of)))

    def read(self) -> Iterator[str]:
        return _graph_lines(self._read)

    def rewrite(self) -> Iterator[str]:
        yield from _graph_lines(self._rewritten.graph)
        yield f"rules: {', '.join(f'{n} {rule}' for rule, n in self._rewritten.fired.items()) or 'none'}"

    def schedule(self) -> Iterator[str]:
        return _schedule_lines(self._scheduled)

    def methods(self) -> Iterator[str]:
        return layer_lines(self.layers(), self._why)

    def code(self) -> Iterator[str]:
        if self._options.device:
            for data in stages.generated(self._planned, self._typical, self._options).objects:
                yield from KernelSource.decoded(data).text(wide=False).splitlines()
            return
        work, target = self._planned, stages.cpu_target(self._typical, self._options)
        codes = work.each_kernel(lambda kernel: [(kernel, code) for code in generate(kernel.work, target)])
        for text, (kernel, code) in {code.text: (kernel, code) for kernel, code in chain(*codes)}.items():
            yield f"; {kernel.kind} {code.detail}".strip()
            yield from text.splitlines()

    def program(self) -> Iterator[str]:
        program = stages.generated(self._planned, self._typical, self._options)
        yield from _routine_lines(program.main)
        yield f"{len(program.objects)} functions; {len(program.extents)} weights in {len(program.weights):,} bytes"


STAGES: dict[str, Callable[[Listing], Iterator[str]]] = {
    stage.__name__: stage
    for stage in (Listing.read, Listing.rewrite, Listing.schedule, Listing.methods, Listing.code, Listing.program)
}
