"""Runs code for AVX-512, VNNI and Arm's matrix instructions on any processor with AVX2, slowly.

LLVM splits wide vectors by itself. What is left are the instructions that a kernel names, as intrinsics or in assembly.
They are spelled out here from Intel's and Arm's manuals. `make test-arm` runs Arm's real instructions.
"""

import itertools
import re
from dataclasses import replace

import llvmlite.binding as llvm

from tensmith.backends.cpu import assemble, objects
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.runtime.system import host_features

AVX2 = INSTRUCTION_SETS["avx2"]
_SUFFIX = "_emulated"
_names = (f"%emulated{n}" for n in itertools.count())


class _Body(list):
    """Values are strings such as "<16 x i32> %name"."""

    def op(self, kind, text):
        self.append(f"{(name := next(_names))} = {text}")
        return f"{kind} {name}"

    def cast(self, how, x, element, lanes=None):
        kind = f"<{lanes or _lanes(x)} x {element}>"
        return self.op(kind, f"{how} {x} to {kind}")

    def binary(self, name, a, b):
        return self.op(_kind(a), f"{name} {a}, {f'splat ({_element(a)} {b})' if isinstance(b, int) else _name(b)}")

    def call(self, name, *operands):
        kind = _kind(operands[0])
        return self.op(kind, f"call {kind} @llvm.{name}({', '.join(operands)})")

    def pick(self, x, places, other=None):
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {n}' for n in places)}>"
        return self.op(f"<{len(places)} x {_element(x)}>", f"shufflevector {x}, {other or x}, {mask}")

    def products(self, a, b, how, element, per_lane):
        """Those that go into one lane."""
        every = self.binary("mul", self.cast(how, a, element), self.cast("sext", b, element))
        return [self.pick(every, range(n, _lanes(a), per_lane)) for n in range(per_lane)]

    def sum(self, first, *rest):
        return self.binary("add", first, self.sum(*rest)) if rest else first

    def vpdpwssd(self, total, a, b):
        return self.sum(total, self.pmaddw(*(self.cast("bitcast", x, "i16", 2 * _lanes(total)) for x in (a, b))))

    def vpdpbusd(self, total, a, b):
        a, b = (self.cast("bitcast", x, "i8", 4 * _lanes(total)) for x in (a, b))
        return self.sum(total, *self.products(a, b, "zext", "i32", 4))

    def pmaddw(self, a, b):
        return self.sum(*self.products(a, b, "sext", "i32", 2))

    def pmaddubs(self, a, b):
        return self.call("sadd.sat", *self.products(a, b, "zext", "i16", 2))

    def dpbf16ps(self, total, *operands):
        words = [self.cast("bitcast", x, "i32", _lanes(total)) for x in operands]
        for name, by in ("and", -(1 << 16)), ("shl", 16):
            total = self.call("fma", *(self.cast("bitcast", self.binary(name, x, by), "float") for x in words), total)
        return total

    def cvtneps2bf16(self, x):
        bits = self.cast("bitcast", x, "i32")
        odd = self.binary("and", self.binary("lshr", bits, 16), 1)
        is_nan = self.op(f"<{_lanes(x)} x i1>", f"fcmp uno {x}, {_name(x)}")
        quiet, rounded = self.binary("or", bits, 1 << 22), self.sum(self.binary("add", bits, 0x7FFF), odd)
        upper = self.binary("lshr", self.op(_kind(bits), f"select {is_nan}, {quiet}, {rounded}"), 16)
        return self.cast("bitcast", self.cast("trunc", upper, "i16"), "bfloat")

    def cvtne2ps2bf16(self, high, low):
        return self.cvtneps2bf16(self.pick(low, range(2 * _lanes(low)), high))

    usdot, bfdot = vpdpbusd, dpbf16ps

    def by_blocks(self, dot, total, a, b):
        """Lane 2i + j gets row i times column j. Each of those fills two lanes."""
        element, rows, columns = _element(a), *(self.cast("bitcast", x, "i32", 4) for x in (a, b))
        for d in 0, 1:
            picked = self.pick(rows, [d, d, 2 + d, 2 + d]), self.pick(columns, [d, 2 + d, d, 2 + d])
            total = dot(total, *(self.cast("bitcast", x, element, _lanes(a)) for x in picked))
        return total

    def usmmla(self, *operands):
        return self.by_blocks(self.usdot, *operands)

    def bfmmla(self, *operands):
        return self.by_blocks(self.bfdot, *operands)

    fptrunc = cvtneps2bf16

    def permvar(self, table, places):
        places, made = self.binary("and", places, _lanes(table) - 1), table
        for n in range(_lanes(table)):
            found = self.op("float", f"extractelement {table}, {self.op('i32', f'extractelement {places}, i32 {n}')}")
            made = self.op(_kind(table), f"insertelement {made}, {found}, i32 {n}")
        return made


def _kind(x):
    return x.rsplit(" ", 1)[0]


def _name(x):
    return x.rsplit(" ", 1)[1]


def _lanes(x):
    return int(x[1:].split()[0])


def _element(x):
    return _kind(x).split()[-1][:-1]


def _intrinsic(match):
    body, (result, name, operands) = _Body(), match.groups()
    made = getattr(body, name.split(".")[0])(*operands.split(", "))
    return "\n".join([*body, f"{result} = bitcast {made} to {_kind(made)}"])


def _assembly(match):
    """The few instructions of `pairing.py`. Registers are held as <16 x i32>."""
    body, operands = _Body(), match["operands"].split(", ")
    count = match["constraints"].count("=")
    sums, given = operands[-count:], operands[:-count]
    registers = {f"${n}": body.cast("bitcast", x, "i32") for n, x in enumerate(sums)}

    def read(operand, element, one=False):
        if place := re.fullmatch(r"(\d+)\(\$(\d+)(?:,\$(\d+),(\d))?\)(\{1to16\})?", operand):
            offset, base, index, scale, spread = place.groups()
            address = body.op("ptr", f"getelementptr i8, {given[int(base) - count]}, i64 {offset}")
            if index:
                address = body.op("ptr", f"getelementptr [{scale} x i8], {address}, {given[int(index) - count]}")
            kind = "<1 x i32>" if one or spread else "<16 x i32>"
            x = body.op(kind, f"load {kind}, {address}, align 4")
            x = body.pick(x, [0] * 16) if one or spread else x
        else:
            x = registers[operand]
        return body.cast("bitcast", x, element, 32 if element == "i16" else 16)

    meanings = {
        "vmovups": lambda a, _: read(a, "i32"),
        "vpbroadcastd": lambda a, _: read(a, "i32", one=True),
        "vaddps": lambda a, b, _: body.binary("fadd", read(a, "float"), read(b, "float")),
        "vpaddw": lambda a, b, _: body.binary("add", read(a, "i16"), read(b, "i16")),
        "vfmadd231ps": lambda *each: body.call("fma", *(read(x, "float") for x in each)),
        "vpdpwssd": lambda a, b, total: body.vpdpwssd(read(total, "i32"), read(a, "i16"), read(b, "i16")),
    }
    for line in match["lines"].split("; "):
        name, *each = re.split(r",? ", line)
        assert each[-1].startswith("$") or f"~{{{each[-1][1:]}}}" in match["constraints"], "an undeclared register"
        registers[each[-1]] = body.cast("bitcast", meanings[name](*each), "i32", 16)
    results, made = [body.cast("bitcast", registers[f"${n}"], _element(sums[0])) for n in range(count)], "poison"
    for n, x in enumerate(results if count > 1 else ()):
        made = _name(body.op(match["kind"], f"insertvalue {match['kind']} {made}, {x}, {n}"))
    last = f"{match['kind']} {made}" if count > 1 else results[0]
    return "\n".join([*body, f"{match['result']} = select i1 true, {last}, {last}"])


_INTRINSIC = re.compile(r"(\S+) = call <[^>]*> @llvm\.(?:x86\.avx512\w*|aarch64\.neon)\.([\w.]+)\((.*)\)")
_ROUNDING = re.compile(r"(\S+) = (fptrunc) (.*) to <\d+ x bfloat>")
_ASSEMBLY = re.compile(
    r'(?P<result>\S+) = call (?P<kind>.*) asm "(?P<lines>[^"]*)", "(?P<constraints>[^"]*)"\((?P<operands>.*)\)'
)


def install(host=None):
    """From now on, code for the rows of `here` is compiled for AVX2. A `host` is passed off as this processor."""
    compiled = objects.compiled

    def compiled_for_avx2(text, isa, as_written=False):
        if isa.name.endswith(_SUFFIX) or (host and "avx512f" in isa.features):
            text = _ROUNDING.sub(_intrinsic, text)
            text, isa = _ASSEMBLY.sub(_assembly, _INTRINSIC.sub(_intrinsic, text)), AVX2
        return compiled(text, isa, as_written)

    objects.compiled = assemble.compiled = compiled_for_avx2
    if host:
        llvm.get_host_cpu_features = lambda: dict.fromkeys(INSTRUCTION_SETS[host].features, True)
        host_features.cache_clear()


def here(*names):
    """Those instruction sets, emulated where this processor lacks them, or left out if it lacks AVX2 too."""
    rows = [row for name in names if (row := INSTRUCTION_SETS[name]).runs_here() or AVX2.runs_here()]
    return [row if row.runs_here() else replace(row, name=row.name + _SUFFIX, architecture="x86_64") for row in rows]
