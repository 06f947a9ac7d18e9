"""All that depends on the operating system or the processor."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import llvmlite.binding as llvm

AT_HWCAP, AT_HWCAP2 = 16, 26


class ArmFeature(NamedTuple):
    """Where each system says that the processor has it."""

    hwcap: int  # Linux: what to ask `getauxval` for, and the bit of its answer.
    bit: int
    sysctl: str  # macOS, from version 12.


# By LLVM's names. LLVM does not look for these itself.
ARM_FEATURES = {
    "dotprod": ArmFeature(AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFeature(AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}


def host_architecture() -> str:
    name: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if name == "arm64" else name


@cache
def host_features() -> frozenset[str]:
    if host_architecture() == "aarch64":
        return frozenset(name for name, feature in ARM_FEATURES.items() if _has(feature))
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _has(feature: ArmFeature) -> bool:
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(feature.hwcap)) >> feature.bit & 1)
    return _sysctl_number(feature.sysctl) > 0


def is_apple_silicon() -> bool:
    """Under Linux too, as far as LLVM can tell."""
    return host_architecture() == "aarch64" and (sys.platform == "darwin" or "apple" in llvm.get_host_cpu_name())


def sysctl(name: str) -> bytes:
    """What macOS says of the machine. Empty for a name that it does not know, and on other systems."""
    if sys.platform != "darwin":
        return b""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value].rstrip(b"\0")


def _sysctl_number(name: str) -> int:
    return int.from_bytes(sysctl(name), "little")


def _performance_cores() -> int:
    """Of a Mac, or 0. Every kernel would wait for the task that an efficiency core took last."""
    levels = [f"hw.perflevel{n}" for n in range(_sysctl_number("hw.nperflevels"))]
    # Some chips have two fast kinds and no slow one. Where the levels have no names, only the first counts.
    fast = [level for level in levels[1:] if sysctl(f"{level}.name") not in (b"Efficiency", b"")]
    return sum(_sysctl_number(f"{level}.logicalcpu") for level in (*levels[:1], *fast))


def usable_cores(root: Path = Path("/")) -> int:
    """The fast ones that the process may run on, or fewer if its control group, or one above it, has a quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = _performance_cores() or allowed
    for files in _quota_files(root):
        with suppress(OSError, ValueError):  # No such group, or the quota "max".
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _quota_files(root: Path) -> Iterator[list[Path]]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        # A container may see its own group at the top, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)):
            if not controllers:
                yield [folder / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]


def address_space_left() -> int:
    """In bytes, under `ulimit -v`."""
    with suppress(OSError, ImportError):
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            return limit - int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    return sys.maxsize


def yield_function() -> int:
    """The address of a function that offers this core to another thread."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# glibc keeps freed blocks of up to 32 MB for reuse. Other allocators give them back unasked.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    if _trim:
        _trim(ctypes.c_size_t(0))


def release_llvm_pages() -> None:
    """Merely starting LLVM makes 30 MB of its code resident. Any page of it that is needed again just faults back."""
    if sys.platform == "linux":
        with suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                if line.endswith(b"/libllvmlite.so") and line.split()[1] == b"r-xp":
                    start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
                    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def after_fork(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


if hasattr(os, "register_at_fork"):
    # A fork waits for any thread that is inside LLVM: the child would never see its lock released.
    _llvm_lock = llvm.ffi.lib._lock
    os.register_at_fork(
        before=_llvm_lock.__enter__, after_in_parent=_llvm_lock.__exit__, after_in_child=_llvm_lock.__exit__
    )
