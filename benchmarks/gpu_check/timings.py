"""What is timed on a device. Inputs and outputs stay there, and each figure is a median."""

import copy
import statistics
from functools import partial

import numpy as np
import torch

import tensmith
from benchmarks.gpu_check.checks import FLOAT32_TOLERANCE, relative_error
from benchmarks.gpu_check.networks import NETWORKS, build, decoder
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import TOLERANCES
from tensmith.timing import Stopwatch
from tensmith.torch import InstanceNormDropout

TURNS, CALLS = 5, 10
# The most that Tensmith's time may be, as a share of another's. Level means within the noise of such a run.
LEVEL, OF_EAGER, OF_COPY = 1.05, 0.5, 1.3


def _medians(calls, target, alone, small):
    """Milliseconds by engine, for a call that is waited for and for one of a queue. The second hides the host's time.

    The engines take turns, while no other process uses the device.
    """

    def milliseconds(call, count):
        target.synchronize()
        with Stopwatch() as watch:
            for _ in range(count):
                call()
            target.synchronize()
        return 1e3 * watch.seconds / count

    for call in calls.values():
        for _ in range(0 if small else 4):  # Compiles, and captures.
            call()
    waited, queued, count = {name: [] for name in calls}, {name: [] for name in calls}, 1 if small else CALLS
    with alone():
        for _ in range(1 if small else TURNS):
            for name, call in calls.items():
                waited[name] += [milliseconds(call, 1) for _ in range(count)]
                queued[name].append(milliseconds(call, count))
    return [{name: statistics.median(each) for name, each in times.items()} for times in (waited, queued)]


def _peers(module, inputs, target, mode):
    """PyTorch's compiler may refuse a card or lack a C compiler, which must not cost the other figures."""
    peers, note = {"eager": partial(module, *inputs)}, ""
    if target.api:
        compiled = partial(torch.compile(copy.deepcopy(module), mode=mode), *inputs)
        try:
            compiled()
            peers["torch.compile"] = compiled
        except Exception as error:
            note = f"; torch.compile failed: {type(error).__name__}"
    return peers, note


def _row(times, limits, note):
    """Targets are for calls that are waited for."""
    ms, queued = times
    shares = {name: ms["tensmith"] / ms[name] for name in limits if name in ms}
    missed = [
        f"{shares[name]:.2f}x the time of {name}, not {limits[name]}x" for name in shares if shares[name] > limits[name]
    ]
    result = "slow" if missed else "ok" if shares.keys() == limits.keys() else "no peer"
    return {"ms": ms, "queued": queued, "note": "; ".join([note, *missed]), "result": result}


@torch.no_grad()
def network(name, batch, device, small, alone):
    target, (module, feeds, source) = open_device(device), build(name, batch, small)
    precision, dtype = ("fp16", torch.float16) if target.hardware.tensor_cores else ("fp32", torch.float32)
    shapes = {key: tuple(x.shape) for key, x in feeds.items()}
    with Stopwatch() as compiling:
        model = tensmith.compile(source, device, precision=precision, shapes=shapes, strict=True)
    inputs, module = [x.to(target.place) for x in feeds.values()], module.to(target.place)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    error = relative_error(model(*inputs), module(*inputs), TOLERANCES.get(precision, FLOAT32_TOLERANCE))
    # PyTorch gets its best case: weights and inputs already in 16 bits, and channels last.
    theirs = [x.to(dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    peers, note = _peers(module.to(dtype, memory_format=torch.channels_last), theirs, target, "reduce-overhead")
    ms = _medians({"tensmith": partial(model, *inputs), **peers}, target, alone, small)
    limits = {"torch.compile": LEVEL} | ({"eager": OF_EAGER} if batch == 1 else {})
    note = f"{precision}, error {error:.1e}, compiled in {compiling.seconds:.0f} s{note}"
    return _row(ms, limits if target.api and precision == "fp16" else {}, note)


@torch.no_grad()
def norm_with_dropout(device, small, alone):
    target = open_device(device)
    x = torch.randn(*(2, 64, 8, 8) if small else (128, 64, 128, 128), device=target.place)
    layer, spare = InstanceNormDropout(64).to(target.place), torch.empty_like(x)
    plain = torch.nn.Sequential(torch.nn.InstanceNorm2d(64, affine=True), torch.nn.Dropout(0.1)).to(target.place)
    y = layer(x)[-2:].clone()
    error = relative_error(y, plain[0](x[-2:]) * (y != 0) / 0.9, FLOAT32_TOLERANCE)
    peers, note = _peers(plain, [x], target, "default")  # With CUDA graphs it would first copy the input.
    ms = _medians({"tensmith": partial(layer, x), **peers, "copy": partial(spare.copy_, x)}, target, alone, small)
    return _row(ms, {"copy": OF_COPY}, f"fp32, error {error:.1e}{note}")


def decoding_step(device, small, alone):
    """It has no peer and no target. Each call is a further token."""
    target, token = open_device(device), {"input_ids": np.zeros((1, 1), np.int64)}
    precision = "fp16" if target.hardware.tensor_cores else "fp32"
    stream = tensmith.compile(decoder(small)[0], device, precision=precision).stream()
    return _row(_medians({"tensmith": partial(stream.run, token)}, target, alone, small), {}, precision)


def groups(device):
    found = {f"{name}, batch {batch}": partial(network, name, batch) for name in NETWORKS for batch in (1, 32)}
    found["decoder, one step"] = decoding_step
    if open_device(device).api:
        found["InstanceNormDropout (128, 64, 128, 128)"] = norm_with_dropout
    return [{title: timing} for title, timing in found.items()]
