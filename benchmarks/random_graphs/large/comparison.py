"""Compiles and optimizes one large graph, and holds both results to the promises."""

from collections import Counter
from dataclasses import replace
from functools import cache

import onnxruntime

from benchmarks.random_graphs.comparison import WAYS, Verdict
from benchmarks.random_graphs.large.generator import Case
from benchmarks.random_graphs.large.oracle import Oracle
from benchmarks.random_graphs.large.promises import broken_promise
from tensmith.compiler.entry import compile_model
from tensmith.frontend.source import Source
from tensmith.frontend.write.model import export_graph
from tensmith.frontend.write.round_trip import read_for_export
from tensmith.rewrite.search import superoptimize
from tensmith.rewrite.settings import Settings
from tensmith.runtime.profiling import time_kernels
from tensmith.tools.measure.check_inputs import symbol_values


def in_onnxruntime(model):
    """With its optimizer off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def _optimized(case: Case, seen):
    """`optimize` without its own checks, which could only keep a faulty rule from showing."""
    original = read_for_export(Source(case.model))
    settings, typical = Settings(exact=case.options.is_plain), symbol_values(case.options.shapes)
    outcome = superoptimize(original.graph, settings, target="onnx", typical=typical)
    seen.update(("rule", name) for name in outcome.fired)
    return in_onnxruntime(export_graph(outcome.graph, original))


def _compiled(case: Case, seen):
    def compiled(options):
        return compile_model(case.model, options, cached=False)

    model = compiled(case.options)
    kinds = {kernel.kind.partition(" ") for kernel in time_kernels(model, next(iter(case.feed_sets.values())), 1)}
    seen.update({("method", how) for op, _, how in kinds if op in ("Conv", "MatMul") and how != "copy"})
    other = (
        compiled(replace(case.options, threads=3 - case.options.threads, shapes={})) if case.options.is_plain else None
    )

    def run(feeds):
        (y,) = model.run(feeds).values()
        if other:
            (alone,) = other.run({name: x[-1:] for name, x in feeds.items()}).values()
            # Which NaN an operation passes on is not defined.
            if alone[alone == alone].tobytes() != y[-1:][y[-1:] == y[-1:]].tobytes():
                raise AssertionError("plain: the last row has other bits alone, on another number of threads")
        return y

    return run


def judge(case: Case, ways=WAYS) -> tuple[dict[str, Verdict], Counter]:
    """Also counts the methods that ran and the rules that fired."""
    oracle, seen = Oracle(case.model), Counter()
    answers = {kind: oracle.ask(feeds) for kind, feeds in case.feed_sets.items()}
    original = cache(lambda: in_onnxruntime(case.model))

    def verdict(way):
        run, result = (_optimized if way == "optimized" else _compiled)(case, seen), Verdict("agreed")
        for kind, feeds in case.feed_sets.items():
            judged = run(feeds), answers[kind], case.channel_axis
            if excused := broken_promise(*judged):
                if problem := broken_promise(*judged, plain=original()(feeds)):
                    return Verdict("failed", f"on {kind}, {problem} [{case.description}]")
                result = Verdict("no worse than the original", f"on {kind}, {excused}")
        return result

    def guarded(way):
        try:
            return verdict(way)
        except Exception as error:  # whatever it is, it is a finding
            return Verdict("failed", f"{type(error).__name__}: {str(error)[:400]} [{case.description}]")

    return {way: guarded(way) for way in ways}, seen
