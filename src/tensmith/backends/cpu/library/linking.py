"""Makes one position-independent object of a model's kernels, the pool and the host."""

from dataclasses import replace
from functools import partial

import llvmlite.binding as llvm

from tensmith.backends.cpu.abi import Target
from tensmith.backends.cpu.assemble import KernelAssembler
from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import joined
from tensmith.backends.cpu.library.description import Description, Unlinked
from tensmith.backends.cpu.library.exports import EXPORTS
from tensmith.backends.cpu.library.module import Routine, defined
from tensmith.backends.cpu.library.systems import SYSTEMS
from tensmith.backends.cpu.objects import TUNED_FOR, architecture_of, machine_code, optimized, processor_of, start_llvm
from tensmith.backends.cpu.pool import pool_source
from tensmith.backends.weight_store import WeightStore
from tensmith.runtime.workers import Workers
from tensmith.schedule.work import Schedule


def _machine(architecture: str, system: str) -> llvm.TargetMachine:
    start_llvm()
    target = llvm.Target.from_triple(SYSTEMS[system].triple(architecture))
    return target.create_target_machine(
        TUNED_FOR.get(architecture, ""), opt=2, reloc="pic", codemodel="small", jit=False
    )


def _bitcode(text: str, isa: InstructionSet, system: str) -> bytes:
    """Each kernel names its own features, so that the code which checks for them needs none."""
    features = ",".join(f"+{name}" for name in isa.features)
    lines = (
        f'{line.removesuffix("{")}"target-features"="{features}" {{' if line.startswith("define") else line
        for line in text.splitlines()
    )
    code: bytes = optimized("\n".join(lines), _machine(architecture_of(isa), system)).as_bitcode()
    return code


def assemble(schedule: Schedule, target: Target, store: WeightStore, workers: Workers, system: str) -> Unlinked:
    """The caller fills in the program's ports."""
    assembler = KernelAssembler(target, store, workers, partial(_bitcode, system=system))
    main, weights = assembler.routine(schedule), store.finish()
    objects = tuple(job.result() for job in assembler.objects.values())
    processor = replace(processor_of(target.isa), system=system)
    return Unlinked((), (), main, objects, b"", weights, (), processor, tuple(store.extents), kinds=assembler.kinds)


def _host_source(model: Description) -> str:
    root = Routine(0, model, {})
    for function in EXPORTS:
        defined(root, function, f"{model.name}_{function.__name__}")
    declared = (f"declare void @{name}(i64, i64, i64, i64, i64)" for name in model.kernels)
    texts = (*model.data.lines, *declared, *root.functions.values(), pool_source(model.processor.architecture))
    return joined(texts)


def linked(model: Description) -> bytes:
    machine = _machine(model.processor.architecture, model.processor.system)
    whole, context = optimized(_host_source(model), machine, as_written=True), llvm.create_context()
    whole = llvm.parse_bitcode(whole.as_bitcode(), context)
    for code in model.objects:
        whole.link_in(llvm.parse_bitcode(code, context))
    exported = {f"{model.name}_{function.__name__}" for function in EXPORTS}
    for function in whole.functions:
        if not function.is_declaration and function.name not in exported:
            function.linkage = llvm.Linkage.internal
    return machine_code(whole, machine)
