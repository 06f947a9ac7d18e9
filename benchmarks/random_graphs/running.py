"""Checks seeds, in this process or in several."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import onnx

from benchmarks.random_graphs import comparison
from benchmarks.random_graphs.generator import random_graph
from benchmarks.random_graphs.large import comparison as large_comparison
from benchmarks.random_graphs.large.generator import RELATIVES, large_graph


def check(arguments, seed):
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


def check_each(arguments, seeds, jobs):
    """In order, whatever the number of processes."""
    task = partial(check, arguments)
    if jobs == 1:
        yield from map(task, seeds)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        # Each worker has a core, for which the threads of NumPy's BLAS would only compete.
        with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
            results = pool.map(task, seeds, chunksize=RELATIVES)
        yield from results
    finally:
        pool.shutdown(cancel_futures=True)
