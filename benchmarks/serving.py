"""What a server needs: the same answers from many threads, flat memory, idle workers and full speed after a fork."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import tensmith
from benchmarks.common import model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.timing import time_calls

# Resident memory may wander by this much without being a leak.
FLAT_MEGABYTES = 5


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def wrong_answers(model, feed_sets, expected, threads: int, calls: int) -> int:
    """Each thread makes `calls` calls, on feeds in an order of its own. An answer must be right to the last bit."""

    def caller(seed: int) -> int:
        picks = np.random.default_rng(seed).integers(len(feed_sets), size=calls)
        return sum(not all(map(np.array_equal, model.run(feed_sets[n]).values(), expected[n].values())) for n in picks)

    with ThreadPoolExecutor(threads) as callers:
        return sum(callers.map(caller, range(threads)))


def growth(step, count: int) -> float:
    """The megabytes that `count` steps add, after a twentieth as many have filled the caches."""
    for n in range(count // 20 + 1):
        step(n)
    before = resident_megabytes()
    for n in range(count):
        step(n)
    return resident_megabytes() - before


def idle_cores(seconds: float) -> float:
    time.sleep(0.05)
    used = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - used) / seconds


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(function()), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    if child.exitcode != 0:
        raise RuntimeError("the child of the fork failed or hung")
    return answers.get()


def call_seconds(model, feeds) -> float:
    return median(time_calls(lambda: model.run(feeds), 3, 0.15))


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("name", nargs="?", default="widedeep", metavar="MODEL", help="one with a dynamic batch")
    parser.add_argument("--scale", type=float, default=1.0, help="of every count")
    arguments = parser.parse_args(argv)
    each, calls, cycles = (max(1, round(count * arguments.scale)) for count in (1000, 100_000, 200))
    path, feeds = model_and_feeds(arguments.models, arguments.name)
    batches = (1, 2, 3, 5, 7, 13, 31, 64)
    feed_sets = [{k: np.resize(x, (n, *x.shape[1:])) for k, x in feeds.items()} for n in batches]
    model = tensmith.compile(path)
    with tempfile.TemporaryDirectory() as folder:
        model.save(built := Path(folder) / "model.tsm")
        alone = tensmith.load(built, threads=1)
        wrong = wrong_answers(model, feed_sets, [alone.run(feeds) for feeds in feed_sets], 8, each)
        by_calls = growth(lambda n: model.run(feed_sets[n % 4]), calls)
        by_loads = growth(lambda n: tensmith.load(built).run(feed_sets[0]), cycles)

    def timing() -> float:
        return call_seconds(model, feed_sets[-1])

    slowdown = median(in_a_fork(timing) / timing() for _ in range(5))
    print_header(arguments.name, "Result")
    print_row(f"8 threads, {each:,} calls each, 8 batch sizes: answers unlike one thread's", wrong)
    print_row(f"Memory added by {calls:,} calls, MB", f"{by_calls:.1f}")
    print_row(f"Memory added by {cycles} cycles of load, run and drop, MB", f"{by_loads:.1f}")
    print_row("Cores in use when idle", f"{idle_cores(0.5):.4f}")
    print_row("A call's time after a fork, against the parent's", f"{slowdown:.2f}x")
    print_machine(["tensmith"])
    return int(wrong > 0 or max(by_calls, by_loads) > FLAT_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
