"""Checks that the processor has what the kernels need. The host itself needs only the architecture's baseline."""

from tensmith.backends.cpu.language import WORD, Register, Variable
from tensmith.backends.cpu.library.interface import Error, Status
from tensmith.backends.cpu.library.module import Routine, literal, routine
from tensmith.backends.cpu.library.systems import MacOS
from tensmith.graph.dtypes import BOOL, INT32
from tensmith.runtime.system import ARM_FEATURES

_EAX, _EBX, _ECX, _EDX = range(4)
# The leaf, subleaf, register and bit of CPUID, by LLVM's name.
CPUID = {
    "fma": (1, 0, _ECX, 12),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avx512vp2intersect": (7, 0, _EDX, 8),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
    "sse4a": (0x80000001, 0, _ECX, 6),
}
_OSXSAVE = (1, 0, _ECX, 27)
# The registers that the system must save for a feature's sake, as bits of XCR0.
_YMM, _ZMM = 0x06, 0xE6

# As bytes, because LLVM can read the assembly of its host alone. Each takes (leaf, subleaf, address for the results).
_INSTRUCTIONS = {
    # push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx; cpuid; store eax, ebx, ecx and edx at r8; pop rbx
    "cpuid": "53 89f8 89f1 4989d0 0fa2 418900 41895804 41894808 4189500c 5b",
    # mov ecx, edi; mov r8, rdx; xgetbv; store eax at r8
    "xgetbv": "89f9 4989d0 0f01d0 418900",
}


def _ask(f: Routine, instruction: str, leaf: int, subleaf: int, register: int) -> Register:
    name, found, code = f"host.{instruction}", f.local(INT32, 4), bytes.fromhex(_INSTRUCTIONS[instruction])
    head = f"define x86_64_sysvcc void @{name}(i64, i64, ptr) noinline nounwind optnone"
    f.functions[name] = f"{head} prologue {literal(code)} {{\nret void\n}}\n"
    f.emit(f"call x86_64_sysvcc void @{name}(i64 {leaf}, i64 {subleaf}, {found})")
    return found[register].converted("zext", WORD)


def _reported(f: Routine, leaf: int, subleaf: int, register: int, bit: int) -> Register:
    has_leaf = _ask(f, "cpuid", leaf & 0x80000000, 0, _EAX) >= leaf
    return has_leaf & (_ask(f, "cpuid", leaf, subleaf, register) & 1 << bit).to(BOOL)


def _x86_features(f: Routine, features: tuple[str, ...]) -> list[Register]:
    saved = Variable(f.word(0))
    with f.when(_reported(f, *_OSXSAVE)):
        saved.set(_ask(f, "xgetbv", 0, 0, _EAX))
    # macOS starts to save the widest registers when a thread first uses them.
    widest = _YMM if isinstance(f.model.system, MacOS) else _ZMM
    needed = (widest if name.startswith("avx512") else _YMM * name.startswith(("avx", "f")) for name in features)
    return [_reported(f, *CPUID[name]) & (saved.get() & n).equals(n) for name, n in zip(features, needed, strict=True)]


def _arm_feature(f: Routine, name: str) -> Register:
    entry, bit, setting = ARM_FEATURES[name]
    if isinstance(system := f.model.system, MacOS):
        return system.setting(f, setting).to(BOOL)
    return (f.c("getauxval", entry) & 1 << bit).to(BOOL)


@routine
def check_processor(f: Routine, error: Error) -> None:
    needs, missing = f.model.processor, Variable(f.word(0))
    is_x86 = needs.architecture == "x86_64"
    present = _x86_features(f, needs.features) if is_x86 else [_arm_feature(f, name) for name in needs.features]
    for name, has in zip(needs.features, present, strict=True):
        with f.when(~has):
            with f.when(missing.get().equals(0)):
                error.add(f'this library was built for "{needs.name}", and the processor lacks')
            error.add(f" {name}")
            missing.set(f.word(1))
    error.fail_if(missing.get().to(BOOL), Status.BAD_PROCESSOR, "; build it with another --cpu")
