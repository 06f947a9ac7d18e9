"""How many channels are in a block of a file that ONNX Runtime saved at its full level. The file does not say."""

import math
import warnings

import numpy as np
from onnx import GraphProto, NodeProto

from tensmith.errors import ModelError
from tensmith.frontend.source import Source
from tensmith.frontend.structure import all_nodes, needed_in_order, subgraphs
from tensmith.graph.dtypes import Array
from tensmith.runtime.system import host_architecture, host_features

BLOCKED = "com.microsoft.nchwc"
_BLOCKS = frozenset([8, 16])
# Standard deviations by which the filters must favour one size. Chance gets that far once in 500 million files.
_DECISIVE = 6


def block_size(source: Source) -> int:
    """From the shapes, or else from the filters, or else this machine's, which ONNX Runtime would take in any case."""
    main = source.proto.graph
    evidence = _Evidence(source)
    for graph in (main, *(body for node in all_nodes(main.node) for body in subgraphs(node))):
        evidence.gather(graph)
    if not evidence.possible:
        raise ModelError("its channels fit blocks of neither 8 nor 16")
    if len(evidence.possible) == 1:
        return min(evidence.possible)
    votes = np.concatenate([np.zeros(0), *map(_votes, evidence.filters)])
    if abs(votes.sum()) > _DECISIVE * math.sqrt(np.count_nonzero(votes)):
        return 16 if votes.sum() > 0 else 8
    own = 8 if host_architecture() == "x86_64" and "avx512f" not in host_features() else 16
    warnings.warn(
        f"the model is laid out for the processor on which ONNX Runtime saved it, and does not show which that was; "
        f"taking blocks of {own} channels, as on this one. If it was another, use a file saved at ORT_ENABLE_EXTENDED",
        stacklevel=1,
    )
    return own


class _Evidence:
    def __init__(self, source: Source) -> None:
        self.source, self.possible = source, set(_BLOCKS)
        self.filters: list[Array] = []
        self._stored: dict[str, Array] = {}
        self._blocked: dict[str, int] = {}  # With the number of channels, or 0 where that is not plain.

    def gather(self, graph: GraphProto) -> None:
        self._stored |= {tensor.name: self.source.array(tensor) for tensor in graph.initializer}
        for place in needed_in_order(graph.node, (output.name for output in graph.output))[0]:
            node = graph.node[place]
            if node.input and (node.domain == BLOCKED or any(name in self._blocked for name in node.input)):
                self._note(node)

    def _note(self, node: NodeProto) -> None:
        numbers, channels = {a.name: a.i for a in node.attribute}, self._blocked.get(node.input[0], 0)
        second = self._stored.get(node.input[1]) if len(node.input) > 1 else None
        if node.op_type == "ReorderOutput":
            if channels:
                self.possible &= {b for b in _BLOCKS if 0 <= channels - numbers.get("channels", 0) < b}
            return
        if node.op_type == "Conv" and second is not None and second.ndim == 4:
            channels, inputs = second.shape[:2]
            if node.input[0] not in self._blocked:  # Fewer channels than a block holds are read as they are.
                self.possible &= {b for b in _BLOCKS if inputs < b}
            elif inputs > 1:
                self.possible &= {b for b in _BLOCKS if inputs % b == 0}
                self.filters.append(second)
            self.possible &= {b for b in _BLOCKS if channels % b == 0}
        elif node.op_type == "Reshape" and second is not None and second.shape == (5,):
            self.possible &= {int(second[-1])}
        self._blocked.update(dict.fromkeys(node.output, 0 if node.op_type in ("Concat", "Reshape") else channels))


def _votes(filters: Array) -> Array:
    """+1 for blocks of 16 and -1 for blocks of 8, from each pair of output channels that are 8 apart.

    Trained channels differ in size. In blocks of 16 the two take turns in memory; in blocks of 8 one follows the other.
    """
    with np.errstate(all="ignore"):
        parts = filters.reshape(len(filters) // 16, 2, -1, 2, 8)
        energy = np.log(np.einsum("ghrpo,ghrpo->gohp", parts, parts, dtype=np.float64)).reshape(-1, 2, 2)
        gaps = np.stack([(energy[:, :, 0] - energy[:, :, 1]).sum(1), (energy[:, 0] - energy[:, 1]).sum(1)])
        gaps = np.nan_to_num(gaps, posinf=1e3, neginf=-1e3)
        # What all pairs share comes from the input channels.
        taking_turns, following = np.abs(gaps - np.median(gaps, axis=1, keepdims=True))
    votes: Array = np.sign(taking_turns - following)
    return votes
