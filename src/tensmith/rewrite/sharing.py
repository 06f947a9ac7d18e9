"""Keeps a weight that several nodes read from being copied for each of them, whichever rule would do so."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from tensmith.graph.nodes import Node, Value
from tensmith.rewrite.constants import count_of, is_constant

# For the memory of each weight, how many nodes of the model read it.
WeightUses: TypeAlias = Counter[Hashable]

BLOATS = "the weights are shared, and a copy would bloat the model"
READS_WEIGHTS = frozenset(["MatMul", "Conv", "ConvTranspose", "Gather", "StackedGather"])
# Constants up to this size are compared by content. Larger ones are weights, and are compared by identity.
SMALL_ELEMENTS = 256
# All the copies of a shared weight together may have this many elements.
_COPIED_ELEMENTS = 1 << 16


def weights_of(*nodes: Node) -> dict[Hashable, int]:
    """The elements of each, by its memory: a tied embedding and its transpose are one weight."""
    constants = (v for node in nodes if node.op in READS_WEIGHTS for v in node.operands if is_constant(v))
    return {_memory(v): count for v in constants if (count := count_of(v)) > SMALL_ELEMENTS}


def _memory(weight: Value) -> Hashable:
    return weight if weight.array is None else (weight.array.ctypes.data, weight.array.size)


def count_weight_uses(nodes: Iterable[Node]) -> WeightUses:
    return Counter(memory for node in nodes for memory in weights_of(node))


def bloats(dropped: Iterable[Node], added: Iterable[Node], uses: WeightUses) -> bool:
    """Whether new weights are held beside old ones, and would be many if each other reader of those did the same."""
    old, new = weights_of(*dropped), weights_of(*added)
    still_read = {memory: count for memory, count in old.items() if uses[memory] > 0 and memory not in new}
    growth = sum(new.values()) - sum(old.values()) + sum(still_read.values())
    # A small part of a large weight, such as a few columns, saves far more work than it takes memory.
    return any(growth * uses[memory] > max(_COPIED_ELEMENTS, count // 2) for memory, count in still_read.items())
