"""The stages of the compiler, in order: read, rewrite, schedule, then generate code and pack weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import asdict, replace

from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.assemble import assemble
from tensmith.compiler.entry import model_for
from tensmith.frontend.read.fallback import refuse_fallbacks
from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.source import Source
from tensmith.graph.nodes import Graph
from tensmith.options import Options, typical_sizes
from tensmith.progress import Progress, silently
from tensmith.rewrite.search import superoptimize
from tensmith.runtime.model import Model
from tensmith.runtime.program import THREADS, Port, Program
from tensmith.runtime.seeds import seeded
from tensmith.runtime.spool import Spool
from tensmith.schedule.scheduler import schedule


def build_program(
    source: Source,
    options: Options,
    progress: Progress = silently,
    supplied: Collection[str] = (),
    example: Mapping[str, int] | None = None,
    beside: Program | None = None,
    spool: Spool | None = None,
) -> Program:
    progress("reading the model", 0, 1)
    typical = typical_sizes(ports(source)[0], options.shapes)
    graph = import_graph(source, supplied, example, general=beside is not None)
    if options.strict:
        refuse_fallbacks(graph)
    graph = superoptimize(
        graph,
        target="kernels",
        typical=typical,
        progress=lambda done, total: progress("searching", done, total),
        **asdict(options.search),
    ).graph
    inputs, outputs = ports(source, supplied)
    program = _assembled(graph, inputs, outputs, typical, options, progress, spool or Spool(), beside)
    every_input = ports(source, [declared.name for declared in source.outline.proto.graph.input])[0]
    program = replace(program, memory_limit=options.memory_limit, blended_tiles=options.blended_tiles)
    return replace(seeded(program, options.seed), defaults=tuple(port for port in every_input if port not in inputs))


def _assembled(
    graph: Graph,
    inputs: tuple[Port, ...],
    outputs: tuple[Port, ...],
    typical: Mapping[str, int],
    options: Options,
    progress: Progress,
    spool: Spool,
    beside: Program | None = None,
) -> Program:
    from tensmith.backends.triton.abi import Target as DeviceTarget
    from tensmith.backends.triton.assemble import assemble as assemble_for_device
    from tensmith.backends.triton.lowering import lower_for_device
    from tensmith.tiling.compile.calls import tiled_schedule

    graph = lower_for_device(graph) if options.device else graph
    work, typical = tiled_schedule(graph, typical) if options.memory_limit else (schedule(graph), typical)
    with closing(spool):
        if device := options.device:
            return assemble_for_device(
                work, inputs, outputs, DeviceTarget(device.hardware, device.precision, typical), progress, spool
            )
        target = Target(options.isa, {**typical, THREADS: options.threads})
        return assemble(work, inputs, outputs, target, progress, spool, beside)


def compile_graph(graph: Graph, typical: Mapping[str, int], device: str, threads: int) -> Model:
    """For a graph that was built in code, assumes nothing and needs no rewriting."""
    inputs = tuple(Port(value.name, value.dtype, None) for value in graph.inputs)
    outputs = tuple(Port(name, None, None) for name in graph.output_names)
    options = Options.of(device, threads=threads)
    return model_for(options, _assembled(graph, inputs, outputs, typical, options, silently, Spool()), None)
