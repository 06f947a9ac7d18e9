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

import llvmlite.binding as llvm


def host_architecture() -> str:
    name: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if name == "arm64" else name


@cache
def host_features() -> frozenset[str]:
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    return frozenset(features | {"dotprod"} if host_architecture() == "aarch64" and _has_dot_products() else features)


def _has_dot_products() -> bool:
    """LLVM does not look for them. Every Arm Mac has them, and Linux tells each process."""
    at_hwcap, asimddp = 16, 1 << 20
    return (
        bool(ctypes.CDLL(None).getauxval(at_hwcap) & asimddp) if sys.platform == "linux" else sys.platform == "darwin"
    )


def usable_cores(root: Path = Path("/")) -> int:
    """Those that the process may run on, or fewer if its control group, or one above it, has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
