"""`tensmith demo`."""

from importlib.util import find_spec

import typer

from tensmith.cli import options as o
from tensmith.cli.bench import Seconds, print_benchmark
from tensmith.cli.output import FAILED_CHECK, compile_with_bar, print_json, progress_bar, say
from tensmith.cli.verify import print_verification


def demo(
    batch: o.Batch = None,
    seconds: Seconds = 3.0,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    as_json: o.Json = False,
) -> None:
    """Build ResNet-50 with seeded weights, compile it, verify it and time it beside ONNX Runtime."""
    from tensmith.frontend.source import load_source
    from tensmith.timing import Stopwatch
    from tensmith.tools.measure.benchmarking import benchmark
    from tensmith.tools.measure.feeds import make_feeds
    from tensmith.tools.measure.resnet import resnet50
    from tensmith.tools.measure.verification import verify_compiled

    def step(text: str) -> None:
        if not as_json:
            say(text, "bold cyan")

    step("1. Building ResNet-50 with seeded weights")
    source = load_source(resnet50())
    step(f"2. Compiling its {len(source.proto.graph.node)} nodes to native kernels")
    with Stopwatch() as compiling:
        model = compile_with_bar(source, threads=threads, device=device, strict=True)

    step(f"3. Verifying (the compile took {compiling.seconds:.1f} s)")
    feeds = make_feeds(model.inputs, batch=batch)
    verification = verify_compiled(model, source, feeds, threads=threads, device=device)
    del model
    if not as_json:
        print_verification(verification)

    timing = None
    if verification.ok:
        peers = ["onnxruntime"] if find_spec("onnxruntime") else []
        step("4. Timing, each engine in a fresh process" if peers else "4. Timing (pip install onnxruntime to compare)")
        with progress_bar() as progress:
            timing = benchmark(
                source, inputs=feeds, against=peers, threads=threads, device=device, seconds=seconds, progress=progress
            )
        if not as_json:
            print_benchmark(timing)
    if as_json:
        print_json({"compile_seconds": compiling.seconds, "verification": verification, "benchmark": timing})
    if timing is None or not timing.ok:
        raise typer.Exit(FAILED_CHECK)
