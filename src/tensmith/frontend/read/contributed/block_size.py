"""How many channels are in a block of a file that ONNX Runtime saved at its full level. The file does not say."""

import warnings
from collections.abc import Sequence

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
    own = 8 if host_architecture() == "x86_64" and "avx512f" not in host_features() else 16
    shown = _shown_by(evidence.filters)
    if shown != own:  # Filters can mislead, so they are believed in silence only if they agree with this machine.
        why = "its filters suggest" if shown else "on this machine"
        warnings.warn(
            "the model is laid out for the processor on which ONNX Runtime saved it, and does not say which that was; "
            f"taking blocks of {shown or own} channels, as {why}. To be sure, use a file saved at ORT_ENABLE_EXTENDED",
            stacklevel=1,
        )
    return shown or own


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


def _shown_by(filters: Sequence[Array]) -> int | None:
    """Trained output channels differ in size, so their split is less even than either split of the inputs."""
    gaps = np.concatenate([np.zeros((3, 0)), *map(_gaps, filters)], axis=1)
    for block, own in ((16, 0), (8, 1)):
        votes = np.sign(gaps[own] - np.delete(gaps, own, axis=0))
        if (votes.sum(1) > _DECISIVE * np.sqrt(np.count_nonzero(votes, axis=1))).all():
            return block
    return None


def _gaps(filters: Array) -> Array:
    """How unevenly three splits share the energy of each pair of output channels that are 8 apart.

    In blocks of 16 the two take turns in memory, and in blocks of 8 one follows the other. The third never parts them.
    """
    with np.errstate(all="ignore"):
        parts = filters.reshape(len(filters) // 16, 2, -1, 2, 2, 8)
        energy = np.einsum("ghrqpo,ghrqpo->gophq", parts, parts, dtype=np.float64).reshape(-1, 2, 2, 2)
        halves = np.log([energy.sum(others) for others in ((2, 3), (1, 3), (1, 2))])
        gaps = np.nan_to_num(halves[..., 0] - halves[..., 1], posinf=1e3, neginf=-1e3)
    # What all pairs share comes from the input channels.
    uneven: Array = np.abs(gaps - np.median(gaps, axis=1, keepdims=True))
    return uneven
