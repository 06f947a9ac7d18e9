"""The part of operators.md that sets ONNX Runtime's contributed operators beside those that Tensmith reads."""

# ruff: noqa: E501  (a row of a Markdown table cannot wrap)

import textwrap
from collections import defaultdict

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as tables

from tensmith.frontend.read.binding import CONTRIBUTED, full_name

# ONNX Runtime inserts these for a device when it loads a model.
_INTERNAL = ("MemcpyFromHost", "MemcpyToHost")

INTRODUCTION = """\
ONNX Runtime's optimizers, quantizers and model builder write operators of their own, and older converters wrote some
that ONNX has dropped. Tensmith reads each as the standard operators that it stands for, so the same rules and kernels
apply. ONNX Runtime {version} has {total} of them, {on_cpu} with a CPU kernel. Tensmith reads {read}, of which {read_on_cpu}
have one. Any other is refused before compiling, with the tool that probably wrote it. `optimize` keeps all of them as
they came, and rewrites what lies between."""

NOTES = """\
| Operator | Behaviour |
|---|---|
| GroupQueryAttention | One sequence without padding appends to its cache. A batch, padding, or a past that is longer than its contents compiles a second program at first use. A cache may be windowed, or quantized to int8 or int4, but not to float8 |
| SparseAttention | Blocks outside the layout are masked, not skipped |
| MoE | Only the chosen experts run. `use_sparse_mixer` has no effect, as on ONNX Runtime's CPU |
| LinearAttention, GatedDeltaNet | On a device, they need an onnx package that has the standard LinearAttention. Packed serving (`cu_seqlens`) is refused |
| `com.microsoft.nchwc` | A file saved at `ORT_ENABLE_ALL` has its channels in blocks of 8 or 16, by the processor that saved it. Tensmith tells which from the shapes or the trained filters. If neither shows it, it takes this machine's size, as ONNX Runtime does. It warns then, and also if the filters suggest another size than this machine's |
| Any | Activations, norms over the last axis, products and FusedConv accept an input of unknown rank, and fall back. The others ask for its shape to be declared |"""


def known_to_onnxruntime() -> dict[tuple[str, str], bool]:
    """Whether each has a CPU kernel. In the default domain, those count that some opset of ONNX lacks."""
    on_cpu = {(k.domain, k.op_name) for k in tables.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"}
    return {
        (s.domain, s.name): (s.domain, s.name) in on_cpu
        for s in tables.get_all_operator_schema()
        if s.domain.startswith("com.microsoft")
        or (not s.domain and s.name not in _INTERNAL and not onnx.defs.has(s.name, s.since_version, ""))
    }


def section() -> str:
    known, cells = known_to_onnxruntime(), defaultdict(list)
    read = {key for key in known if full_name(*key) in CONTRIBUTED}
    for (domain, name), on_cpu in known.items():
        cells[domain, not on_cpu, (domain, name) in read].append(name)
    rows = ["| Domain | CPU kernel in ONNX Runtime | Tensmith reads | Tensmith refuses |", "|---|---|---|---|"]
    for domain, elsewhere in sorted({key[:2] for key in cells}):
        lists = (", ".join(sorted(cells[domain, elsewhere, ours], key=str.lower)) for ours in (True, False))
        label = f"`{domain}`" if domain else "default, in old opsets"
        rows.append(f"| {label} | {'no' if elsewhere else 'yes'} | {' | '.join(lists)} |")
    counts = {"total": len(known), "on_cpu": sum(known.values()), "read_on_cpu": sum(known[key] for key in read)}
    text = INTRODUCTION.format(version=onnxruntime.__version__, read=len(read), **counts)
    return "\n\n".join(["## ONNX Runtime's operators", textwrap.fill(text, 120), "\n".join(rows), NOTES])
