"""What a device can do at best, as the profiler's yardstick."""

from collections.abc import Callable

from tensmith.runtime.device.device import Device
from tensmith.timing import time_calls


def measure_device_peak(device: Device) -> tuple[float, float]:
    """FLOPs a second in a large product by the vendor's library, and bytes a second in a copy.

    TF32 is measured as float16, whose rate is twice its own.
    """
    torch, side = device.torch, 4096 if device.api else 256
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(device.precision, torch.float16)

    def seconds(call: Callable[[], object]) -> float:
        def finish() -> None:
            call()
            device.synchronize()

        return min(time_calls(finish, 5))

    with device.active():
        matrix = torch.rand(side, side, dtype=dtype, device=device.place)
        halves = device.bytes(32 * side**2).view(2, -1)
        flops = 2 * side**3 / seconds(lambda: matrix @ matrix)
        bandwidth = 32 * side**2 / seconds(lambda: halves[0].copy_(halves[1]))
    return flops / (2 if device.precision == "tf32" else 1), bandwidth
