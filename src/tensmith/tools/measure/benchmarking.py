"""Timing Tensmith, alone or in turns with its peers."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.errors import InputError, needing_memory, quoted
from tensmith.frontend.source import SourceLike
from tensmith.options import checked_arithmetic
from tensmith.progress import Progress, silently
from tensmith.tools.measure.child import EngineError
from tensmith.tools.measure.compare import Comparison, check_tolerance, compare_outputs, tolerance_at
from tensmith.tools.measure.engines import PEERS, TENSMITH, Job
from tensmith.tools.measure.feeds import Feeds, Shapes, given_or_made_up, shapes_of
from tensmith.tools.measure.opening import Built, input_ports, open_model, precision_of
from tensmith.tools.measure.processor import processor_name
from tensmith.tools.measure.worker import Worker, take_turns


@dataclass(frozen=True)
class Timing:
    """One engine's figures. A peer's `relative_error` and `mismatch` set Tensmith's outputs against its own."""

    engine: str
    version: str
    device: str
    threads: int | None
    runs: int
    mean_ms: float
    deviation_ms: float
    min_ms: float
    median_ms: float
    p99_ms: float
    max_ms: float
    samples_per_second: float
    startup_seconds: float  # from the start of a process to its first answer
    peak_memory_bytes: int | None
    relative_error: float | None = None
    mismatch: str | None = None
    precision: str = "fp32"  # what its products really ran in
    error_against_float32: float | None = None  # of its own outputs


@dataclass(frozen=True)
class Benchmark:
    """`speedup` is the median of the fastest peer with the same outputs, over Tensmith's."""

    shapes: dict[str, tuple[int, ...]]
    tensmith: Timing
    peers: tuple[Timing, ...]
    failures: dict[str, str]  # peers that could not run the model, and why
    fastest_peer: str | None
    speedup: float | None
    other_devices: tuple[Timing, ...] = ()  # Tensmith on each device after the first, and checked against that
    peers_at_default: tuple[Timing, ...] = ()  # those that would choose another precision; not counted in `speedup`
    float32_engine: str | None = None  # whose outputs `error_against_float32` is measured from
    processor: str = ""

    @property
    def ok(self) -> bool:
        """False if peers were asked for and none confirmed Tensmith's outputs, or if two devices disagree."""
        if any(timing.mismatch for timing in self.other_devices):
            return False
        return self.speedup is not None or not (self.peers or self.failures)


@needing_memory("time this model")
def benchmark(
    source: "SourceLike | Built",
    *,
    inputs: Feeds | None = None,
    shapes: Shapes | None = None,
    batch: int | None = None,
    against: str | Sequence[str] = (),
    threads: int | None = None,
    device: str = "cpu",
    arithmetic: str = "fast",
    seconds: float = 3.0,
    runs: int | None = None,
    warmup: int = 3,
    tolerance: float | None = None,
    seed: int | None = None,
    example_inputs: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Benchmark:
    """Times `model.run`, and the same model in the peers named by `against`: "onnxruntime", "openvino".

    Each engine runs in its own process, for about `seconds` or for exactly `runs` calls. Without `inputs`, seeded
    ones are made up from `shapes` and `batch`. Other options go to `tensmith.compile`. With several
    devices, as in "cpu,cuda", each is timed, peers use the first, and `precision` is for those other than the CPU.

    Peers are held to float32, or given their nearest to a lower `precision`. One whose default differs from that is
    also timed at its default.
    """
    peers = _peer_names(against)
    check_tolerance(tolerance)
    options["arithmetic"] = checked_arithmetic(arithmetic)
    if not 0 <= seconds < math.inf or warmup < 0 or (runs is not None and runs < 1):
        raise InputError("seconds and warmup must be finite and at least 0, and runs at least 1")
    report = progress or silently
    with ExitStack() as stack:
        model = open_model(source, example_inputs)
        is_built, is_usual_tolerance = isinstance(model, Built), tolerance is None
        tolerance = tolerance_at(precision_of(model, options), tolerance)
        if is_built and peers:
            raise InputError("a peer cannot run a built file; give the ONNX model to compare engines")
        if inputs is None and not shapes and batch is None:
            inputs = model.examples
        feeds = given_or_made_up(input_ports(model), inputs, shapes, batch, seed)
        path = model.file
        if path is None:
            assert not isinstance(model, Built)
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.onnx"
            path.write_bytes(model.serialized())
        del model

        report(f"starting {TENSMITH}", 0, 1 + len(peers))
        job, *more = (Job(TENSMITH, str(path), feeds, threads, *each) for each in _devices(device, options))
        own = [stack.enter_context(Worker(each)) for each in (job, *more)]
        alike, defaults, failures = [], [], {}
        for done, peer in enumerate(peers, 1):
            report(f"starting {peer}", done, 1 + len(peers))
            label, peer_job = peer, replace(job, engine=peer, threads=own[0].started.threads)
            try:
                alike.append(worker := stack.enter_context(Worker(peer_job)))
                # Held to fewer instructions, OpenVINO still chooses bfloat16, and then emulates it or fails.
                if worker.started.precision != worker.started.default_precision and not options.get("_isa"):
                    label = f"{peer} at its default"
                    defaults.append(stack.enter_context(Worker(replace(peer_job, at_default=True))))
            except EngineError as error:
                failures[label] = str(error) if label == peer else f"{label}: {error}"
        workers, found = [*own, *alike, *defaults], own[0].started.outputs
        reference, exact = _in_float32([*alike, *own], None if is_built else job)
        times = take_turns(workers, seconds, runs, warmup, lambda done, total: report("timing", done, total))
        samples = batch or next((shape[0] for shape in shapes_of(feeds).values() if shape), 1)

        def timing(worker: Worker) -> Timing:
            outputs, compared = worker.started.outputs, Comparison()
            theirs = tolerance_at(worker.started.precision, None)
            coarser = is_usual_tolerance and (theirs or 0) > (tolerance or 0)
            if worker is not own[0]:
                compared = compare_outputs(found, outputs, theirs if coarser else tolerance)
            result = _timing(worker, times[workers.index(worker)], samples, compared)
            if exact is None:
                return result
            # Agreeing with a coarser peer says too little, so float32's outputs must confirm ours too.
            unconfirmed = compare_outputs(found, exact, tolerance).problem if coarser else None
            error = _error(compare_outputs(outputs, exact))
            return replace(result, error_against_float32=error, mismatch=result.mismatch or unconfirmed)

        (ours, *devices), checked, unpinned = (tuple(map(timing, group)) for group in (own, alike, defaults))

    fastest = min((peer for peer in checked if peer.mismatch is None), key=lambda peer: peer.median_ms, default=None)
    name, speedup = (fastest.engine, fastest.median_ms / ours.median_ms) if fastest else (None, None)
    return Benchmark(
        shapes_of(feeds), ours, checked, failures, name, speedup, tuple(devices), unpinned, reference, processor_name()
    )


def _in_float32(workers: Sequence[Worker], job: Job | None) -> tuple[str | None, Feeds | None]:
    """The name and outputs of the first engine that runs in float32. If none does, `job` is run once more, untimed."""
    for worker in workers:
        if worker.started.precision == "fp32":
            return worker.name, worker.started.outputs
    if job is None:
        return None, None
    with Worker(replace(job, options={**job.options, "precision": "fp32"})) as worker:
        return worker.name, worker.started.outputs


def _error(compared: Comparison) -> float | None:
    return compared.relative_error if any(each.relative_error is not None for each in compared) else None


def _devices(device: str, options: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    names = list(dict.fromkeys(name.strip() for name in str(device).split(",")))
    return [(name, options | {"precision": "fp32"} if name == "cpu" and len(names) > 1 else options) for name in names]


def _peer_names(against: str | Sequence[str]) -> list[str]:
    given = against.split(",") if isinstance(against, str) else against
    names = list(dict.fromkeys(name.strip().lower() for name in given if name.strip()))
    for name in names:
        if name not in PEERS:
            raise InputError(f"unknown peer {quoted(name)}; choose from {', '.join(PEERS)}")
        if find_spec(name) is None:
            raise InputError(f"the peer {name} is not installed: pip install {name}")
    return names


def _timing(worker: Worker, seconds: list[float], samples: int, compared: Comparison) -> Timing:
    ms = 1e3 * np.array(seconds)
    return Timing(
        engine=worker.name,
        version=worker.started.version,
        device=worker.started.device,
        threads=worker.started.threads,
        runs=len(ms),
        mean_ms=float(ms.mean()),
        deviation_ms=float(ms.std()),
        min_ms=float(ms.min()),
        median_ms=float(np.median(ms)),
        p99_ms=float(np.percentile(ms, 99)),
        max_ms=float(ms.max()),
        samples_per_second=samples * 1e3 / float(ms.mean()),
        startup_seconds=worker.startup_seconds,
        peak_memory_bytes=worker.peak_memory(),
        relative_error=_error(compared),
        mismatch=compared.problem,
        precision=worker.started.precision,
    )
