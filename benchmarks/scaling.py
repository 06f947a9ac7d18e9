"""How much faster several threads are than one. The two take turns, each in its own process."""

import sys
from statistics import median

from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.tools.measure.compare import compare_outputs
from tensmith.tools.measure.engines import PEERS, TENSMITH, Job
from tensmith.tools.measure.worker import Worker, take_turns


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50"], metavar="MODEL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument(
        "--engine", choices=(TENSMITH, *PEERS), default=TENSMITH, help="a peer shows the machine's limit"
    )
    arguments = parser.parse_args(argv)
    print_header("Model", "1 thread, ms", f"{arguments.threads} threads, ms", "Gain")
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        with (
            Worker(Job(arguments.engine, str(path), feeds, 1)) as one,
            Worker(Job(arguments.engine, str(path), feeds, arguments.threads)) as many,
        ):
            if not compare_outputs(many.started.outputs, one.started.outputs).ok:
                print(f"{name}: the outputs depend on the number of threads", file=sys.stderr)
                return 1
            slow, fast = (1e3 * median(times) for times in take_turns([one, many], arguments.seconds))
        print_row(name, milliseconds(slow), milliseconds(fast), f"{slow / fast:.2f}x")
    print_machine([arguments.engine])
    return 0


if __name__ == "__main__":
    sys.exit(main())
