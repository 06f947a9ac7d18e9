"""What is checked on a device. Each check gives a note for the table, or raises."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch

import tensmith
from benchmarks.gpu_check.kernels import CASES, SPREAD_CASES, Case, normal, reference, whole
from benchmarks.gpu_check.networks import NETWORKS, build, decoder
from benchmarks.gpu_check.plans import PROMPT, STEPS
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import PRECISIONS, TOLERANCES
from tensmith.torch import InstanceNormDropout

FLOAT32_TOLERANCE = 1e-4
# Each kernel also runs on a batch this many times as large, which is enough to reach its largest tile.
LARGE = 512
MOST_CAPTURES = 4


def relative_error(found, expected, tolerance):
    found, expected = (np.asarray(y.detach().cpu().float() if torch.is_tensor(y) else y) for y in (found, expected))
    assert found.shape == expected.shape, f"the shape is {found.shape}, not {expected.shape}"
    error = np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected.astype(float))
    assert error <= (0 if expected.dtype.kind in "iub" else tolerance), f"the relative error is {error:.1e}"
    return error


def launched(model):
    """The kinds of the launches of its last call."""
    filled = ((each.segment, each._filled_for) for e in model._executors for each in e.segments.values())
    return [a.kind for s, last in filled if last for a, n in zip(s.launches, last[0].tasks, strict=True) if n > 0]


def compared(source, examples, device, precision):
    """Each example runs three times, launch by launch and then as a graph, and must give the same bits each time."""
    shapes, errors, kinds = {name: x.shape for name, x in examples[0][0].items()}, [], []
    ours = tensmith.compile(source, device, precision=precision, strict=True, shapes=shapes)
    for feeds, expected in examples:
        first, *again = (next(iter(ours.run(feeds).values())) for _ in range(3 if ours._device.api else 1))
        errors.append(relative_error(first, expected, TOLERANCES.get(precision, FLOAT32_TOLERANCE)))
        assert all(np.array_equal(y, first) for y in again), "the same inputs gave other bits"
        kinds += launched(ours)
    return f"error {max(errors):.1e}", list(dict.fromkeys(kinds))


def kernel(case, precision, device, small):
    (expected,) = reference(case.model(), case.feeds)
    examples = [(case.feeds, expected)]
    if case.has_batch and not small:
        rows = whole(0, len(expected), LARGE * len(expected))
        examples.append(({name: x[rows] for name, x in case.feeds.items()}, expected[rows]))
    error, kinds = compared(case.model(), examples, device, precision)
    return f"{error}; {', '.join(kinds)}"


@torch.no_grad()
def network(name, precision, device, small):
    module, feeds, source = build(name, 2, small)
    example = {key: x.numpy() for key, x in feeds.items()}, module(*feeds.values()).numpy()
    return compared(source, [example], device, precision)[0]


def tf32_bias(device, small):
    """Were the operands truncated, every product of positive numbers would be 7e-4 too small."""
    x, w = np.abs(normal(256, 512)), np.abs(normal(512, 256))
    found = tensmith.compile(Case("y = MatMul(x, w)", {"x": x}, {"w": w}).model(), device, precision="tf32")(x)
    bias = (found / (x.astype(float) @ w)).mean() - 1
    assert abs(bias) < 5e-5, f"the mean error is {bias:.1e}"
    return f"mean error {bias:.1e}"


def decoding(precision, device, small):
    """Token by token, against the whole text in one pass."""
    (source, empty), steps = decoder(small), 3 if small else STEPS
    ids = whole(0, 50, 1, PROMPT + steps)
    expected = reference(source, {"input_ids": ids, **empty})[0]
    stream = (model := tensmith.compile(source, device, precision=precision, strict=True)).stream()
    found = [stream.run({"input_ids": part})["logits"] for part in np.split(ids, range(PROMPT, PROMPT + steps), 1)]
    error = relative_error(np.concatenate(found, 1), expected, TOLERANCES.get(precision, FLOAT32_TOLERANCE))
    captures = sum(each.graphs.captures for e in model._executors for each in e.segments.values() if each.graphs)
    assert captures <= MOST_CAPTURES, f"{steps} steps took {captures} captures"
    return f"error {error:.1e}; {captures} capture(s) in {steps} steps"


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


def _rounds(case):
    return case.product != "int8" and any(op in case.nodes for op in ("MatMul", "Conv"))


def groups(device):
    """The checks by title, in groups that each take a process."""
    target = open_device(device)
    precisions = PRECISIONS if target.hardware.tensor_cores else PRECISIONS[:1]
    found = [
        {f"{name}, {p}": partial(kernel, c, p) for name, c in cases.items() if p == "fp32" or _rounds(c)}
        for cases in (CASES, SPREAD_CASES)
        for p in precisions
    ]
    found += [{f"{name}, fp32": partial(network, name, "fp32")} for name in NETWORKS]
    found += [{f"decoder, {p}": partial(decoding, p)} for p in precisions if p in ("fp32", "fp16")]
    runtime = {"graphs, streams and threads": replays, "bad index": bad_index}
    if target.hardware.tensor_cores:
        runtime |= {"tf32 is rounded": tf32_bias}
    if target.api:
        runtime |= {"InstanceNormDropout": norm_with_dropout, "out of memory": out_of_memory}
        runtime |= {"64-bit indices": wide_indices}
    return [*found, runtime]
