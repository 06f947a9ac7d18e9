"""A stand-in for libcuda, under which Triton's real compiler, loader and launcher run. It needs a process of its own.

Each launch is checked against the cubin that was loaded. The kernel's source then runs in the interpreter, on the
grid and the raw arguments that reached the driver.
"""

import ctypes
import json
import os
import re
import struct
import subprocess
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import triton

from benchmarks.gpu_check.recorder import Recorder
from tensmith.runtime.device.interpreted import InterpretedKernel
from tests.backends.triton.cubins import dumped, usage_of
from tests.backends.triton.harness import guarded_device

_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint64] * 4)
_INVALID_VALUE = 1
# In CUDA's numbering.
_OPT_IN_SHARED, _MOST_THREADS, _LOCAL_BYTES, _REGISTERS, _DYNAMIC_SHARED = 97, 0, 3, 4, 8
_DEFAULT_SHARED = 48 << 10


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


@dataclass
class Function:
    """As its cubin and Triton's notes on it have it."""

    name: str
    parameter_bytes: list[int]
    threads: list[int]
    shared: int
    registers: int
    spilled: int
    allowed_shared: int = _DEFAULT_SHARED


def _put(kind, address, value):
    kind.from_address(address).value = value


def _library(folder: Path) -> ctypes.CDLL:
    """Every function that Triton names hands its name and arguments to one hook."""
    sources = "".join(path.read_text() for path in (Path(triton.__file__).parent / "backends/nvidia").glob("driver.*"))
    lines = ["int (*hook)(const char *, long, long, long, long);"]
    for name in sorted(set(re.findall(r"\bcu[A-Z][A-Za-z]+\b", sources))):
        lines.append(f'int {name}(long a, long b, long c, long d) {{ return hook("{name}", a, b, c, d); }}')
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


class Driver:
    def __init__(self, folder: Path, cores: int) -> None:
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache"))
        self.shared_limit, self.sources, self.functions, self.launches = 227 << 10, {}, [], []
        self.extra_spills = 0
        self.api, self._cache, self._images = Recorder(self._run), folder / "cache", []
        self.device, self.bands = guarded_device("fp16", cores, api=self.api, module="cuda", graph="CUDAGraph")
        self._hook, self._message = _HOOK(self._call), b"refused by the stand-in"
        ctypes.c_void_p.in_dll(_library(folder), "hook").value = ctypes.cast(self._hook, ctypes.c_void_p).value
        torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
        torch.cuda.get_device_capability, torch.cuda.current_stream = lambda *_: (9, 0), self.api.current_stream
        vars(torch._C).pop("_cuda_getCurrentRawStream", None)

    def _call(self, name, *arguments):
        try:
            getattr(self, name.decode())(*arguments)
        except Exception:
            traceback.print_exc()
            return _INVALID_VALUE
        return 0

    def cuGetErrorString(self, error, text, *_):
        _put(ctypes.c_char_p, text, self._message)

    def cuCtxGetCurrent(self, context, *_):
        _put(ctypes.c_uint64, context, 1)

    def cuDeviceGet(self, device, *_):
        _put(ctypes.c_int, device, 0)

    def cuDeviceGetAttribute(self, value, attribute, *_):
        _put(ctypes.c_int, value, self.shared_limit if attribute % 2**32 == _OPT_IN_SHARED else 1)

    def cuModuleLoadData(self, module, image, *_):
        assert self.api.recording is None, "a module was loaded during a capture"
        programs, sections, *_, program_bytes, program_count, section_bytes, section_count = struct.unpack(
            "<QQIHHHHH", ctypes.string_at(image + 32, 30)
        )
        size = max(programs + program_bytes * program_count, sections + section_bytes * section_count)
        self._images.append(ctypes.string_at(image, size))
        _put(ctypes.c_uint64, module, len(self._images))

    def cuModuleGetFunction(self, function, module, name, _):
        image, name = self._images[module - 1], ctypes.string_at(name).decode()
        text = dumped(image, "-elf")
        parameters = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", text)
        threads = re.search(r"EIATTR_(?:REQNTID|MAX_THREADS)\s+Format:.*\s+Value:(.*)", text)[1].split()
        (cubin,) = (path for path in self._cache.glob(f"*/{name}.cubin") if path.read_bytes() == image)
        sizes = [int(size, 16) for _, size in sorted(parameters)]
        shared = json.loads(cubin.with_suffix(".json").read_text())["shared"]
        self.functions.append(Function(name, sizes, [int(n, 16) for n in threads], shared, *usage_of(image)))
        self.functions[-1].spilled += self.extra_spills
        _put(ctypes.c_uint64, function, len(self.functions))

    def cuFuncGetAttribute(self, value, attribute, function, _):
        known = self.functions[function - 1]
        answers = {_MOST_THREADS: known.threads[0], _LOCAL_BYTES: known.spilled, _REGISTERS: known.registers}
        _put(ctypes.c_int, value, answers.get(attribute % 2**32, 0))

    def cuFuncSetCacheConfig(self, *_):
        pass

    def cuFuncSetAttribute(self, function, attribute, value, _):
        assert attribute % 2**32 == _DYNAMIC_SHARED and value % 2**32 <= self.shared_limit
        self.functions[function - 1].allowed_shared = value % 2**32

    def cuPointerGetAttribute(self, value, attribute, pointer, _):
        assert any(0 <= pointer - block.ctypes.data < block.nbytes for block in self.bands.blocks), "not on the device"
        _put(ctypes.c_uint64, value, pointer)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config, known = _Config.from_address(config), self.functions[function - 1]
        assert list(config.block) == known.threads and known.threads[0] * known.registers <= 1 << 16
        assert config.shared == known.shared <= known.allowed_shared
        assert 0 < config.grid[0] < 2**31 and list(config.grid[1:]) == [1, 1]
        assert config.stream == self.api.current.cuda_stream and not extra
        places = (ctypes.c_uint64 * len(known.parameter_bytes)).from_address(parameters)
        given = (ctypes.string_at(place, size) for place, size in zip(places, known.parameter_bytes, strict=True))
        piece, row, *scratch = (int.from_bytes(each, "little") for each in given)
        assert known.parameter_bytes[:2] == [4, 8] and row % 16 == 0 and not any(scratch)
        self.launches.append((known, config.grid[0]))
        self.api.issue([(known.name, config.grid[0], piece, row)])

    def _run(self, calls):
        for name, blocks, piece, row in calls:
            source = self.sources[name]
            words = np.ctypeslib.as_array((ctypes.c_int64 * (2 + len(source.addresses))).from_address(row))
            assert not (words[2:][source.addresses] % 16).any(), "the kernel was compiled for aligned addresses"
            InterpretedKernel(source, wide=False).launch(blocks, piece, torch.from_numpy(words))
