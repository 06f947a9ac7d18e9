"""How ONNX Runtime describes devices and their memory. These only describe: tensors stay in the host's memory."""

from __future__ import annotations

import platform
import warnings
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any

from tensmith.compat.onnxruntime._errors import both, refusing
from tensmith.compat.onnxruntime._providers import CPU, get_available_providers
from tensmith.compat.onnxruntime.capi import onnxruntime_pybind11_state as state
from tensmith.errors import quoted


class Named(IntEnum):
    """Prints its name, as ONNX Runtime's enums do."""

    __str__ = Enum.__str__


class OrtDeviceVendorId(IntEnum):
    NONE, AMD, NVIDIA, ARM, MICROSOFT, HUAWEI, QUALCOMM, INTEL = 0, 4098, 4318, 5045, 5140, 6629, 20803, 32902


class OrtHardwareDeviceType(Named):
    CPU, GPU, NPU = range(3)


class OrtMemoryInfoDeviceType(Named):
    CPU, GPU, FPGA, NPU = range(4)


class OrtDeviceMemoryType(Named):
    DEFAULT, HOST_ACCESSIBLE = 0, 5


class OrtAllocatorType(Named):
    INVALID, ORT_DEVICE_ALLOCATOR, ORT_ARENA_ALLOCATOR = -1, 0, 1


class OrtMemType(Named):
    CPU_INPUT, CPU_OUTPUT, CPU, DEFAULT = -2, -1, -1, 0


class OrtExecutionProviderDevicePolicy(Named):
    DEFAULT, PREFER_CPU, PREFER_NPU, PREFER_GPU, MAX_PERFORMANCE, MAX_EFFICIENCY, MIN_OVERALL_POWER = range(7)


_Kind, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_DEVICES = {
    "cpu": (_Kind.CPU, _Vendor.NONE),
    "cuda": (_Kind.GPU, _Vendor.NVIDIA),
    "dml": (_Kind.GPU, _Vendor.MICROSOFT),
    "gpu": (_Kind.GPU, _Vendor.NONE),
    "webgpu": (_Kind.GPU, _Vendor.NONE),
    "cann": (_Kind.NPU, _Vendor.HUAWEI),
    "npu": (_Kind.NPU, _Vendor.NONE),
}
# What a processor calls its maker, with the maker's name and PCI number.
_MAKERS = {"AuthenticAMD": ("AMD", 0x1022), "GenuineIntel": ("Intel", 0x8086)}


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        message = f"tensors must be on the CPU, not on {quoted(device_type)}"
        raise both(RuntimeError, state.NotImplemented, message)


@dataclass(frozen=True)
class OrtDevice:
    _kind: int
    _vendor: int
    _number: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICES:
            raise ValueError(f"unknown device {quoted(ort_device_name)}; choose from {', '.join(_DEVICES)}")
        kind, vendor = _DEVICES[ort_device_name]
        return OrtDevice(int(kind), int(vendor if vendor_id < 0 else vendor_id), device_id)

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return self._kind

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


class OrtMemoryInfo:
    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType) -> None:
        if name not in ("Cpu", "Cuda", "CudaPinned"):
            raise RuntimeError(f"there is no memory named {quoted(name)}; use OrtMemoryInfo.create_v2")
        self.name, self.allocator_type, self.device_id, self.mem_type = name, allocator_type, device_id, mem_type
        self.device_mem_type = OrtDeviceMemoryType["HOST_ACCESSIBLE" if name == "CudaPinned" else "DEFAULT"]
        self.device_vendor_id = int(_Vendor.NONE if name == "Cpu" else _Vendor.NVIDIA)
        self._device_type = "cpu" if name == "Cpu" else "cuda"

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        info = OrtMemoryInfo("Cpu", allocator_type, device_id, OrtMemType.DEFAULT)
        info.name, info.device_vendor_id, info.device_mem_type = name, int(vendor_id), device_mem_type
        info._device_type = _Kind(device_type).name.lower()
        return info


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """Takes a dict, or the first four settings in order."""
        usual = {"max_mem": 0, "arena_extend_strategy": -1, "initial_chunk_size_bytes": -1}
        usual |= {"max_dead_bytes_per_chunk": -1}
        given = settings[0] if len(settings) == 1 else dict(zip(usual, settings, strict=True))
        usual |= {"initial_growth_chunk_size_bytes": -1, "max_power_of_two_extend_bytes": -1}
        if unknown := sorted(set(given) - set(usual)):
            raise RuntimeError(f"an arena has no setting {quoted(unknown[0])}")
        vars(self).update(usual | given)


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Each model plans its own arena, so only a limit would have made a difference."""
    if getattr(arena, "max_mem", 0) > 0:
        warnings.warn("Tensmith ignores `max_mem`; tensmith.compile takes a `memory_limit`", stacklevel=2)


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, provider_options: dict[str, str], arena: OrtArenaCfg | None
) -> None:
    create_and_register_allocator(memory_info, arena)


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str
    vendor_id: int
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "Tensmith"
    ep_metadata: dict[str, str] = field(default_factory=dict, compare=False)
    ep_options: dict[str, str] = field(default_factory=dict, compare=False)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> None:
        """No provider has an allocator to share."""

    create_sync_stream = refusing("ONNX Runtime's streams")


def get_ep_devices() -> list[OrtEpDevice]:
    """The CPU comes first."""
    listing = Path("/proc/cpuinfo")
    described = listing.read_text() if listing.exists() else platform.processor()
    maker = next((maker for word, maker in _MAKERS.items() if word in described), ("", 0))
    gpu = OrtHardwareDevice(OrtHardwareDeviceType.GPU, "NVIDIA", int(_Vendor.NVIDIA))
    others = [OrtEpDevice(name, gpu) for name in get_available_providers() if name != CPU]
    return [OrtEpDevice(CPU, OrtHardwareDevice(OrtHardwareDeviceType.CPU, *maker)), *others]
