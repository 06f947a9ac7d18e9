"""A compiled model on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.segment import Engine, LoadedSegment
from tensmith.runtime.device.stream import DeviceStream
from tensmith.runtime.executor import Executor
from tensmith.runtime.feeds import check_destination, check_names
from tensmith.runtime.model import Model
from tensmith.runtime.program import HostCall, Program, Segment
from tensmith.runtime.shortcut import shortcut_of
from tensmith.runtime.stream import Stream
from tensmith.tiling.run.device import DeviceTiledCall


class DeviceExecutor(Executor):
    """Arrays stay on the device between segments, and through If and Loop."""

    array_types = np.ndarray, DeviceArray

    def __init__(self, program: Program, threads: int, device: Device) -> None:
        self.device, self.ready, self.empty = device, device.ready, device.empty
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
        return self.device.ready(value)

    def _for_python(self, call: HostCall, value: Any) -> Any:
        return np.asarray(value) if isinstance(value, DeviceArray) and call.op not in ("If", "Loop") else value


class DeviceModel(Model):
    """If any input is a tensor on the device, so is every output. Otherwise outputs are NumPy arrays."""

    def __init__(self, device: Device, program: Program, *arguments: Any, **options: Any) -> None:
        self.device, self._device = device.name, device
        super().__init__(program, *arguments, **options)
        self._programs = (self._executors[0].program,)
        self._shortcut = shortcut if (shortcut := shortcut_of(self._executors[0])) and shortcut.segment else None

    def _executor(self, program: Program) -> Executor:
        return DeviceExecutor(program, self.threads, self._device)

    def stream(self, carry: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> Stream:
        return DeviceStream(self, carry, initial)

    def run(self, feeds: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        device, out = self._device, out or {}
        if self._blended or not isinstance(feeds, Mapping):
            return super().run(feeds, out)
        check_names(out, self.outputs, "output")
        with device.active():
            resident, destinations = device.residents(feeds), device.residents(out)
            for name in out.keys() - destinations.keys():
                check_destination(name, out[name])
            outputs = super().run({**feeds, **resident})
            for name, given in out.items():
                result, destination = outputs[name], destinations.get(name, given)
                if (np.shape(result), getattr(result, "dtype", None)) != (destination.shape, destination.dtype):
                    found, made = f"{destination.dtype} {destination.shape}", getattr(result, "dtype", "a sequence")
                    raise InputError(f"out[{quoted(name)}] is {found}; the output is {made} {np.shape(result)}")
            for name, given in out.items():
                with device.torch.inference_mode():  # The destination may have been made in it.
                    destinations.get(name, given)[...] = outputs[name]
            return {n: out[n] if n in out else device.handed_over(y, bool(resident)) for n, y in outputs.items()}

    def _run(self, feeds: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any]:
        outputs = super()._run(feeds, out)
        if not self._blended:
            return outputs
        with self._device.active():  # Tiles are blended on the host.
            return {name: self._device.handed_over(y, False) for name, y in outputs.items()}
