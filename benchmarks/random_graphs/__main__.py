"""Checks a range of seeds: `python -m benchmarks.random_graphs --count 10000`. Exits with 1 if any fails."""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import onnx

from benchmarks.random_graphs import comparison
from benchmarks.random_graphs.generator import random_graph
from benchmarks.random_graphs.large import comparison as large_comparison
from benchmarks.random_graphs.large.generator import RELATIVES, large_graph


def _check(arguments, seed):
    """What to count, and what to print."""
    ways, lines = [arguments.only] if arguments.only else comparison.WAYS, []
    if arguments.large:
        case = large_graph(seed)
        model, (verdicts, tally) = case.model, large_comparison.judge(case, ways)
    else:
        model, feed_sets = random_graph(seed)
        verdicts, tally = comparison.judge(model, feed_sets, ways), Counter()
    for way, verdict in verdicts.items():
        tally[way, verdict.kind] += 1
        if verdict.kind == "failed":
            lines.append(f"seed {seed}, {way}: {verdict.problem}")
    if lines and arguments.show:
        lines.append(f"opset {model.opset_import[0].version} {onnx.printer.to_text(_for_reading(model.graph))}")
    return tally, lines


def _for_reading(graph):
    """Without the values of large weights."""
    small = [tensor for tensor in graph.initializer if len(tensor.raw_data) <= 1024]
    return onnx.helper.make_graph(graph.node, graph.name, graph.input, graph.output, small)


def _each(check, seeds, jobs):
    if jobs == 1:
        yield from map(check, seeds)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        # Each worker has a core, for which the threads of NumPy's BLAS would only compete.
        with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
            results = pool.map(check, seeds, chunksize=RELATIVES)
        yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="graphs with large layers, on hostile inputs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="default: 10,000, or 5,000 large ones")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--only", choices=comparison.WAYS, help="default: both")
    parser.add_argument("--jobs", type=int, help="worker processes; default: 2 for many large graphs, or else 1")
    parser.add_argument("--show", action="store_true", help="print each model that fails")
    arguments = parser.parse_args(argv)
    count = arguments.count if arguments.count is not None else 5_000 if arguments.large else 10_000
    jobs = arguments.jobs or (2 if arguments.large and count > 10 * RELATIVES else 1)
    seeds = range(arguments.first, arguments.first + count)
    tally, end, done = Counter(), time.monotonic() + arguments.seconds, 0
    for counts, lines in _each(partial(_check, arguments), seeds, jobs):
        tally, done = tally + counts, done + 1
        if lines:
            print(*lines, sep="\n", flush=True)
        if time.monotonic() >= end:
            break
    for topic in "method", "rule":
        if named := [f"{name} {count}" for (about, name), count in tally.most_common() if about == topic]:
            print(f"graphs by {topic}: {'; '.join(named)}")
    counts = "; ".join(f"{way} {kind} {n}" for (way, kind), n in sorted(tally.items()) if way in comparison.WAYS)
    print(f"seeds {arguments.first} to {arguments.first + done - 1}: {counts}")
    return int(any(kind == "failed" for _, kind in tally))


if __name__ == "__main__":
    sys.exit(main())
