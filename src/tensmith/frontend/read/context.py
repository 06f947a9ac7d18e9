"""What all the scopes of a model share, and what one reading of it learns for the next."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import GraphProto, SparseTensorProto

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.frontend.read.limits import DENSIFIED_BYTES_LIMIT, Allowance
from tensmith.frontend.read.validation import functions_of
from tensmith.frontend.source import Source
from tensmith.graph import facts, sizes
from tensmith.graph.dtypes import Array
from tensmith.graph.facts import Check, Facts
from tensmith.graph.nodes import Value, constant
from tensmith.graph.sizes import Atom, Size


class Restart(Exception):
    """More input sizes are now known to be equal, so the model must be read again."""


class ImportContext:
    def __init__(self, source: Source, input_symbols: Iterable[str] = (), on_device: bool = False) -> None:
        self.source, self.functions, self.on_device = source, functions_of(source.proto), on_device
        self._free = [atom for name in input_symbols if (atom := sizes.as_atom(sizes.symbol(name)))]
        self._input_sizes = frozenset(self._free)
        self.solved: dict[Atom, Size] = {}  # Input sizes in terms of others.
        self.checks: dict[Size, Check] = {}  # Those that justify `solved`, and those that come before them.
        self.contrary: list[Size] = []  # Conditions at which the usual guess has led to an error.
        self.channel_block = 0  # Of ONNX Runtime's blocked layout, once a node has needed it.
        self.begin_reading()

    def begin_reading(self) -> None:
        self.allowance = Allowance(self.source.proto)
        self.plain_images: dict[Value, Value] = {}  # For those whose channels are in such blocks.
        self.guesses: list[Size] = []  # The conditions that were settled without an example to go by.

    def is_of_inputs(self, size: Size) -> bool:
        """Whether the shapes of the model's inputs alone determine it."""
        return sizes.variables(size) <= self._input_sizes

    def decide(self, condition: Size, usual: bool) -> bool:
        """As `facts.decide`, but against `usual` where that has led to an error in an earlier reading."""
        known = facts.current()
        if known.in_example(condition) is None and not (known.holds(condition) or known.holds(1 - condition)):
            self.guesses.append(condition)
        return facts.decide(condition, usual != (condition in self.contrary))

    def restart_if_solved(self, known: Facts) -> None:
        """Raises Restart if an equality among the checks gives one more input size in terms of others."""
        checks = [check for check in known.checks.values() if self.is_of_inputs(check.condition)]
        if used := [place for place, check in enumerate(checks) if self._solve(check.condition)]:
            self.checks = {check.condition: check for check in checks[: used[-1] + 1]}
            raise Restart

    def _solve(self, condition: Size) -> bool:
        atom = sizes.as_atom(condition)
        if not atom or atom.op != "zero":
            return False
        gap = sizes.substitute(atom.args[0], self.solved)
        for unknown in reversed(self._free):
            if (step := sizes.coefficient(gap, unknown)) not in (1, -1):
                continue
            answer = sizes.of_atom(unknown) - gap * step
            if sizes.never_negative(answer) and not sizes.complexity(answer):
                self.solved = {a: sizes.substitute(size, {unknown: answer}) for a, size in self.solved.items()}
                self.solved[unknown] = answer
                return True
        return False


def initializers(source: Source, graph: GraphProto) -> dict[str, Value]:
    arrays = {tensor.name: source.array(tensor) for tensor in graph.initializer}
    arrays |= {sparse.values.name: densified(source, sparse) for sparse in graph.sparse_initializer}
    return {name: constant(array, name=name) for name, array in arrays.items()}


def densified(source: Source, sparse: SparseTensorProto) -> Array:
    values, indices, shape = source.array(sparse.values), source.array(sparse.indices), tuple(sparse.dims)
    if math.prod(shape) * values.itemsize > DENSIFIED_BYTES_LIMIT:
        raise UnsupportedError(f"the sparse tensor {quoted(sparse.values.name)} is over the limit of 16 GiB when dense")
    try:
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        places = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
        if places.shape != values.shape or ((places < 0) | (places >= math.prod(shape))).any():
            raise ValueError
        dense.reshape(-1)[places] = values
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise ModelError(
            f"the sparse tensor {quoted(sparse.values.name)} is damaged: its indices do not fit its values and {shape}"
        ) from error
    return dense
