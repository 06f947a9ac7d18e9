"""LLVM IR to object code."""

from __future__ import annotations

import sys
from functools import cache, lru_cache

import llvmlite.binding as llvm

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.runtime.program import Processor
from tensmith.runtime.system import host_architecture


def architecture_of(isa: InstructionSet) -> str:
    return isa.architecture or host_architecture()


def processor_of(isa: InstructionSet) -> Processor:
    """Code for another architecture is for Linux."""
    architecture = architecture_of(isa)
    return Processor(
        isa.name, sys.platform if architecture == host_architecture() else "linux", architecture, isa.features
    )


@cache
def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if architecture_of(isa) != host_architecture():
        triple = f"{architecture_of(isa)}-unknown-linux-gnu"
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=2, codemodel="jitdefault", jit=True
    )


def optimized(text: str, isa: InstructionSet) -> llvm.ModuleRef:
    machine = _machine(isa)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled as they should be. LLVM's attempts would only take time.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@lru_cache(maxsize=1024)
def object_code(text: str, isa: InstructionSet) -> bytes:
    return bytes(_machine(isa).emit_object(optimized(text, isa)))
