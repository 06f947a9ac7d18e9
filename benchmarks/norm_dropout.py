"""InstanceNormDropout against PyTorch's two layers, eager and compiled, and against a plain copy."""

import argparse
import statistics
from functools import partial

import torch
from torch import nn

from benchmarks.common import milliseconds, print_header, print_machine, print_row
from tensmith.timing import Stopwatch, in_turns
from tensmith.torch import InstanceNormDropout


def seconds_to_result(engine, x: torch.Tensor) -> float:
    with Stopwatch() as watch:
        result = engine(x)
    del result  # Freeing it is not timed.
    return watch.seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=(128, 64, 128, 128))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--channels-last", action="store_true")
    options = parser.parse_args()
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    x = torch.randn(options.shape).contiguous(memory_format=layout)
    eager = nn.Sequential(nn.InstanceNorm2d(x.shape[1], affine=True), nn.Dropout(0.1))
    engines = {
        "Tensmith": InstanceNormDropout(x.shape[1], dropout_p=0.1),
        "PyTorch eager": eager,
        "torch.compile": torch.compile(eager),
        "x.clone()": torch.clone,
    }
    last = engines["Tensmith"](x)[-2:]
    torch.testing.assert_close(last, eager[0](x[-2:]) * (last != 0) / 0.9)
    dropped = float((last == 0).float().mean())
    del last
    timers = [partial(seconds_to_result, engine, x) for engine in engines.values()]
    times = in_turns(timers, 0, options.rounds)  # Its untimed round compiles.
    medians = {name: 1000 * statistics.median(each) for name, each in zip(engines, times, strict=True)}
    print_header("Engine", "ms", "Against Tensmith")
    for name, median in medians.items():
        print_row(name, milliseconds(median), f"{median / medians['Tensmith']:.2f}x")
    print(f"\n{dropped:.2%} dropped, {torch.get_num_threads()} threads")
    print_machine(["torch"])


if __name__ == "__main__":
    main()
