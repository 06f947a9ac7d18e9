"""Compiles and runs seeded mutations of small models, under caps on time and memory. Exits with 1 if any fails."""

import argparse
import sys
from collections import Counter

import onnx

from benchmarks.mutations.models import mutant
from benchmarks.mutations.running import FINE, outcomes


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="default: COUNT of them, from FIRST on")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=10, help="of CPU time, for one model")
    parser.add_argument("--megabytes", type=int, default=3000, help="of address space")
    parser.add_argument("--show", action="store_true", help="print each model that fails")
    arguments = parser.parse_args(argv)
    seeds = arguments.seeds or list(range(arguments.first, arguments.first + arguments.count))
    tally = Counter()
    for seed, kind, detail in outcomes(seeds, arguments.seconds, arguments.megabytes):
        tally[kind] += 1
        if kind not in FINE:
            print(f"seed {seed}: {kind}, {detail}", flush=True)
            if arguments.show:
                print(onnx.printer.to_text(onnx.ModelProto.FromString(mutant(seed)).graph))
    print(f"{len(seeds)} mutations: {', '.join(f'{kind} {count}' for kind, count in sorted(tally.items()))}")
    return int(not set(tally) <= set(FINE))


if __name__ == "__main__":
    sys.exit(main())
