"""What the ways to prune take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensmith.graph.nodes import Graph, Value
from tensmith.tools.compress.evaluation import Baseline
from tensmith.tools.compress.layers import Layer
from tensmith.tools.compress.network import Network
from tensmith.tools.compress.ranking import harms_of, spread_amounts
from tensmith.tools.compress.samples import Samples


@dataclass(frozen=True)
class Request:
    """With `spread_by`, the amount is shared out by the harm that it does to that model."""

    amount: float
    samples: Samples
    refit: bool = True
    spread_by: Baseline | None = None

    @property
    def refits(self) -> bool:
        return bool(self.refit and self.samples and self.amount)

    def amounts(
        self,
        network: Network,
        build: Callable[[Layer, Value], Value],
        units: Sequence[Sequence[Layer]],
        sizes: Sequence[int],
    ) -> list[float]:
        """For each unit. `build` gives a layer as it is after losing `amount`."""
        if not self.spread_by or not any(units):
            return [self.amount] * len(units)
        return [*map(float, spread_amounts(self.amount, sizes, harms_of(network, self.spread_by, build, units)))]


class Pruned(NamedTuple):
    graph: Graph
    kept: dict[Layer, int]  # The weights of each layer that are there and are not 0.
