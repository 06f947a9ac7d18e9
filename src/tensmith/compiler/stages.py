"""The stages of the compiler. `build_program` runs them in order, and `tensmith inspect --stage` shows each."""

import gc
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensmith.backends.choice import BaseMethod
from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.assemble import assemble, pool_code
from tensmith.backends.cpu.bands import chained
from tensmith.backends.cpu.methods.choice import METHODS
from tensmith.backends.cpu.narrow_buffers import with_narrow_buffers
from tensmith.backends.cpu.objects import architecture_of
from tensmith.backends.cpu.plan import planned
from tensmith.backends.weight_store import WeightStore
from tensmith.compiler.last_position import at_last_position, last_port
from tensmith.frontend.read.fallback import refuse_fallbacks
from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.source import Source
from tensmith.frontend.widening import widened_graph
from tensmith.graph.nodes import Graph
from tensmith.options import Options, typical_sizes
from tensmith.progress import Progress, silently
from tensmith.rewrite.costs import KernelCosts
from tensmith.rewrite.search import Outcome, superoptimize
from tensmith.runtime.program import APART, THREADS, Program
from tensmith.runtime.seeds import seeded
from tensmith.runtime.spool import Spool
from tensmith.runtime.trust import gathering_unchecked
from tensmith.runtime.workers import Workers
from tensmith.schedule.scheduler import schedule
from tensmith.schedule.work import Schedule

if TYPE_CHECKING:
    from tensmith.backends.triton.abi import Target as DeviceTarget

Typical = Mapping[str, int]


def build_program(
    source: Source,
    options: Options,
    progress: Progress = silently,
    supplied: Collection[str] = (),
    example: Mapping[str, int] | None = None,
    beside: Program | None = None,
    spool: Spool | None = None,
) -> Program:
    """The weights are packed into `spool`. The arguments before it are those of `built.Recompile`."""
    progress("reading the model", 0, 1)
    with Workers() as meanwhile, gathering_unchecked() as unchecked:
        if not (
            options.device or options.library_system
        ):  # The other cores have nothing else to do until there are kernels.
            meanwhile.start(pool_code, architecture_of(options.isa))
        typical = typical_for(source, options)
        graph = import_graph(source, supplied, example, general=beside is not None, on_device=bool(options.device))
        if options.strict:
            refuse_fallbacks(graph)
        graph = rewritten(at_last_position(graph, options.last_position), typical, options, progress).graph
        work, typical = scheduled(graph, typical, options)
        work = with_methods(work, typical, options)
        del graph
        gc.collect(0)  # The earlier graphs may hold weights that were only a step on the way.
        program = generated(work, typical, options, progress, spool, beside or source.extends, meanwhile)

    inputs, outputs = ports(source, supplied)
    every_input = ports(source, [declared.name for declared in source.outline.proto.graph.input])[0]
    return replace(
        seeded(program, options.seed),
        inputs=inputs,
        outputs=tuple(last_port(port) if port.name in options.last_position else port for port in outputs),
        defaults=tuple(port for port in every_input if port not in inputs),
        memory_limit=options.memory_limit,
        blended_tiles=options.blended_tiles,
        unchecked=tuple(sorted(unchecked)),
    )


def typical_for(source: Source, options: Options) -> Typical:
    """Plain arithmetic takes no hint, since that could change the order of a sum."""
    hinted = typical_sizes(inputs := ports(source)[0], options.shapes)
    return typical_sizes(inputs, None) if options.is_plain else hinted


def rewritten(graph: Graph, typical: Typical, options: Options, progress: Progress = silently) -> Outcome:
    if options.device:
        from tensmith.rewrite.device_costs import DeviceCosts

        price: KernelCosts = DeviceCosts(typical, device_target(typical, options))
    else:
        price = KernelCosts(typical, options.isa, _ruled_out(options, METHODS))
    settings = replace(options.search, exact=options.is_plain)
    return superoptimize(
        widened_graph(graph), settings, target="kernels", typical=typical, price=price, progress=progress
    )


def _ruled_out(options: Options, methods: Iterable[BaseMethod[Any, Any]]) -> dict[str, str]:
    if options.is_plain:
        return {method.name: 'the arithmetic is "plain"' for method in methods}
    return dict.fromkeys(options.without_methods, "it is switched off")


def scheduled(graph: Graph, typical: Typical, options: Options) -> tuple[Schedule, Typical]:
    """Tiling adds symbols, so the typical sizes come back with theirs."""
    if options.device:
        from tensmith.backends.triton.lowering import lower_for_device

        graph = lower_for_device(graph)
    if options.memory_limit:
        from tensmith.tiling.compile.calls import tiled_schedule

        return tiled_schedule(graph, typical)
    return schedule(graph, in_place=True), typical


def cpu_target(typical: Typical, options: Options) -> Target:
    symbols = {**typical, **APART, THREADS: options.threads}
    return Target(options.isa, _ruled_out(options, METHODS), options.is_plain, symbols=symbols)


def device_target(typical: Typical, options: Options) -> "DeviceTarget":
    from tensmith.backends.triton.abi import Target as DeviceTarget
    from tensmith.backends.triton.methods.choice import METHODS

    device = options.device
    assert device
    ruled_out, symbols = _ruled_out(options, METHODS), {**typical, **APART}
    return DeviceTarget(device.hardware, device.precision, options.is_plain, ruled_out=ruled_out, symbols=symbols)


def with_methods(work: Schedule, typical: Typical, options: Options) -> Schedule:
    if options.device:
        from tensmith.backends.triton.plan import planned as planned_for_device

        return planned_for_device(work, device_target(typical, options))
    target = cpu_target(typical, options)
    return with_narrow_buffers(planned(work, target), target).with_steps(partial(chained, target=target))


def generated(
    work: Schedule,
    typical: Typical,
    options: Options,
    progress: Progress = silently,
    spool: Spool | None = None,
    beside: Program | None = None,
    meanwhile: Workers | None = None,
) -> Program:
    """Code and weights, without the ports. `meanwhile` may have begun the pool's code."""
    with closing(spool or Spool()) as spool, Workers(progress) as workers:
        store = WeightStore(spool, workers, beside)
        if options.device:
            from tensmith.backends.triton.assemble import assemble as assemble_for_device

            return assemble_for_device(work, device_target(typical, options), store)
        if options.library_system:
            from tensmith.backends.cpu.library.linking import assemble as assemble_for_library

            return assemble_for_library(work, cpu_target(typical, options), store, workers, options.library_system)
        program = assemble(work, cpu_target(typical, options), store, workers)
    if meanwhile:
        meanwhile.wait()
    return replace(program, pool=pool_code(architecture_of(options.isa)))
