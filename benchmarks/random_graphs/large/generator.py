"""One seed gives one model, hostile inputs for it, and the options to compile it with."""

from dataclasses import dataclass, replace

import onnx

from benchmarks.random_graphs.large import motifs
from benchmarks.random_graphs.large.builder import LargeBuilder
from benchmarks.random_graphs.large.inputs import hostile_feeds
from benchmarks.random_graphs.large.layers import BANDS, LARGE, MIDDLING, WINOGRAD
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.options import Options

# So many seeds in a row differ only in their weights and inputs. They share machine code, which is most of the cost.
RELATIVES = 3


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feed_sets: dict  # By their kind.
    channel_axis: int
    options: Options
    description: str


def _options(b, pairing):
    """The best row of the table is taken most often. What a seed gives here therefore depends on the processor."""
    rows = [row for row in INSTRUCTION_SETS.values() if row.runs_here()]
    place = b.random.random()
    # Any row may pair, and run Strassen on few rows: whether that gains there does not matter.
    isa = replace(rows[int(place**2 * len(rows))], pairs=b.chance(pairing), strassen_fetch=0)
    return Options(b.pick(1, 2), isa=isa, arithmetic="plain" if b.chance(0.1) else "fast")


def _composed(b, layer, is_chain):
    """The output, and the names of the motifs on the way to it."""
    if b.chance(0.04):
        return motifs.beyond_half(b, layer), ["beyond_half"]
    end, y, used = b.pick(*motifs.ENDS), None, []
    b.favoured += motifs.FAVOURED_BY.get(end, [])
    for table in motifs.BEFORE, [motifs.inverted_residual] if is_chain else motifs.CORES, motifs.AFTER, [end]:
        x, y = y, None
        while not y:
            step = b.pick(*table)
            y = b.attempt(lambda b, x, step=step: step(b, layer, x) if x else step(b, layer), x)
        used.append(step.__name__)
    return y, used


def large_graph(seed: int) -> Case:
    b = LargeBuilder(seed // RELATIVES, seed)
    menu = b.pick(*[LARGE] * 7, *[MIDDLING] * 4, *[WINOGRAD] * 8, BANDS)
    layer, options = b.pick(*menu), _options(b, 0.85 if menu is MIDDLING else 0.2)
    if b.chance(0.3) or options.is_plain:
        batch = layer.positions[0] + (options.is_plain and layer.positions[0] < 3)
        b.axes[sizes := (batch, 1, batch)] = "batch"
        layer = replace(layer, positions=(sizes, *layer.positions[1:]))

    y, used = _composed(b, layer, menu is BANDS)
    model, (ordinary, *_) = b.finish([y])
    if b.chance(0.8):
        options = replace(options, shapes={name: x.shape for name, x in ordinary.items()})
    target = f"{options.isa.name}{' with pairs' * options.isa.pairs}, {options.arithmetic}"
    description = f"{' > '.join(used)}; weights {', '.join(b.kinds)}; {target}"
    return Case(model, hostile_feeds(b, ordinary, layer.channel_axis), layer.channel_axis, options, description)
