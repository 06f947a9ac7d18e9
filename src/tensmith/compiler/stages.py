"""From a source to a model that runs: import, rewrite, schedule, generate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from tensmith.backends.assembly import Progress
from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.assemble import assemble
from tensmith.backends.triton.abi import Target as DeviceTarget
from tensmith.backends.triton.assemble import assemble as assemble_for_device
from tensmith.backends.triton.lowering import lower_for_device
from tensmith.frontend.read.fallback import refuse_fallbacks
from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.source import Source, load_source
from tensmith.graph.nodes import Graph
from tensmith.options import Options, Shapes, accelerator, checked_options
from tensmith.rewrite.search import superoptimize
from tensmith.runtime.built import self_contained
from tensmith.runtime.device.model import DeviceModel
from tensmith.runtime.model import Model
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import THREADS, Port, Program
from tensmith.runtime.seeds import checked_seed, seeded
from tensmith.schedule.scheduler import schedule
from tensmith.tiling.compile.calls import tiled_schedule
from tensmith.tiling.run.blending import checked_tile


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
    card = accelerator(device, precision, graphs)
    opened = load_source(source)
    options = replace(checked_options(opened, threads, shapes, strict, memory_limit), device=card)
    options = replace(options, blended_tiles=checked_tile(blended_tiles), seed=checked_seed(seed))
    if tune:
        from tensmith.compiler.tuning import tuned

        options = tuned(opened, options, partial(build_model, opened), progress)
    return build_model(opened, options, progress)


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
        refuse_fallbacks(graph)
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
    options = Options(thread_count(threads), typical=typical, device=accelerator(device, "fp32", graphs=True))
    return _model_class(options)(_assembled(graph, inputs, outputs, options, _silently), options.threads, None)


@dataclass(frozen=True)
class _Recompiler:
    reopen: Callable[[], Source]
    options: Options

    def __call__(self, supplied: frozenset[str], example: Mapping[str, int], beside: Program | None = None) -> Program:
        return build_program(self.reopen(), self.options, _silently, supplied, example, beside)


def _silently(stage: str, done: int, total: int) -> None:
    pass
