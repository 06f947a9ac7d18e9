"""Runs a script. The interpreter stops only to ask for memory, to let signals be seen, or to report an error."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.runtime import call as layout
from tensmith.runtime import segment as segments
from tensmith.runtime.memory import aligned_bytes, aligned_copy, kernel_ready, words_of
from tensmith.runtime.program import Script, Stop
from tensmith.runtime.segment import BrokenAssumption, Engine, Frame, LoadedSegment
from tensmith.runtime.stopping import checkpoint
from tensmith.tiling.run.runner import check_untiled, usable

# Blocks are kept for the next call unless they add up to more than this.
KEPT_BYTES = 1 << 26
# A free block of this power of two or more is given back when a larger one is needed, as by a tensor that grows.
_LARGE_POWER = 20
# A pause takes microseconds, and small kernels run far below the rate that a piece's work is reckoned at.
_PAUSES_IN_A_PIECE = 16
_NO_LIMIT = 2**63 - 1
_BASES = layout.SCRIPT_CALL + layout.BASES


class _Memory:
    """What one run in flight owns, other than its arena."""

    def __init__(self, initial: Array) -> None:
        self.array = aligned_bytes(initial.nbytes).view(np.int64)
        self.array[:] = initial
        self.words, self.address = words_of(self.array), ctypes.c_void_p(self.array.ctypes.data)
        self.blocks: dict[int, Array] = {}
        self.block_bytes = 0

    def number(self, cell: int) -> int:
        return (self.words[cell + 1] << 64) + self.words[cell] % 2**64

    def add_block(self, power: int) -> None:
        words = self.words
        for smaller in range(_LARGE_POWER, power):
            while address := words[layout.FREE_BLOCKS + smaller]:
                words[layout.FREE_BLOCKS + smaller] = int(self.blocks.pop(address)[layout.NEXT_BLOCK])
                self.block_bytes -= 1 << smaller
        block = aligned_bytes(8 * layout.BLOCK_WORDS + (1 << power)).view(np.int64)
        block[layout.POWER], block[layout.NEXT_BLOCK] = power, 0
        self.blocks[address := block.ctypes.data] = block
        words[layout.FREE_BLOCKS + power] = address
        self.block_bytes += 1 << power


class LoadedScript:
    def __init__(self, script: Script, loaded: Sequence[LoadedSegment], engine: Engine, limit: int | None) -> None:
        """`loaded` are all the segments within its steps. `limit` is the model's `memory_limit`."""
        self.script, self._segments, self._engine, self._limit = script, loaded, engine, limit
        self._code = aligned_copy(script.code)
        self._code_address = ctypes.c_void_p(self._code.ctypes.data)
        self._initial = initial = np.frombuffer(script.memory, np.int64).copy()
        initial[layout.SCRIPT_CALL + layout.CALL_POOL] = engine.pool.address
        initial[_BASES + layout.WEIGHTS] = engine.weights.ctypes.data
        initial[layout.MEMORY_LIMIT] = min(usable(limit), _NO_LIMIT) if limit else _NO_LIMIT
        for word, array in script.constants:
            initial[word] = array.ctypes.data
        for each, table in zip(loaded, script.tables, strict=True):
            if table:  # A branch that cannot run has none.
                each.link(initial[table:])
        self._idle: list[_Memory] = []

    def run(self, slots: list[Any], symbols: dict[str, int], out: Mapping[int, Array] | None) -> bool:
        """Fills the slots of its outputs with new arrays, or those of `out`. If it gives False, Python must instead."""
        script, engine = self.script, self._engine
        arrays: list[Any] = []
        for slot, dtype, rank in script.inputs:
            array = kernel_ready(np.asarray(slots[slot]))
            if array.dtype != dtype or array.ndim != rank:
                return False
            arrays.append(array)
        arrays += [None] * len(script.outputs)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = _Memory(self._initial)
        try:
            for name, word in script.needed:
                memory.words[word] = symbols[name]
        except (KeyError, ValueError):  # Only a branch that is not taken needs it, or it is beyond 64 bits.
            return False
        frame = engine.frame()
        try:
            if not self._interpret(memory, frame, arrays, out):
                return False
        except BrokenAssumption:
            self._note_symbols(memory, symbols)
            raise
        finally:
            engine.idle.append(frame)
        if script.symbols_outlive:
            self._note_symbols(memory, symbols)
        for slot, array in zip(script.outputs, arrays[len(script.inputs) :], strict=True):
            slots[slot] = array
        # A run that ended early still holds references, so only this one's memory is used again.
        if memory.block_bytes <= (0 if self._limit else KEPT_BYTES):
            self._idle.append(memory)
        return True

    def _note_symbols(self, memory: _Memory, symbols: dict[str, int]) -> None:
        found = ((name, memory.number(cell)) for name, cell in self.script.bound)
        symbols.update((name, n) for name, n in found if n != layout.UNBOUND)

    def _interpret(self, memory: _Memory, frame: Frame, arrays: list[Any], out: Mapping[int, Array] | None) -> bool:
        script, words, interpret = self.script, memory.words, self._engine.pool.interpret
        # Only the main thread handles signals. Another would just have to win the GIL back after each pause.
        check_stop = checkpoint.get()
        heeds = check_stop or threading.current_thread() is threading.main_thread()
        words[layout.HEAVY_WORK] = segments.heavy_work(self._engine.threads) if heeds else _NO_LIMIT
        words[layout.BUDGET] = budget = segments.PIECE_WORK // _PAUSES_IN_A_PIECE if heeds else _NO_LIMIT
        words[layout.PLACE], had = 0, frame.capacity
        while True:
            words[layout.ARENA_BYTES] = max(frame.capacity, 0)
            words[_BASES + layout.ARENA] = frame.words[layout.BASES + layout.ARENA]
            interpret(memory.address, self._code_address, tuple(arrays))
            why = words[layout.STOPPED]
            if why == layout.FINISHED or why == layout.GAVE_UP:
                return why == layout.FINISHED
            if why == layout.PAUSED:
                words[layout.BUDGET] = budget
                if check_stop:
                    check_stop()
            elif why == layout.NEEDS_BLOCK:
                memory.add_block(words[layout.DETAIL])
            elif why == layout.FAULTED:
                raise self._segments[script.tables.index(words[layout.DETAIL])].fault(words[layout.SCRIPT_CALL :])
            elif (stop := script.stops[why]).kind == "arrays":
                for dtype, cells, numbers in stop.arrays:
                    shape = tuple([words[cell] for cell in cells])
                    for number in numbers:
                        offered = out.get(script.outputs[number - len(script.inputs)]) if out else None
                        fits = offered is not None and (offered.shape, offered.dtype) == (shape, dtype)
                        arrays[number] = offered if fits else np.empty(shape, dtype)
            elif stop.kind == "assumption":
                raise BrokenAssumption(stop.node)
            elif stop.kind == "arena":
                # A loop that has needed more once may need a little more in every turn.
                ample = min(2 * frame.capacity, words[layout.MEMORY_LIMIT] // 2) if frame.capacity > had else 0
                frame.reserve(max(words[stop.sizes[0]], ample))
            else:
                self._attend(stop, memory)

    def _attend(self, stop: Stop, memory: _Memory) -> None:
        loaded = self._segments[stop.segment]
        plan = loaded.plan(tuple(map(memory.number, stop.sizes)))  # This raises what a guard has to say.
        if self._limit:
            check_untiled(self._limit, loaded, plan)
        call = memory.array[layout.SCRIPT_CALL :]
        for table in (plan.pieces or (plan.table,)) if stop.kind == "heavy" else ():
            if check_stop := checkpoint.get():
                check_stop()
            self._engine.pool.run_table(call.ctypes.data, table.ctypes.data)
            if call[layout.FAULT_CHECK]:
                raise loaded.fault(memory.words[layout.SCRIPT_CALL :])
