"""Where a run's time goes, kernel by kernel, set against what this machine can do."""

from dataclasses import dataclass

from tensmith.backends.cpu.peak import Peak, measure_peak
from tensmith.runtime.device.model import DeviceModel
from tensmith.runtime.device.peak import measure_device_peak
from tensmith.runtime.model import Model
from tensmith.runtime.profiling import time_kernels
from tensmith.tools.measure.feeds import Feeds, shapes_of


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


def profile(model: Model, feeds: Feeds, repeats: int = 10) -> Profile:
    model.run(feeds)
    times = time_kernels(model, feeds, repeats)
    peak = Peak(*measure_device_peak(model._device)) if isinstance(model, DeviceModel) else measure_peak(model.threads)
    total = sum(time.seconds for time in times)

    def row(kind: str, indices: list[int]) -> KernelRow:
        group = [times[index] for index in indices]
        seconds, flops, moved = sum(t.seconds for t in group), sum(t.flops for t in group), sum(t.bytes for t in group)
        rate = 1 / seconds if seconds else 0.0
        compute, memory = flops * rate / peak.flops_per_second, moved * rate / peak.bytes_per_second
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
    )
