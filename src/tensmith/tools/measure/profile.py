"""Where a run's time goes, kernel by kernel, set against what this machine can do."""

from dataclasses import dataclass

from tensmith.backends.cpu.isa import best_for_host
from tensmith.backends.cpu.peak import Peak, measure_peak
from tensmith.runtime.device.model import DeviceModel
from tensmith.runtime.device.peak import measure_device_peak
from tensmith.runtime.model import Model
from tensmith.runtime.profiling import time_kernels
from tensmith.tools.measure.feeds import Feeds, shapes_of
from tensmith.tools.measure.precision import of_kernels

# An instruction on 16-bit operands makes two products in each lane, for float32's one.
_NARROW_PEAK = 2


@dataclass(frozen=True)
class KernelRow:
    """`bound` names the roof that is nearer, "compute" or "memory", and `share_of_peak` is measured against it."""

    kind: str
    nodes: tuple[str, ...]
    ms: float
    share_of_time: float
    flops: int
    bytes: int
    gflops_per_second: float
    gigabytes_per_second: float
    bound: str
    share_of_peak: float


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, tuple[int, ...]]
    threads: int
    peak_gflops_per_second: float
    peak_gigabytes_per_second: float
    total_ms: float
    kernels: tuple[KernelRow, ...]  # in run order
    kinds: tuple[KernelRow, ...]  # summed over each kind of kernel, slowest first
    share_in_16_bits: float = 0.0  # of the FLOPs, on the CPU
    note: str | None = None  # what became of the precision


def profile(model: Model, feeds: Feeds, repeats: int = 10, precision: str = "fp32") -> Profile:
    """`precision` is the one that the model was compiled with."""
    model.run(feeds)
    times = time_kernels(model, feeds, repeats)
    peak = Peak(*measure_device_peak(model._device)) if isinstance(model, DeviceModel) else measure_peak(model.threads)
    total = sum(time.seconds for time in times)
    on_cpu = not isinstance(model, DeviceModel)
    narrow = {time.kind for time in times if on_cpu and of_kernels([time.kind]) != "fp32"}
    share = sum(time.flops for time in times if time.kind in narrow) / (sum(time.flops for time in times) or 1)

    def row(kind: str, indices: list[int]) -> KernelRow:
        group = [times[index] for index in indices]
        seconds, flops, moved = sum(t.seconds for t in group), sum(t.flops for t in group), sum(t.bytes for t in group)
        rate = 1 / seconds if seconds else 0.0
        roof = peak.flops_per_second * (_NARROW_PEAK if kind in narrow else 1)
        compute, memory = flops * rate / roof, moved * rate / peak.bytes_per_second
        return KernelRow(
            kind=kind,
            nodes=tuple(dict.fromkeys(node for time in group for node in time.nodes)),
            ms=seconds * 1e3,
            share_of_time=seconds / total if total else 0.0,
            flops=flops,
            bytes=moved,
            gflops_per_second=flops * rate / 1e9,
            gigabytes_per_second=moved * rate / 1e9,
            bound="compute" if compute > memory else "memory",
            share_of_peak=max(compute, memory),
        )

    by_kind: dict[str, list[int]] = {}
    for index, time in enumerate(times):
        by_kind.setdefault(time.kind, []).append(index)
    return Profile(
        shapes=shapes_of(feeds),
        threads=model.threads,
        peak_gflops_per_second=peak.flops_per_second / 1e9,
        peak_gigabytes_per_second=peak.bytes_per_second / 1e9,
        total_ms=total * 1e3,
        kernels=tuple(row(time.kind, [index]) for index, time in enumerate(times)),
        kinds=tuple(sorted((row(*group) for group in by_kind.items()), key=lambda row: -row.ms)),
        share_in_16_bits=share,
        note=_note(precision, of_kernels(narrow), share) if on_cpu else None,
    )


def _note(asked: str, used: str, share: float) -> str | None:
    if used != "fp32":
        return f"{share:.1%} of the FLOPs ran in {used}. Those kernels are set against twice float32's peak."
    if asked == "fp32":
        return None
    isa = best_for_host()
    if any(step.precision == asked for step in isa.narrow_steps):
        return f"Everything ran in float32: no layer would gain from {asked} at the shapes that it was compiled for."
    return f"Everything ran in float32: {asked} is no faster on this processor ({isa.name})."
