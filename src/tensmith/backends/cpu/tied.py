"""Tied embeddings: a table that a product multiplies by too is stored once, packed, and lookups read it there."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from tensmith.backends.cpu.methods.layer import Layer
from tensmith.backends.cpu.panels import Reader
from tensmith.backends.loop_nests import loads_under
from tensmith.graph import expr, sizes
from tensmith.graph.expr import Expr
from tensmith.ops.tensor import loop_variables
from tensmith.schedule.storage import Buffer
from tensmith.schedule.weights import Constant
from tensmith.schedule.work import Loops, Schedule, Tuned

# A packed table is slower to look up in, which a small saving is not worth.
SMALLEST_BYTES = 1 << 20


def _values(work: Loops | Tuned) -> list[Expr]:
    if isinstance(work, Loops):
        return [store.value for store in work.stores]
    return [work.epilogue[loop_variables(work.out.shape)]]


class Tables:
    """The matrices that a schedule looks up in: floats, or codes and their scales."""

    def __init__(self, schedule: Schedule) -> None:
        loads = chain(*schedule.each_kernel(lambda kernel: loads_under(*_values(kernel.work))))
        looked_up = {load.label: None for load in loads if sizes.data_sources(load.indices[0])}
        # For each table as a layer would hold it: the table, and whether that is transposed.
        self._tables: dict[Constant, list[tuple[Buffer, bool]]] = {}
        self._packed: dict[Buffer, tuple[Reader, bool]] = {}
        for table in looked_up:
            if table.contents and len(table.shape) == 2:
                array = table.contents.source.array
                for transposed, matrix in enumerate((array, array.T)):
                    self._tables.setdefault(Constant(matrix), []).append((table, bool(transposed)))

    def shares(self, layer: Layer) -> bool:
        if not (layer.weights and self._tables) or (not layer.coding and layer.known.array.nbytes < SMALLEST_BYTES):
            return False
        return Constant(layer.known.array if layer.coding else layer.known.array.squeeze()) in self._tables

    def serve(self, readers: Mapping[Constant, Reader]) -> None:
        for matrix, reader in readers.items():
            self._packed |= {table: (reader, transposed) for table, transposed in self._tables.get(matrix, ())}

    def _redirected(self, e: Expr) -> Expr:
        if e.op != "load" or e.label not in self._packed:
            return e
        reader, transposed = self._packed[e.label]
        position = sizes.unflatten(e.indices[0], e.label.shape)
        return reader(*position[:: -1 if transposed else 1]).to(e.dtype)

    def redirected(self, work: Loops | Tuned) -> Loops | Tuned:
        def rewritten(value: Expr) -> Expr:
            return expr.rewrite(value, self._redirected)

        if not self._packed or not any(load.label in self._packed for load in loads_under(*_values(work))):
            return work
        if isinstance(work, Loops):
            return replace(work, stores=tuple(replace(store, value=rewritten(store.value)) for store in work.stores))
        return replace(work, epilogue=replace(work.epilogue, at=lambda *i: rewritten(work.epilogue[i])))
