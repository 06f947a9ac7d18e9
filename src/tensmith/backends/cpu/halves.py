"""Float32 weights that were trained in 16 bits. Stored in those they lose nothing, and take half as long to fetch."""

from functools import cache

import numpy as np

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.language import Function, Register, llvm_type
from tensmith.backends.cpu.objects import architecture_of
from tensmith.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType
from tensmith.schedule.weights import unchanged

# Smaller weights stay in cache, where widening them would only take time.
FEWEST_WEIGHTS = 1 << 15
_GLANCE = 64


def _holds(dtype: DType, part: Array) -> bool:
    bits = part.view(np.uint32)
    if dtype == BFLOAT16:
        return not np.bitwise_or.reduce(bits, None) & 0xFFFF
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array_equal(part.astype(dtype).astype(FLOAT32).view(np.uint32), bits)


def narrowest(array: Array) -> DType:
    """The smallest type that holds every element of a float32 array exactly."""
    in_memory = np.atleast_1d(array.squeeze())
    in_memory = in_memory.transpose(np.argsort([-abs(step) for step in in_memory.strides], kind="stable"))
    for dtype in (BFLOAT16, FLOAT16):
        if _holds(dtype, in_memory.flat[:_GLANCE]) and all(_holds(dtype, part) for part in unchanged(in_memory)):
            return dtype
    return FLOAT32


def readable(dtype: DType, isa: InstructionSet) -> DType:
    """That type if the processor widens it in a step or two, else float32."""
    return FLOAT32 if dtype == FLOAT16 and architecture_of(isa) == "x86_64" and "f16c" not in isa.features else dtype


def widened(x: Register) -> Register:
    """As float32, exactly."""
    if x.dtype == BFLOAT16:
        return x.converted("zext", INT32).binary("shl", 16).converted("bitcast", FLOAT32)
    if x.dtype == FLOAT16:
        half = x.type.replace("i16", "half")
        bits = x.f.temporary(f"bitcast {x} to {half}")
        return x.f.value(f"fpext {half} {bits} to {llvm_type(FLOAT32, x.lanes)}", FLOAT32, x.lanes)
    return x.to(FLOAT32)


def rounded_to_bfloat16(x: Register, isa: InstructionSet) -> Register:
    """To the nearest, and halves to even. Subnormal numbers may become 0, as they do in a product."""
    if "avx512bf16" in isa.features and x.lanes >= isa.lanes:
        vectors, made = [x.shuffled(range(first, first + isa.lanes)) for first in range(0, x.lanes, isa.lanes)], []
        for some in (vectors[n : n + 2] for n in range(0, len(vectors), 2)):
            name, lanes = ("cvtneps2bf16", "cvtne2ps2bf16")[len(some) - 1], len(some) * isa.lanes
            call = x.f.invocation(f"llvm.x86.avx512bf16.{name}.512", kind := f"<{lanes} x bfloat>", some[::-1])
            made.append(x.f.value(f"bitcast {kind} {x.f.temporary(call)} to <{lanes} x i16>", BFLOAT16, lanes))
        while len(made) > 1:
            made = [a.shuffled(range(2 * a.lanes), b) for a, b in zip(made[::2], made[1::2], strict=True)]
        return made[0]
    if "bf16" in isa.features and x.lanes >= isa.lanes:
        rounded = x.f.temporary(f"fptrunc {x} to {(kind := f'<{x.lanes} x bfloat>')}")
        return x.f.value(f"bitcast {kind} {rounded} to <{x.lanes} x i16>", BFLOAT16, x.lanes)
    bits = x.converted("bitcast", INT32)
    upper = (bits + 0x7FFF + (bits.binary("lshr", 16) & 1)).binary("lshr", 16)
    return x.equals(x).choose(upper, 0x7FC0).converted("trunc", BFLOAT16)


@cache
def widening_function(isa: InstructionSet, dtype: DType) -> tuple[str, str]:
    """Of where to, where from, and a count that is a multiple of the lanes."""
    f = Function(3)
    out, source, count = f.parameters[0].pointer(FLOAT32), f.parameters[1].pointer(dtype), f.parameters[2]
    done = count & -4 * isa.lanes
    for lanes, first, end in (4 * isa.lanes, 0, done), (isa.lanes, done, count):
        with f.loop(first, end, lanes) as n:
            (out + n).store(widened((source + n).load(lanes)))
    name = f"widen_{isa.name}_{dtype.name}"
    return name, f.text(name)
