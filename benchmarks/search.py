"""What the search adds: Tensmith with only the rules that always help, with all rules used greedily, and searching."""

import statistics
import sys
from functools import partial

from benchmarks.blocks import BLOCKS, block_and_feeds
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.suite import ROWS
from tensmith.compiler.entry import compile_model
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.rewrite.settings import Settings
from tensmith.timing import in_turns, median_ratio, time_calls
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.feeds import shapes_of

NAMES = [*BLOCKS, *(row for row in ROWS if "@" not in row)]
WAYS = Settings(budget=0), Settings(uphill=False), Settings()
# A turn is this long, so that each program runs with its own weights in the cache.
TURN_SECONDS = 0.02


def turn_seconds(call) -> float:
    return statistics.median(time_calls(call, 1, TURN_SECONDS))


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each row")
    arguments = parser.parse_args(argv)
    print_header("Graph", "Fixed rules, ms", "Greedy", "Search", "Search against greedy")
    wrong = False
    for name in arguments.names:
        model, feeds = block_and_feeds(name) if name in BLOCKS else model_and_feeds(arguments.models, name)
        source = load_source(model)
        options = (Options(arguments.threads, True, shapes_of(feeds), search=way) for way in WAYS)
        compiled = (compile_model(source, each, cached=False) for each in options)
        calls = [partial(each.run, feeds) for each in compiled]
        expected, *others = (call() for call in calls)
        agrees = all(compare_outputs(outputs, expected).ok for outputs in others)
        fixed, greedy, searched = in_turns([partial(turn_seconds, call) for call in calls], arguments.seconds, 5)
        ratios = (
            f"{median_ratio(slow, fast):.2f}x" if agrees else "wrong"
            for slow, fast in ((fixed, greedy), (fixed, searched), (greedy, searched))
        )
        print_row(name, milliseconds(1e3 * statistics.median(fixed)), *ratios)
        wrong |= not agrees
    print_machine(("tensmith",))
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
