"""Checks a range of seeds: `python -m benchmarks.random_graphs --count 10000`. Exits with 1 if any fails."""

import argparse
import sys
import time
from collections import Counter

from benchmarks.random_graphs import comparison
from benchmarks.random_graphs.large.generator import RELATIVES
from benchmarks.random_graphs.running import check_each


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
    for counts, lines in check_each(arguments, seeds, jobs):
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
