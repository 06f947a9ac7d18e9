"""Checks a range of seeds: `python -m benchmarks.random_graphs --count 10000`. Exits with 1 if any fails."""

import argparse
import sys
import time
from collections import Counter

import onnx

from benchmarks.random_graphs.comparison import WAYS, judge
from benchmarks.random_graphs.generator import random_graph


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--only", choices=WAYS, help="default: both")
    parser.add_argument("--show", action="store_true", help="print each model that fails")
    arguments = parser.parse_args(argv)
    tally, end, done = Counter(), time.monotonic() + arguments.seconds, 0
    while done < arguments.count and time.monotonic() < end:
        seed, done = arguments.first + done, done + 1
        model, feed_sets = random_graph(seed)
        for way, verdict in judge(model, feed_sets, [arguments.only] if arguments.only else WAYS).items():
            tally[way, verdict.kind] += 1
            if verdict.kind == "failed":
                print(f"seed {seed}, {way}: {verdict.problem}", flush=True)
                if arguments.show:
                    print(f"opset {model.opset_import[0].version}", onnx.printer.to_text(model.graph))
    counts = "; ".join(f"{way} {kind} {count}" for (way, kind), count in sorted(tally.items()))
    print(f"seeds {arguments.first} to {arguments.first + done - 1}: {counts}")
    return int(any(kind == "failed" for _, kind in tally))


if __name__ == "__main__":
    sys.exit(main())
