"""What is checked on a device. Each check gives a note for the table, or raises."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch

import tensmith
from benchmarks.gpu_check.kernels import CASES, Case, normal
from benchmarks.gpu_check.networks import NETWORKS, build
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import PRECISIONS, TOLERANCES
from tensmith.torch import InstanceNormDropout

FLOAT32_TOLERANCE = 1e-4
# Each kernel also runs on this many copies of its batch, which is enough to reach its largest tile.
LARGE = 512


def relative_error(found, expected, tolerance):
    found, expected = (np.asarray(y.detach().cpu().float() if torch.is_tensor(y) else y) for y in (found, expected))
    assert found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}"
    error = np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))
    assert error <= (0 if expected.dtype.kind in "iub" else tolerance), f"the relative error is {error:.1e}"
    return error


def against_cpu(source, feed_sets, device, precision):
    """Each set runs three times: launch by launch, while it is captured, and replayed."""
    shapes, errors = {name: x.shape for name, x in feed_sets[0].items()}, []
    ours = tensmith.compile(source, device, precision=precision, strict=True, shapes=shapes)
    cpu = tensmith.compile(source, threads=2)
    for feeds in feed_sets:
        (expected,) = cpu.run(feeds).values()
        for _ in range(3 if ours._device.api else 1):
            (found,) = ours.run(feeds).values()
            errors.append(relative_error(found, expected, TOLERANCES.get(precision, FLOAT32_TOLERANCE)))
    return f"error {max(errors):.1e}"


def kernel(name, precision, device, small):
    case = CASES[name]
    large = {key: np.concatenate([x] * LARGE) for key, x in case.feeds.items() if not small}
    return against_cpu(case.model(), [case.feeds] if small else [case.feeds, large], device, precision)


def network(name, precision, device, small):
    _, feeds, source = build(name, 2, small)
    return against_cpu(source, [{key: x.numpy() for key, x in feeds.items()}], device, precision)


def norm_with_dropout(device, small):
    layer, plain = InstanceNormDropout(5, dropout_p=0.25).to(open_device(device).place), torch.nn.InstanceNorm2d(5)
    for shape in ((2, 5, 37, 41),) if small else ((2, 5, 37, 41), (3, 5, 128, 128), (1, 5, 300, 301)):
        x = torch.from_numpy(normal(*shape) + 10).requires_grad_()
        there = x.detach().to(layer.weight.device).requires_grad_()
        y, pull = layer(there), torch.from_numpy(normal(*shape, seed=1))
        expected = plain(x) * (kept := y.cpu() != 0) / 0.75
        assert abs(kept.float().mean() - 0.75) < 0.02, f"{kept.float().mean():.3f} of the elements are kept"
        y.backward(pull.to(y.device))
        expected.backward(pull)
        error = max(
            relative_error(y, expected, FLOAT32_TOLERANCE), relative_error(there.grad, x.grad, FLOAT32_TOLERANCE)
        )
    return f"error {error:.1e}"


@cache
def _two_kernels(device):
    return tensmith.compile(Case("s = Softmax(x)  y = Softmax <axis = 0> (s)", {"x": normal(3, 50)}).model(), device)


def replays(device, small):
    """Every output is kept until the end, so one that a later call overwrote would show."""
    target, model = open_device(device), _two_kernels(device)

    def calls(seed):
        own_stream = target.api.stream(target.api.Stream()) if target.api else nullcontext()
        with own_stream:
            given = [torch.from_numpy(normal(rows, 50, seed=seed + n)) for n, rows in enumerate((3, 3, 3, 9, 9, 3, 9))]
            results = [model(x.to(target.place)) for x in given]
            assert all(y.device == target.place for y in results), "an output is not on the device"
            return [relative_error(y, x.softmax(1).softmax(0), 1e-5) for x, y in zip(given, results, strict=True)]

    with ThreadPoolExecutor(3) as pool:
        return f"error {max(map(max, pool.map(calls, (0, 10, 20)))):.1e}"


def _refused(call, words):
    try:
        call()
    except tensmith.InputError as error:
        assert words in str(error), str(error)
    else:
        raise AssertionError("no error was raised")


def bad_index(device, small):
    case = CASES["lookup"]
    model, ids = tensmith.compile(case.model(), device), case.feeds["ids"]
    for _ in range(3):
        _refused(partial(model, np.where(ids == ids.max(), 50, ids)), "index 50 is out of range")
        relative_error(model(ids), case.weights["table"][ids], 0)
    return "raised"


def out_of_memory(device, small):
    outer = Case("t = Transpose(x)  s = Mul(x, t)  p = Softmax(s)  y = ReduceMax(p)", {"x": normal(3, 1)})
    model = tensmith.compile(outer.model(), device)
    before = model(outer.feeds["x"])
    _refused(partial(model, normal(1 << 20, 1)), "out of memory")
    relative_error(model(outer.feeds["x"]), before, 0)
    return "raised, and the model still runs"


def wide_indices(device, small):
    """One tensor of more than 2**31 bytes, whose last row must land in the right place."""
    rows, place = 2**16 + 3, open_device(device).place
    row = np.arange(2**15).astype(np.uint8)
    model = tensmith.compile(Case("y = Add(x, row)", {"x": row[:, None]}, {"row": row}).model(), device)
    x = (torch.arange(rows, device=place) % 251).to(torch.uint8)[:, None]
    relative_error(model(x)[-5:].cpu().numpy(), x[-5:].cpu().numpy() + row, 0)
    return "exact"


def groups(device):
    """The checks by title, in groups that each take a process."""
    target = open_device(device)
    precisions = PRECISIONS if target.hardware.tensor_cores else PRECISIONS[:1]
    found = [
        {f"{name}, {p}": partial(kernel, name, p) for name, c in CASES.items() if p == "fp32" or c.product == "float"}
        for p in precisions
    ]
    found += [{f"{name}, fp32": partial(network, name, "fp32")} for name in NETWORKS]
    runtime = {"graphs, streams and threads": replays, "bad index": bad_index}
    if target.api:
        runtime |= {"InstanceNormDropout": norm_with_dropout, "out of memory": out_of_memory}
        runtime |= {"64-bit indices": wide_indices}
    return [*found, runtime]
