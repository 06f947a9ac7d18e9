"""LLVM IR to object code."""

import ctypes
import hashlib
import os
import sys
import threading
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.runtime.program import Processor
from tensmith.runtime.system import host_architecture
from tensmith.runtime.workers import MOST_WORKERS

# LLVM's generic AArch64 runs in order, and scheduling for that spills a tile's sums. This has no newer instructions.
TUNED_FOR = {"aarch64": "cortex-a72"}


def architecture_of(isa: InstructionSet) -> str:
    return isa.architecture or host_architecture()


def processor_of(isa: InstructionSet) -> Processor:
    """Code for another architecture is for Linux."""
    architecture = architecture_of(isa)
    return Processor(
        isa.name, sys.platform if architecture == host_architecture() else "linux", architecture, isa.features
    )


@cache
def start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    start_llvm()
    triple = llvm.get_process_triple()
    if architecture_of(isa) != host_architecture():
        triple = f"{architecture_of(isa)}-unknown-linux-gnu"
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(
        TUNED_FOR.get(architecture_of(isa), ""), features, opt=2, codemodel="jitdefault", jit=True
    )


class _Gate:
    """llvmlite lets one thread into LLVM at a time. Threads with a context and a machine of their own need not wait.

    A fork waits for all of them to come out, or the child could find one of LLVM's own locks held for ever.
    """

    def __init__(self) -> None:
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._close, after_in_parent=self._reopen, after_in_child=self._open)

    def _open(self) -> None:
        self._places, self._closing = threading.Semaphore(MOST_WORKERS), threading.Lock()

    def _close(self) -> None:
        self._closing.acquire()
        for _ in range(MOST_WORKERS):
            self._places.acquire()

    def _reopen(self) -> None:
        self._places.release(MOST_WORKERS)
        self._closing.release()

    def call(self, name: str, *arguments: object) -> Any:
        function = getattr(llvm.ffi.lib, name)
        with self._places:
            return getattr(function, "_cfn", function)(*arguments)


_gate = _Gate()


def optimized(text: str, machine: llvm.TargetMachine, as_written: bool = False) -> llvm.ModuleRef:
    """Code that is `as_written` only has its variables put in registers, which takes a third of the time."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled as they should be. LLVM's attempts would only take time.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    manager = llvm.create_new_module_pass_manager() if as_written else passes.getModulePassManager()
    if as_written:
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
    _gate.call("LLVMPY_RunNewModulePassManager", manager, module, passes)
    return module


def machine_code(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> bytes:
    with llvm.ffi.OutputString() as error:
        if not (emitted := _gate.call("LLVMPY_TargetMachineEmitToMemory", machine, module, 1, error)):
            raise RuntimeError(str(error))
    code = ctypes.string_at(llvm.ffi.lib.LLVMPY_GetBufferStart(emitted), llvm.ffi.lib.LLVMPY_GetBufferSize(emitted))
    llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(emitted)
    return code


def compiled(text: str, isa: InstructionSet, as_written: bool = False) -> bytes:
    machine = _machine(isa)
    return machine_code(optimized(text, machine, as_written), machine)


@lru_cache(maxsize=1024)
def _remembered(digest: bytes, isa: InstructionSet) -> list[bytes]:
    """By digest, since the text is ten times as large as its code."""
    return []


def object_code(text: str, isa: InstructionSet) -> bytes:
    if not (known := _remembered(hashlib.blake2b(text.encode()).digest(), isa)):
        known.append(compiled(text, isa))
    return known[0]
