"""A stream on a device. What it carries stays there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensmith.graph.arrays import Array
from tensmith.graph.dtypes import NATIVE
from tensmith.runtime.device.device import DeviceArray
from tensmith.runtime.model import Model
from tensmith.runtime.stream import Stream

if TYPE_CHECKING:
    from tensmith.runtime.device.model import DeviceModel

# A fixed input of more bytes goes up just once. A smaller one may hold sizes, which the host reads.
_WORTH_KEEPING = 256


class DeviceStream(Stream):
    """If any input of a step is a tensor on the device, so is every output."""

    def __init__(self, model: DeviceModel, carry: Mapping[str, str] | None, initial: Mapping[str, Any] | None) -> None:
        self._device = device = model._device
        self._reserve = device.zeros
        self._uploaded: tuple[Mapping[str, Any], dict[str, DeviceArray]] = {}, {}
        with device.active():
            own = {**initial, **device.residents(initial)} if isinstance(initial, Mapping) else initial
            super().__init__(model, carry, own)
            # The device's own stream, on which this one's tensors were last used.
            self._queue = device.api and device.api.current_stream()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """After whatever used its tensors last."""
        with self._device.active():
            if (api := self._device.api) and (queue := api.current_stream()) != self._queue:
                queue.wait_stream(self._queue)
                self._queue = queue
                for value in (*self._state.contents().values(), *self._fixed.values(), *self._uploaded[1].values()):
                    if isinstance(value, DeviceArray):
                        value.tensor.record_stream(queue)
            yield

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            return super().run(feeds)
        device = self._device
        with self._in_turn():
            if self._uploaded[0] is not self._fixed:
                large = {n: x for n, x in self._fixed.items() if _is_large(x)}
                self._uploaded = self._fixed, {name: device.upload(x) for name, x in large.items()}
            resident = device.residents(feeds)
            outputs = super().run({**self._uploaded[1], **feeds, **resident})
            return {name: device.handed_over(y, bool(resident)) for name, y in outputs.items()}

    def copy(self) -> Stream:
        with self._in_turn():
            return super().copy()

    __copy__ = copy

    def _contents(self) -> dict[str, Any]:
        with self._in_turn():
            return {name: self._device.handed_over(x, False) for name, x in super()._contents().items()}

    def _reorder(self, rows: Array) -> None:
        with self._in_turn():
            super()._reorder(rows)

    def _shorten(self, axis: int, length: int) -> None:
        with self._in_turn():
            super()._shorten(axis, length)

    def _whole_call(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return Model.run(self._model, feeds)  # A device model's own would bring the outputs to the host.


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in NATIVE and value.nbytes > _WORTH_KEEPING
