"""`memory_limit` on a device. An input on the host goes up a tile at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensmith.graph.dtypes import Array, DType
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.kernels import pointee
from tensmith.runtime.program import ALIGNMENT, HostCall, Program
from tensmith.tiling.run.runner import TiledCall


class DeviceTiledCall(TiledCall):
    def __init__(self, call: HostCall, segments: Mapping[int, Any], program: Program, device: Device) -> None:
        super().__init__(call, segments, program)
        self._device = device

    def run(self, slots: list[Any], symbols: Mapping[str, int], out: Mapping[int, Array]) -> None:
        super().run(slots, symbols, out)
        self._idle.clear()  # PyTorch's allocator keeps the block instead, and knows which stream is using it.

    def _argument(self, value: Any) -> Any:
        return value.kernel_ready() if isinstance(value, DeviceArray) else np.asarray(value)

    def _is_readable(self, x: Any) -> bool:
        return isinstance(x, DeviceArray)

    def _result(self, shape: tuple[int, ...], dtype: DType, offered: Array | None) -> Any:
        return self._device.empty(shape, dtype)

    def _copy(self, tile: Array, memory: Any) -> None:
        self._device.fill(memory[: tile.nbytes].view(pointee(tile.dtype)).view(tile.shape), tile)

    def _block(self, count: int) -> Any:
        return self._device.bytes(-(-count // ALIGNMENT) * ALIGNMENT)
