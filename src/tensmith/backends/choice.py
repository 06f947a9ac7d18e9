"""What the methods of all back ends have in common, and the one function that picks among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from tensmith.graph.sizes import Size

Work = TypeVar("Work")
Machine = TypeVar("Machine")
# A second method for other sizes is kept only if it then takes at most this share of the first one's time.
WORTH_ANOTHER = 0.8


class BaseMethod(ABC, Generic[Work, Machine]):
    name: str

    @abstractmethod
    def declines(self, layer: Work, machine: Machine, /) -> str | None:
        """Why it cannot run the layer, whose sizes are numbers here."""

    @abstractmethod
    def cost(self, layer: Work, machine: Machine, /) -> Size: ...


M = TypeVar("M", bound=BaseMethod[Any, Any])


@dataclass(frozen=True)
class Choice(Generic[M]):
    method: M
    cost: int
    declined: Mapping[str, str]  # The reason of each other method.
    at_large_batch: M | None = None


def cheapest(
    methods: Sequence[M],
    layer: object,
    machine: object,
    ruled_out: Mapping[str, str],
    objection: Callable[[M], str | None] = lambda method: None,
) -> Choice[M]:
    """Of methods that cost the same, the earlier is taken. Only one that would win is asked for its `objection`."""
    declined = {m.name: reason for m in methods if (reason := m.declines(layer, machine) or ruled_out.get(m.name))}
    costs = {method: cast(int, method.cost(layer, machine)) for method in methods if method.name not in declined}
    best = None
    for method in sorted(costs, key=costs.__getitem__):
        if best:
            declined[method.name] = f"it would take {costs[method] / max(costs[best], 1):.2f} times as long"
        elif reason := objection(method):
            declined[method.name] = reason
        else:
            best = method
    assert best
    return Choice(best, costs[best], declined)
