"""Tensmith, with strict=True, beside ONNX Runtime on the files that people publish, as Markdown tables."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import tensmith
from benchmarks.common import milliseconds, print_header, print_machine, print_row
from benchmarks.published.accuracy import errors_against
from benchmarks.published.files import BUILDERS, published

# NAME-FORM is a quantized or float16 form of the float model NAME.
NETWORKS = [name for name in BUILDERS if name.partition("-")[0] in ("minilm", "kokoro", "piper")]
CHAOTIC = ("kokoro",)
# The others, with the numbers of rows at which each is timed. None keeps a file's own inputs.
BATCHES = {"forest": (1, 100, 10_000), "lightgbm": (1, 100, 10_000), "svm": (1, 100, 10_000), "nms": (None,)}
# It takes seconds to make, so it is not kept.
NOT_KEPT = ("svm",)
# By how much our error against the float model may exceed ONNX Runtime's.
ERROR_ALLOWED = 1.25
TITLES = ("Tensmith, ms", "ONNX Runtime, ms", "Ratio", "Difference")
ERROR_TITLES = ("Tensmith's error", "ONNX Runtime's error", "Tensmith's, by its phases")


def with_rows(feeds: dict, count: int) -> dict:
    """Further rows are the examples with noise. Mere repeats would teach the branch predictor every path of a tree."""
    rng = np.random.default_rng(0)

    def extended(x: np.ndarray) -> np.ndarray:
        more = x[rng.integers(len(x), size=max(count - len(x), 0))]
        return np.concatenate([x[:count], more + x.std(0) / 2 * rng.standard_normal(more.shape)]).astype(x.dtype)

    return {name: extended(x) for name, x in feeds.items()}


def measured(
    path: Path, feeds: dict, float_model: Path | None, arguments
) -> tuple[list[str], float | None, str | None]:
    """A row's cells, its ratio, and its problem. With a `float_model`, that judges the outputs, and not the peer."""
    try:
        options = {"threads": arguments.threads, "seconds": arguments.seconds, "warmup": 2, "strict": True}
        result = tensmith.benchmark(path, inputs=feeds, against="onnxruntime", **options)
        ours = milliseconds(result.tensmith.median_ms)
        if result.failures:
            return [ours, "fails"], None, result.failures["onnxruntime"]
        (peer,), is_chaotic = result.peers, path.stem.partition("-")[0] in CHAOTIC
        problem, errors = peer.mismatch, ()
        if float_model:
            errors = errors_against(float_model, path, feeds, is_chaotic, result.tensmith.threads)
            is_close = errors.ours <= ERROR_ALLOWED * errors.theirs
            problem = None if is_close else "its error against the float model is too large"
    except tensmith.TensmithError as error:
        return ["fails"], None, str(error)
    ratio = None if problem else peer.median_ms / result.tensmith.median_ms
    difference = "-" if is_chaotic or peer.relative_error is None else f"{peer.relative_error:.0e}"
    cells = [ours, milliseconds(peer.median_ms), f"{ratio:.2f}x" if ratio else "wrong", difference]
    return cells + [f"{error:.3g}" for error in errors if error is not None], ratio, problem


def print_table(rows: dict, titles: tuple[str, ...], arguments, problems: list[str]) -> list[float]:
    """Returns the ratios of the rows that have no problem."""
    print_header("File", *titles)
    ratios = []
    for label, row in rows.items():
        cells, ratio, problem = measured(*row, arguments)
        print_row(label, *cells, *["-"] * (len(titles) - len(cells)))
        ratios += [ratio] if ratio else []
        problems += [f"{label}: {problem}"] if problem else []
    return ratios


def main(argv: list[str] | None = None) -> int:
    known = [*NETWORKS, *BATCHES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="missing files are built here")
    parser.add_argument("names", nargs="*", default=known, metavar="NAME", help=f"default: {' '.join(known)}")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long to time each engine on each row")
    arguments = parser.parse_intermixed_args(argv)
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown file {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    networks, others, problems = {}, {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            path, feeds = published(Path(scratch) if name in NOT_KEPT else arguments.folder, name)
            if name in NETWORKS:
                family = name.partition("-")[0]
                needs_judge = name != family or family in CHAOTIC
                networks[name] = path, feeds, published(arguments.folder, family)[0] if needs_judge else None
            for count in BATCHES.get(name, ()):
                label = f"{name}, {count:,} row{'s' * (count > 1)}" if count else name
                others[label] = path, with_rows(feeds, count) if count else feeds, None
        if networks and (ratios := print_table(networks, TITLES + ERROR_TITLES, arguments, problems)):
            counted = len(ratios) if len(ratios) == len(networks) else f"only {len(ratios)} of {len(networks)}"
            print(f"\nGeometric mean of {counted}: {geometric_mean(ratios):.2f}x.")
        if others:
            print(end="\n" if networks else "")
            print_table(others, TITLES, arguments, problems)
    print_machine(("tensmith", "onnxruntime"))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
