"""`tune=True`: times variants of a program on this machine, and remembers which won.

Each variant is one change to the best so far: a rule left out or favoured, a method left out, or another
tile or block size.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensmith.backends.cpu.methods.choice import METHODS, PLAIN
from tensmith.backends.cpu.plan import Planned, planned
from tensmith.backends.triton.methods import choice as device_choice
from tensmith.backends.triton.plan import Planned as PlannedForDevice
from tensmith.compiler.entry import compile_model
from tensmith.compiler.stages import cpu_target, rewritten, scheduled, with_methods
from tensmith.errors import TensmithError
from tensmith.frontend.read.model import import_graph, ports
from tensmith.frontend.snapshot import Snapshot
from tensmith.frontend.source import StoredSource
from tensmith.graph import sizes
from tensmith.graph.dtypes import FLOATS
from tensmith.graph.nodes import Graph
from tensmith.options import Options, typical_sizes
from tensmith.progress import Progress
from tensmith.rewrite.rule import RULES
from tensmith.rewrite.search import NOT_FASTER
from tensmith.runtime import cache
from tensmith.runtime.model import Model
from tensmith.schedule.scheduler import schedule
from tensmith.timing import in_turns, median_ratio, time_call

# Two programs take turns for this long, and at least this often.
SECONDS, ROUNDS = 0.4, 7
# A variant must take at most this share of the time. Anything closer is noise.
CLEARLY_FASTER = 0.98

Feeds: TypeAlias = Mapping[str, Any]


Variant: TypeAlias = Callable[[Options], Options]


def _without(rule: str, options: Options) -> Options:
    return replace(options, search=replace(options.search, disabled=(*options.search.disabled, rule)))


def _favouring(rule: str, options: Options) -> Options:
    return replace(options, search=replace(options.search, favoured=(*options.search.favoured, rule)))


def _without_method(name: str, options: Options) -> Options:
    return replace(options, without_methods=(*options.without_methods, name))


# A shorter tile wastes less on a few rows. The table's cache is the smallest that such a processor may have.
TILE_VARIANTS: dict[str, Variant] = {
    "shorter tiles": lambda c: replace(c, isa=replace(c.isa, tile_rows=max(c.isa.tile_rows - 2, 1))),
    "larger blocks": lambda c: replace(c, isa=replace(c.isa, cache=2 * c.isa.cache)),
}


def _occupying(factor: float, options: Options) -> Options:
    """A device's tiles and splits are chosen to give each core work, so other numbers of cores give others."""
    assert options.device
    hardware = options.device.hardware
    changed = replace(hardware, cores=max(int(hardware.cores * factor), 1))
    return replace(options, device=replace(options.device, hardware=changed))


DEVICE_VARIANTS: dict[str, Variant] = {"fewer tasks": partial(_occupying, 0.5), "more tasks": partial(_occupying, 3)}
_MOVES = [rule.name for rule in RULES.values() if not rule.always]
VARIANTS: dict[str, Variant] = (
    {f"without {rule}": partial(_without, rule) for rule in _MOVES}
    | {f"favouring {rule}": partial(_favouring, rule) for rule in _MOVES}
    | {f"without {method.name}": partial(_without_method, method.name) for method in METHODS}
    | {f"without {method.name}": partial(_without_method, method.name) for method in device_choice.METHODS}
    | TILE_VARIANTS
    | DEVICE_VARIANTS
)


def tuned(snapshot: Snapshot, first: Options, examples: Feeds | None, progress: Progress) -> Options:
    """The model is timed on the `examples`, or else on made-up inputs."""

    def build(options: Options) -> Model:
        return compile_model(source, options, cached=False)

    source = StoredSource(snapshot)
    graph, typical = import_graph(source), typical_sizes(ports(source)[0], first.shapes)
    device = first.device and (first.device.hardware, first.device.precision)
    setting = first.isa, first.search, device, first.threads, sorted(typical.items())
    key = cache.key_of("tuning", *setting, *_outline(graph))
    if (winners := cache.fetch(key)) is None:
        try:
            inputs = examples or _made_up(graph, typical)
            winners = _tournament(first, _finalists(graph, first, typical), build, inputs, progress)
        except _UntimeableError as error:
            warnings.warn(f"the model was not tuned, because it does not run on made-up inputs: {error}", stacklevel=2)
            return first
        cache.store(key, tuple(winners))
    for name in winners:
        first = VARIANTS[name](first)
    return first


class _UntimeableError(Exception):
    pass


def _finalists(graph: Graph, first: Options, typical: Mapping[str, int]) -> list[str]:
    """The variants that lead to different programs."""
    usual = rewritten(graph, typical, first)
    names = [f"without {rule}" for rule in _MOVES if rule in usual.fired]
    names += [f"favouring {rule}" for rule in _MOVES if NOT_FASTER in usual.declined.get(rule, ())]
    distinct = {frozenset(usual.fired.items()): ""}
    for name in names:
        distinct.setdefault(frozenset(rewritten(graph, typical, VARIANTS[name](first)).fired.items()), name)
    if first.device:
        work = with_methods(*scheduled(usual.graph, typical, first), first)
        used = work.each_kernel(lambda k: isinstance(k.work, PlannedForDevice) and k.work.plan.choice.method)
        optional = (m for m in device_choice.METHODS if m in used and m.name not in device_choice.PLAIN)
        tiles, methods = DEVICE_VARIANTS, [f"without {method.name}" for method in optional]
    else:
        work = planned(schedule(usual.graph), cpu_target(typical, first))
        chosen = work.each_kernel(lambda kernel: isinstance(kernel.work, Planned) and kernel.work.plan.choice.method)
        tiles, methods = TILE_VARIANTS, [f"without {m.name}" for m in METHODS if m in chosen and m not in PLAIN]
    return [*filter(None, distinct.values()), *methods, *(name for name, vary in tiles.items() if vary(first) != first)]


def _tournament(
    best: Options, names: Sequence[str], build: Callable[[Options], Model], feeds: Feeds, progress: Progress
) -> list[str]:
    holder, winners = build(best), []
    try:
        holder.run(feeds)
    except TensmithError as error:
        raise _UntimeableError(error) from None
    for done, name in enumerate(names):
        progress("tuning", done, len(names))
        challenger = build(options := VARIANTS[name](best))
        if time_ratio(partial(challenger.run, feeds), partial(holder.run, feeds)) < CLEARLY_FASTER:
            best, holder = options, challenger
            winners.append(name)
    return winners


def time_ratio(a: Callable[[], object], b: Callable[[], object], seconds: float = SECONDS) -> float:
    return median_ratio(*in_turns([partial(time_call, a), partial(time_call, b)], seconds, ROUNDS))


def _made_up(graph: Graph, typical: Mapping[str, int]) -> Feeds:
    """Ones are valid as an index, a mask, a size and a divisor. Floats from 0 to 1 are, as nearly anything."""
    random, feeds = np.random.default_rng(0), {}
    for value in graph.inputs:
        if not value.is_native:
            raise _UntimeableError("an input is no tensor of numbers with a known rank")
        shape = [sizes.evaluate(n, typical.__getitem__) for n in value.shape]
        feeds[value.name] = np.asarray(random.random(shape) if value.dtype in FLOATS else np.ones(shape), value.dtype)
    return feeds


def _outline(graph: Graph) -> Iterator[object]:
    """All but the values of the weights, which do not change what is fastest."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        yield node.op, [(v.type, v.node and places[v.node]) for v in node.operands]
        for name, attribute in sorted(node.attrs.items()):
            if isinstance(attribute, Graph):
                yield from _outline(attribute)
            elif isinstance(attribute, int | float | str | tuple):
                yield name, attribute
