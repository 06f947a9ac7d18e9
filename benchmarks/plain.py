"""What `arithmetic="plain"` costs, and that a row then has the same bits alone on one thread and in a batch on two."""

import sys
from functools import partial
from statistics import median

import numpy as np

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from tensmith.timing import in_turns, median_ratio, time_call
from tensmith.tools.measure.compare import compare_outputs

MODELS = ["resnet50", "mobilenetv2", "vit", "distilbert", "minilm", "whisper"]


def rows_like(feeds: dict, batch: int) -> dict:
    """Each row is the example with its last axis rolled by another amount, so that ids and masks stay valid."""
    return {name: np.concatenate([np.roll(x, n, -1) for n in range(batch)]) for name, x in feeds.items()}


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--batch", type=int, default=19)
    parser.add_argument("--seconds", type=float, default=5.0, help="about how long to time each row")
    arguments = parser.parse_args(argv)
    print_header("Model", "Fast, ms", "Plain takes", f"Rows of {arguments.batch} with the same bits")
    wrong = False
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        fast, plain = (tensmith.compile(path, threads=2, arithmetic=kind) for kind in ("fast", "plain"))
        times = in_turns([partial(time_call, model.run, feeds) for model in (fast, plain)], arguments.seconds, 5)
        rows, single = rows_like(feeds, arguments.batch), tensmith.compile(path, threads=1, arithmetic="plain")
        together, same = plain.run(rows), 0
        for n in range(arguments.batch):
            alone = single.run({key: x[n : n + 1] for key, x in rows.items()})
            same += all(alone[key].tobytes() == y[n : n + 1].tobytes() for key, y in together.items())
        wrong |= same < arguments.batch or not compare_outputs(plain.run(feeds), fast.run(feeds)).ok
        print_row(name, milliseconds(1e3 * median(times[0])), f"{median_ratio(times[1], times[0]):.2f}x", same)
    print_machine(("tensmith",))
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
