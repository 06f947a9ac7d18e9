"""What the launch plans say of a large card, with no card: `python -m benchmarks.gpu_check.plans [decoder.onnx ...]`.

Nothing is launched, so the times are the host's alone, and lack those of the driver's calls.
"""

import statistics
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu_check.networks import NETWORKS, build
from benchmarks.gpu_check.recorder import Recorder
from tensmith.compiler.entry import compile_model
from tensmith.options import Options
from tensmith.runtime.device import segment
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import INTERPRETER, VENDORS, Hardware
from tensmith.timing import time_call

CORES, MANY_BLOCKS = 132, 100
PROMPT, STEPS = 7, 128


def _on_a_card(source, api=None, **options):
    hardware = Hardware(replace(VENDORS[INTERPRETER], graph="CUDAGraph"), CORES)
    device = replace(open_device(INTERPRETER, "fp16"), hardware=hardware, api=api)
    return compile_model(source, Options(1, strict=True, device=device, **options))


def share_in_many_blocks(source, shapes) -> float:
    """Of the FLOPs of a model that is one segment."""
    (loaded,) = _on_a_card(source, shapes=shapes)._executors[0].segments.values()
    sizes = {f"{name}[{axis}]": n for name, shape in shapes.items() for axis, n in enumerate(shape)}
    plan = loaded.plan(tuple(sizes[name] for name in loaded.segment.tape.symbols))
    flops = np.array([plan.registers[launch.flops] for launch in loaded.segment.launches])
    return flops[plan.rows.tasks >= MANY_BLOCKS].sum() / flops[plan.rows.tasks > 0].sum()


def step_feeds(model, past: int, count: int) -> dict:
    ids = np.arange(past, past + count)[None]
    usual = {"input_ids": ids % 50, "position_ids": ids, "attention_mask": np.ones((1, past + count), np.int64)}
    return {port.name: usual[port.name] for port in model.inputs if port.name in usual}


def decoding(source) -> tuple[int, int, float]:
    """After a prompt: the captures, the replays, and the median seconds of a step."""
    api = Recorder(lambda calls: None)
    with mock.patch.object(segment, "_launch", api.issue):
        stream = (model := _on_a_card(source, api)).stream()
        stream.run(step_feeds(model, 0, PROMPT))
        times = [time_call(stream.run, step_feeds(model, PROMPT + step, 1)) for step in range(STEPS)]
    return len(api.captured), api.replays, statistics.median(times)


def main() -> None:
    torch.set_num_threads(1)  # Copies on the host stand in for transfers.
    for name in NETWORKS:
        _, feeds, source = build(name, 1)
        share = share_in_many_blocks(source, {key: tuple(x.shape) for key, x in feeds.items()})
        print(f"{name}, batch 1: {share:.1%} of the FLOPs are in launches of {MANY_BLOCKS} blocks or more")
    for path in sys.argv[1:]:
        captures, replays, seconds = decoding(path)
        print(f"{path}: {captures} capture(s) and {replays} replays in {STEPS} steps of {1e3 * seconds:.2f} ms")


if __name__ == "__main__":
    main()
