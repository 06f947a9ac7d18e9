"""A compiled model on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.graph.dtypes import NATIVE, DType
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.segment import Engine, LoadedSegment
from tensmith.runtime.executor import Executor
from tensmith.runtime.feeds import check_names
from tensmith.runtime.model import Model
from tensmith.runtime.program import HostCall, Program, Segment
from tensmith.tiling.run.device import DeviceTiledCall


class DeviceExecutor(Executor):
    """Arrays stay on the device between segments, and through If and Loop."""

    def __init__(self, program: Program, threads: int, device: Device) -> None:
        self.device = device
        with device.active():
            super().__init__(program, threads)
        self.tiled = {key: DeviceTiledCall(t.call, self.segments, program, device) for key, t in self.tiled.items()}
        self.program = replace(program, weights=np.empty(0, np.uint8))  # The device has the only copy.

    def _loaded(self, segments: Sequence[Segment]) -> list[Any]:
        engine = Engine(self.program, self.device)
        return [LoadedSegment(segment, engine) for segment in segments]

    def run(self, arguments: Sequence[Any], symbols: dict[str, int], out: Mapping[int, Any]) -> list[Any]:
        with self.device.active():
            return super().run(arguments, symbols, out)

    def _entering(self, value: Any) -> Any:
        return value.kernel_ready() if isinstance(value, DeviceArray) else self.device.upload(np.asarray(value))

    def _leaving(self, shape: tuple[int, ...], dtype: DType, offered: Any) -> Any:
        return self.device.empty(shape, dtype)

    def _for_python(self, call: HostCall, value: Any) -> Any:
        return np.asarray(value) if isinstance(value, DeviceArray) and call.op not in ("If", "Loop") else value


class DeviceModel(Model):
    """If any input is a tensor on the device, so is every output. Otherwise outputs are NumPy arrays."""

    def __init__(self, device: Device, program: Program, *arguments: Any, **options: Any) -> None:
        self.device, self._device = device.name, device
        super().__init__(program, *arguments, **options)
        self._programs = (self._executors[0].program,)

    def _executor(self, program: Program) -> Executor:
        return DeviceExecutor(program, self.threads, self._device)

    def _run(self, feeds: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any]:
        device = self._device
        if not isinstance(feeds, Mapping):
            return super()._run(feeds, out)
        check_names(out, self.outputs, "output")
        with device.active():
            resident, destinations = (
                {name: array for name, value in each.items() if (array := device.resident(str(name), value))}
                for each in (feeds, out)
            )
            outputs = super()._run({**feeds, **resident}, {n: y for n, y in out.items() if n not in destinations})
            for name, destination in destinations.items():
                result = outputs[name]
                if (np.shape(result), getattr(result, "dtype", None)) != (destination.shape, destination.dtype):
                    found, made = f"{destination.dtype} {destination.shape}", getattr(result, "dtype", "a sequence")
                    raise InputError(f"out[{quoted(name)}] is {found}; the output is {made} {np.shape(result)}")
            for name, destination in destinations.items():
                with device.torch.inference_mode():  # The destination may have been made in it.
                    destination.tensor.copy_(self._handed_over(outputs[name], True))
            return {n: out[n] if n in out else self._handed_over(y, bool(resident)) for n, y in outputs.items()}

    def _handed_over(self, value: Any, on_device: bool) -> Any:
        if isinstance(value, DeviceArray):
            return value.tensor if on_device else np.asarray(value)
        if on_device and isinstance(value, np.ndarray) and value.dtype in NATIVE:
            return self._device.upload(value).tensor
        return value
