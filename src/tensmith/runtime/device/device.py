"""A device: finding it, and moving arrays to it and back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.graph.dtypes import NATIVE, Array, DType
from tensmith.runtime.device.kernels import POINTER_ALIGNMENT
from tensmith.runtime.device.vendors import PRECISIONS, VENDORS, Hardware

_DTYPES = {f"torch.{dtype}": dtype for dtype in NATIVE}
# In DLPack's numbering, the memory that the host can read: its own, and pinned.
_DLPACK_HOST = (1, 3)


@cache
def _torch_type(dtype: DType) -> Any:
    """NumPy takes microseconds to work out a type's name."""
    return getattr(import_module("torch"), dtype.name)


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    hardware: Hardware
    torch: Any
    place: Any  # PyTorch's device.
    api: Any = None  # `torch.cuda` or its like. The interpreter has none.
    precision: str = "fp32"
    graphs: bool = True

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inference mode is left, because a buffer made in it could never be written outside it."""
        try:
            with self.api.device(self.place) if self.api else nullcontext(), self.torch.inference_mode(False):
                yield
        except self.torch.OutOfMemoryError as error:
            cause = quoted(". ".join(str(error).split(". ")[:2]), limit=200)
            way_out = 'Use a smaller batch, memory_limit, or precision="fp16".'
            raise InputError(f"device {quoted(self.name)} is out of memory: {cause}. {way_out}") from None

    def synchronize(self) -> None:
        """Waits for the current stream. Waiting for the whole device would break another thread's capture."""
        if self.api:
            self.api.current_stream(self.place).synchronize()

    def bytes(self, count: int) -> Any:
        return self.torch.empty(count, dtype=self.torch.uint8, device=self.place)

    def zeros(self, count: int) -> Any:
        return DeviceArray(self.bytes(count).zero_(), self)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return DeviceArray(self.torch.empty(shape, dtype=_torch_type(dtype), device=self.place), self)

    def _staging(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, Array]:
        """Host memory, as a tensor and as an array. PyTorch reuses pinned memory once its copies are done."""
        pinned = self.place.type != "cpu"
        tensor = self.torch.empty(shape, dtype=_torch_type(dtype), device="cpu", pin_memory=pinned)
        return tensor, tensor.view(getattr(self.torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)

    def fill(self, destination: Any, array: Array) -> None:
        staged, contents = self._staging(array.shape, array.dtype)
        contents[...] = array
        destination.copy_(staged, non_blocking=True)

    def upload(self, array: Array) -> DeviceArray:
        result = self.empty(array.shape, array.dtype)
        self.fill(result.tensor, array)
        return result

    def download(self, array: DeviceArray) -> Array:
        staged, contents = self._staging(array.shape, array.dtype)
        staged.copy_(array.tensor)
        return contents.copy()

    def ready(self, value: Any) -> DeviceArray:
        """For a kernel to read."""
        return value.kernel_ready() if isinstance(value, DeviceArray) else self.upload(np.asarray(value))

    def handed_over(self, value: Any, on_device: bool) -> Any:
        """An output as a caller gets it."""
        if isinstance(value, DeviceArray):
            return value.tensor if on_device else self.download(value)
        if on_device and isinstance(value, np.ndarray) and value.dtype in NATIVE:
            return self.upload(value).tensor
        return value

    def residents(self, values: Mapping[str, Any]) -> dict[str, DeviceArray]:
        return {name: array for name, value in values.items() if (array := self._resident(str(name), value))}

    def _resident(self, name: str, value: Any) -> DeviceArray | None:
        """A caller's tensor, if it is on this device. Other libraries' come through DLPack."""
        if not isinstance(value, self.torch.Tensor):
            if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _DLPACK_HOST:
                return None
            value = self.torch.from_dlpack(value)
        if value.device != self.place:
            if value.device.type == "cpu":
                return None
            raise InputError(f"{quoted(name)} is on {value.device}; the model is on {self.place}. Move it there.")
        if str(value.dtype) not in _DTYPES or value.layout != self.torch.strided:
            raise InputError(f"{quoted(name)} is a {value.layout} tensor of {value.dtype}, which kernels cannot read")
        return DeviceArray(value.detach(), self)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Has enough of an array's face for checks, control flow and a stream's caches. NumPy downloads it to read it."""

    tensor: Any
    device: Device

    on_device = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return _DTYPES[str(self.tensor.dtype)]

    @property
    def nbytes(self) -> int:
        return int(self.tensor.nbytes)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def flat(self) -> Any:
        return np.asarray(self).flat

    def __getitem__(self, index: Any) -> DeviceArray:
        return DeviceArray(self.tensor[index], self.device)

    def __setitem__(self, index: Any, value: Any) -> None:
        there = self.device.upload(value) if isinstance(value, np.ndarray) else value
        self.tensor[index] = there.tensor if isinstance(there, DeviceArray) else there

    def view(self, dtype: DType) -> DeviceArray:
        return DeviceArray(self.tensor.view(_torch_type(dtype)), self.device)

    def reshape(self, shape: int | tuple[int, ...]) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(shape), self.device)

    def take(self, places: range, axis: int) -> DeviceArray:
        return self[(*[slice(None)] * axis, list(places))]

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=self.device.torch.contiguous_format), self.device)

    def data_ptr(self) -> int:
        return int(self.tensor.data_ptr())

    def item(self) -> Any:
        return self.tensor.item()

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.device.download(self), dtype)

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return self.copy()

    def kernel_ready(self) -> DeviceArray:
        as_it_is = self.tensor.is_contiguous() and self.data_ptr() % POINTER_ALIGNMENT == 0
        return self if as_it_is else self.copy()


def open_device(name: Any, precision: Any = "fp32", graphs: bool = True) -> Device:
    found = re.fullmatch(r"([a-z-]+)(?::([0-9]{1,3}))?", str(name))
    if not found or found[1] not in VENDORS:
        known = ", ".join(map(quoted, ("cpu", *VENDORS)))
        raise UnsupportedError(f"there is no back end for device {quoted(str(name))}. Use one of {known}.")
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {quoted(str(precision))}")
    name, vendor = found[0], VENDORS[found[1]]

    def absent(cause: str) -> UnsupportedError:
        return UnsupportedError(f"device {quoted(name)} is not available: {cause}. It needs {vendor.needs}")

    for package in ("torch", vendor.package, "triton"):
        try:
            import_module(package)
        except (ImportError, OSError) as error:
            raise absent(f"{package} cannot be imported ({quoted(str(error))})") from None
    torch = import_module("torch")
    if vendor.module is None:
        return Device(name, Hardware(vendor, 1, wide_tiles=True), torch, torch.device("cpu"), None, precision)
    api = getattr(torch, vendor.module)
    if not api.is_available():
        raise absent(f"PyTorch {torch.__version__} finds no such device")
    index = api.current_device() if found[2] is None else int(found[2])
    if index >= (count := api.device_count()):
        raise UnsupportedError(f"device {quoted(name)} is not available: the last one is {found[1]}:{count - 1}")
    card = api.get_device_properties(index)
    hardware = Hardware(vendor, card.multi_processor_count, (card.major, card.minor) >= vendor.tensor_cores_from)
    if precision != "fp32" and not hardware.tensor_cores:
        raise UnsupportedError(f'{quoted(card.name)} is too old for precision {quoted(precision)}. Use "fp32".')
    return Device(name, hardware, torch, torch.device(vendor.module, index), api, precision, graphs)
