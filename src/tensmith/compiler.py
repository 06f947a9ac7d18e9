"""From a source to a model that runs: import, rewrite, schedule, generate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from tensmith.backends.assembly import Progress
from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.assemble import assemble
from tensmith.backends.cpu.isa import InstructionSet, best_for_host
from tensmith.backends.triton.abi import Target as DeviceTarget
from tensmith.backends.triton.assemble import assemble as assemble_for_device
from tensmith.backends.triton.lowering import lower_for_device
from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.frontend.onnx_import import axis_symbol, import_graph, ports
from tensmith.frontend.source import Source, load_source
from tensmith.graph import sizes
from tensmith.graph.nodes import Graph
from tensmith.ops.build import flops_of
from tensmith.rewrite.search import Settings, superoptimize
from tensmith.runtime.built import self_contained
from tensmith.runtime.device.device import Device, open_device
from tensmith.runtime.device.model import DeviceModel
from tensmith.runtime.feeds import check_names
from tensmith.runtime.model import Model
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import THREADS, Fallback, Port, Program
from tensmith.runtime.streams import checked_seed, seeded
from tensmith.runtime.tiled.blending import checked_tile
from tensmith.runtime.tiled.limits import in_bytes
from tensmith.schedule.lowering import lower
from tensmith.schedule.scheduler import schedule
from tensmith.tiling.calls import tiled_schedule

Shapes = Mapping[str, Sequence[int]]

# Without a hint, costs are reckoned for one example whose other dynamic axes have this length.
TYPICAL_LENGTH = 128


@dataclass(frozen=True)
class Options:
    threads: int
    strict: bool = False
    typical: Mapping[str, int] = field(default_factory=dict)
    isa: InstructionSet = field(default_factory=best_for_host)
    search: Settings = field(default_factory=Settings)
    device: Device | None = None  # None for the CPU.
    memory_limit: int | None = None
    blended_tiles: tuple[int, ...] | None = None
    seed: int | None = None


def compile_with_progress(
    source: Any,
    progress: Progress,
    *,
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "fp32",
    shapes: Shapes | None = None,
    tune: bool = False,
    strict: bool = False,
    graphs: bool = True,
    memory_limit: int | str | None = None,
    blended_tiles: int | Sequence[int] | None = None,
    seed: int | None = None,
) -> Model:
    accelerator = _accelerator(device, precision, graphs)
    opened = load_source(source)
    options = replace(checked_options(opened, threads, shapes, strict, memory_limit), device=accelerator)
    options = replace(options, blended_tiles=checked_tile(blended_tiles), seed=checked_seed(seed))
    return build_model(opened, _tuned(opened, options, progress) if tune else options, progress)


def _accelerator(device: str, precision: str, graphs: bool) -> Device | None:
    if device != "cpu":
        return open_device(device, precision, graphs)
    if precision != "fp32":
        raise InputError(f'precision {quoted(str(precision))} is not available on the CPU. Use "fp32".')
    return None


def _assembled(
    graph: Graph,
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    options: Options,
    progress: Progress,
    beside: Program | None = None,
) -> Program:
    graph = lower_for_device(graph) if options.device else graph
    work, typical = (
        tiled_schedule(graph, options.typical) if options.memory_limit else (schedule(graph), options.typical)
    )
    if device := options.device:
        return assemble_for_device(
            work, inputs, outputs, DeviceTarget(device.hardware, device.precision, typical), progress
        )
    target = Target(options.isa, {**typical, THREADS: options.threads})
    return assemble(work, inputs, outputs, target, progress, beside)


def _model_class(options: Options) -> Callable[..., Model]:
    return partial(DeviceModel, options.device) if options.device else Model


def _tuned(source: Source, options: Options, progress: Progress) -> Options:
    from tensmith.tuning import Choice, tuned

    def having(choice: Choice) -> Options:
        device = options.device and choice.device and replace(options.device, hardware=choice.device[0])
        return replace(options, isa=choice.isa, search=choice.search, device=device)

    best = tuned(
        import_graph(source),
        Choice(
            options.isa, options.search, (device.hardware, device.precision) if (device := options.device) else None
        ),
        lambda choice: build_model(source, having(choice)),
        typical=options.typical,
        threads=options.threads,
        feeds=source.examples,
        progress=progress,
    )
    return having(best)


def checked_options(
    source: Source, threads: int | None, shapes: Shapes | None, strict: bool, memory_limit: int | str | None = None
) -> Options:
    limit = None if memory_limit is None else in_bytes(memory_limit, "memory_limit")
    return Options(thread_count(threads), strict, typical_sizes(ports(source)[0], shapes), memory_limit=limit)


def build_model(source: Source, options: Options, progress: Progress | None = None) -> Model:
    program = build_program(source, options, progress or _silently)
    recompile = _Recompiler(source.reopener(), options) if program.may_need_another else None
    return _model_class(options)(program, options.threads, recompile)


def programs_for_file(source: Source, options: Options, progress: Progress, hinted: bool) -> list[Program]:
    """They are not loaded, so they may be for any processor. If `hinted`, they surely cover the typical sizes."""
    first = build_program(source, options, progress)
    return self_contained(first, _Recompiler(lambda: source, options), [options.typical] if hinted else [])


def build_program(
    source: Source,
    options: Options,
    progress: Progress,
    supplied: Collection[str] = (),
    example: Mapping[str, int] | None = None,
    beside: Program | None = None,
) -> Program:
    progress("reading the model", 0, 1)
    graph = import_graph(source, supplied, example, general=beside is not None)
    if options.strict:
        _refuse_fallbacks(graph)
    graph = superoptimize(
        graph,
        target="kernels",
        typical=options.typical,
        progress=lambda done, total: progress("searching", done, total),
        **asdict(options.search),
    ).graph
    inputs, outputs = ports(source, supplied)
    program = _assembled(graph, inputs, outputs, options, progress, beside)
    every_input = ports(source, [declared.name for declared in source.proto.graph.input])[0]
    program = replace(program, memory_limit=options.memory_limit, blended_tiles=options.blended_tiles)
    return replace(seeded(program, options.seed), defaults=tuple(port for port in every_input if port not in inputs))


def compile_graph(graph: Graph, typical: Mapping[str, int], device: str, threads: int) -> Model:
    """For a graph that was built in code, assumes nothing and needs no rewriting."""
    inputs = tuple(Port(value.name, value.dtype, None) for value in graph.inputs)
    outputs = tuple(Port(name, None, None) for name in graph.output_names)
    options = Options(thread_count(threads), typical=typical, device=_accelerator(device, "fp32", graphs=True))
    return _model_class(options)(_assembled(graph, inputs, outputs, options, _silently), options.threads, None)


@dataclass(frozen=True)
class _Recompiler:
    reopen: Callable[[], Source]
    options: Options

    def __call__(self, supplied: frozenset[str], example: Mapping[str, int], beside: Program | None = None) -> Program:
        return build_program(self.reopen(), self.options, _silently, supplied, example, beside)


def _silently(stage: str, done: int, total: int) -> None:
    pass


def _fallbacks(graph: Graph) -> list[Fallback]:
    found = []
    for node in graph.nodes:
        if node.op == "Fallback":
            found.append(Fallback(next(iter(node.origins), ""), node.attrs["op"], node.attrs["reason"]))
        found += [each for a in node.attrs.values() if isinstance(a, Graph) for each in _fallbacks(a)]
    return found


def _refuse_fallbacks(graph: Graph) -> None:
    if by_operator := {fallback.op: fallback for fallback in reversed(_fallbacks(graph))}:
        listed = "; ".join(f"{quoted(op)} (node {quoted(f.node)}: {f.reason})" for op, f in sorted(by_operator.items()))
        raise UnsupportedError(f"strict mode refuses operators that would run outside generated code: {listed}")


def typical_sizes(inputs: Sequence[Port], shapes: Shapes | None) -> dict[str, int]:
    """A value for the symbol of each input axis."""
    check_names(shapes or {}, inputs, "input")
    typical: dict[str, int] = {}
    for port in inputs:
        rank = len(port.shape or ())
        given = (shapes or {}).get(port.name, (1, *[TYPICAL_LENGTH] * rank)[:rank])
        if port.shape is not None and (len(given) != rank or any(int(n) != n or n < 0 for n in given)):
            raise InputError(f"the shape for input {quoted(port.name)} must be {rank} whole numbers, not {given!r}")
        typical |= {axis_symbol(port.name, axis): int(n) for axis, n in enumerate(given)}
    return typical


def count_flops(source: Any, shapes: Shapes | None = None) -> int:
    """Of the model as it is written, a multiply-add counting as two. Subgraphs and fallbacks are left out."""
    opened = load_source(source)
    typical = typical_sizes(ports(opened)[0], shapes)
    graph = import_graph(opened, example=typical)
    with graph.facts.active():
        total = sizes.total(map(flops_of, lower(graph).nodes))
    if any(variable.label not in typical for variable in sizes.variables(total)):
        raise UnsupportedError("the model's amount of work depends on the values of its inputs")
    return sizes.evaluate(total, typical.__getitem__)
