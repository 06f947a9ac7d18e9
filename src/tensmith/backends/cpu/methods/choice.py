"""The one function that chooses how a layer runs. The search prices products with it too."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

from tensmith.backends.choice import WORTH_ANOTHER, Choice, cheapest
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.methods.blockwise import Blockwise, BlockwiseInt8
from tensmith.backends.cpu.methods.depthwise import Depthwise
from tensmith.backends.cpu.methods.direct import Direct, Repacked
from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.methods.method import Method
from tensmith.backends.cpu.methods.narrow import Narrow
from tensmith.backends.cpu.methods.paired import Paired
from tensmith.backends.cpu.methods.short import ShortSums
from tensmith.backends.cpu.methods.sparse import Sparse
from tensmith.backends.cpu.methods.strassen import Strassen
from tensmith.backends.cpu.methods.winograd import Winograd
from tensmith.backends.cpu.methods.winograd_remade import Remade
from tensmith.graph import sizes
from tensmith.graph.sizes import Size

# The plain methods: just one of them applies to any layer, and it cannot be ruled out.
PLAIN = (Direct(), Repacked(), Depthwise(), Blockwise())
# Of methods that cost the same, the earlier is taken.
METHODS: tuple[Method, ...] = (
    *PLAIN,
    Paired(),
    Strassen(),
    Remade(2, 2),
    Remade(4, 2),
    Winograd(4, 1),
    Winograd(2, 2),
    Winograd(4, 2),
    Sparse(),
    ShortSums(),
    BlockwiseInt8(),
    Narrow("bf16"),
    Narrow("int16"),
    Winograd(2, 2, narrow_for=("bf16", "int16")),
    Winograd(4, 1, narrow_for=("bf16", "int16")),
    Winograd(4, 2, narrow_for=("bf16",)),
)
# Costs are also compared at this multiple of the typical batch. A second method needs its own copy of the weights.
LARGE_BATCH = 16


def choose(
    layer: Layer, isa: InstructionSet, typical: Callable[[Size], int], ruled_out: Mapping[str, str] | None = None
) -> Choice[Method]:
    """The cheapest method at the typical sizes. `ruled_out` gives the caller's own reasons against some."""
    usual = _cheapest(layer.at(typical), isa, ruled_out or {})
    if isinstance(layer.batch, int) or layer.weights is None:
        return usual
    larger = replace(layer, batch=layer.batch * LARGE_BATCH).at(typical)
    other = _cheapest(larger, isa, ruled_out or {})
    pays = other.cost < WORTH_ANOTHER * cast(int, usual.method.cost(larger, isa))
    return replace(usual, at_large_batch=other.method) if pays else usual


def _cheapest(layer: Layer, isa: InstructionSet, ruled_out: Mapping[str, str]) -> Choice[Method]:
    plain = {method.name for method in PLAIN}
    others = {name: reason for name, reason in ruled_out.items() if name not in plain}
    return cheapest(METHODS, layer, isa, others, lambda method: method.inaccurate(layer) if layer.weights else None)


def conditions(choice: Choice[Method], layer: Layer, isa: InstructionSet) -> list[tuple[Method, Size]]:
    """The methods that the program holds, each with the condition on the sizes under which it runs."""
    if choice.at_large_batch is None:
        return [(choice.method, 1)]
    usual = sizes.at_least(choice.at_large_batch.cost(layer, isa), choice.method.cost(layer, isa))
    return [(choice.method, usual), (choice.at_large_batch, 1 - usual)]
