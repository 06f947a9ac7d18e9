"""Models as C programs: their bits and speed against Python's, and their first answer against ONNX Runtime's.

Each is built for its usual inputs, and also run at other shapes. With --cpu or --system, the example is only compared
with Python's answers here, as in: --cpu neondot --cc "aarch64-linux-gnu-gcc -static" --launcher qemu-aarch64
"""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import tensmith
from benchmarks.common import milliseconds, model_and_feeds, parser_with_models, print_header, print_machine, print_row
from benchmarks.decoding.language import Decoder, Plan
from tensmith.timing import in_turns, median_ratio, time_call
from tensmith.tools.measure.compare import compare_outputs

TIMER = Path(__file__).with_name("library_timer.c")
SANITIZERS = "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
# Its import, and the start of Python, are not counted.
_PEER = """
import sys, time, numpy, onnxruntime
feeds, start = dict(numpy.load(sys.argv[2])), time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
(session := onnxruntime.InferenceSession(sys.argv[1], options)).run(None, feeds)
print(time.perf_counter() - start)
"""


class Case(NamedTuple):
    label: str
    steps: list[dict[str, np.ndarray]]  # With more than one, they are those of a stream.


def network_cases(model: tensmith.Model, feeds: dict) -> Iterator[Case]:
    other = {}
    for port in model.inputs:
        x = np.concatenate([feeds[port.name]] * 3)[:3]
        kept = (
            n if isinstance(declared, int) else n * 2 // 3 + 1 for n, declared in zip(x.shape, port.shape, strict=True)
        )
        other[port.name] = np.ascontiguousarray(x[:, *map(slice, list(kept)[1:])])
    if "attention_mask" in other:
        other["attention_mask"][1, -9:] = 0
    for each in feeds, other:
        yield Case("x".join(map(str, next(iter(each.values())).shape)), [each])


def decoder_case(path: Path, steps: int) -> Case:
    prompt = 37
    tokens = np.random.default_rng(0).integers(0, 1000, prompt + steps).tolist()
    feeds = Decoder(path, Plan(prompt, steps, 0, 0, 0)).feeds(tokens, [0, *range(prompt, prompt + steps + 1)])
    return Case(f"{prompt} tokens, then {steps} steps", feeds)


def in_python(model: tensmith.Model, case: Case) -> Iterator[dict]:
    return map((model.stream() if len(case.steps) > 1 else model).run, case.steps)


@dataclass
class Built:
    folder: Path
    model: tensmith.Model

    def compile(self, compiler: str, source: Path | str, program: str, *options: str) -> None:
        command = [*shlex.split(compiler), "-I.", *options, source, "model.o", "-lpthread", "-lm", "-o", program]
        subprocess.run(command, cwd=self.folder, check=True)

    def arguments(self, case: Case, outputs: list[str]) -> list[str]:
        files = ["model.weights", *["--stream"] * (len(case.steps) > 1)]
        for step, feeds in enumerate(case.steps):
            for place, port in enumerate(self.model.inputs):
                if port.name in feeds:
                    files.append(f"in-{step}-{place}.npy")
                    np.save(self.folder / files[-1], feeds[port.name])
            files += [f"out-{step}-{place}.npy" for place in range(len(outputs))]
        return files

    def answers(self, case: Case, launcher: str) -> Iterator[tuple[dict, dict]]:
        """The example's and Python's, for each step."""
        expected = list(in_python(self.model, case))
        command = [*shlex.split(launcher), "./example.exe", *self.arguments(case, list(expected[0]))]
        subprocess.run(command, cwd=self.folder, check=True)
        for step, each in enumerate(expected):
            yield {name: np.load(self.folder / f"out-{step}-{place}.npy") for place, name in enumerate(each)}, each

    def timer(self, case: Case) -> subprocess.Popen:
        command = ["./timer", *self.arguments(case, [])]
        return subprocess.Popen(command, cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def speeds(self, case: Case, seconds: float) -> list[list[float]]:
        """The times in C, and in Python."""

        def in_c() -> float:
            timer.stdin.write(b"\n")
            return float(timer.stdout.readline())

        def python() -> None:
            for _ in in_python(self.model, case):
                pass

        with self.timer(case) as timer:
            timer.stdout.readline()
            return in_turns([in_c, partial(time_call, python)], seconds, 5)

    def first_answers(self, case: Case, path: Path, starts: int) -> list[list[float]]:
        """The times of fresh processes in C, and with ONNX Runtime."""

        def in_c() -> float:
            with self.timer(case) as timer:
                return float(timer.stdout.readline())

        peer = [sys.executable, "-c", _PEER, path, path.with_suffix(".npz"), str(self.model.threads)]
        return in_turns([in_c, lambda: float(subprocess.check_output(peer))], 0, starts)


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=["mobilenetv2", "resnet50", "minilm"], metavar="MODEL")
    parser.add_argument("--decoder", type=Path, help="a language model with the usual names, to run as a stream")
    parser.add_argument("--steps", type=int, default=100, help="the decoder's")
    parser.add_argument("--seconds", type=float, default=5, help="for the timing of each row")
    parser.add_argument("--starts", type=int, default=9, help="fresh processes for each first answer")
    parser.add_argument("--cpu")
    parser.add_argument("--system")
    parser.add_argument("--cc", default="cc")
    parser.add_argument("--launcher", default="")
    arguments = parser.parse_args(argv)
    elsewhere = [f"--{name}={value}" for name in ("cpu", "system") if (value := getattr(arguments, name))]
    timed = ["Same bits", "C ms", "Python ms", "Speed", "First answer ms", "ONNX Runtime's", "Share"]
    print_header("Model", "Input", "Object KB", *(["Relative error"] if elsewhere else timed))
    models = [model_and_feeds(arguments.models, name) for name in arguments.names]
    agree = True
    for path, feeds in [*models, *([(arguments.decoder.absolute(), {})] if arguments.decoder else [])]:
        with tempfile.TemporaryDirectory() as folder:
            shapes = {name: x.shape for name, x in feeds.items()}
            hints = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
            build = [sys.executable, "-m", "tensmith", "build", path, "--library", folder, "--name=model"]
            subprocess.run([*build, *hints, *elsewhere], check=True, stdout=subprocess.DEVNULL)
            built = Built(Path(folder), tensmith.compile(path, shapes=shapes))
            built.compile(arguments.cc, "example.c", "example.exe", *(() if elsewhere else SANITIZERS))
            if not elsewhere:
                built.compile(arguments.cc, TIMER, "timer", "-O2")
            cases = list(network_cases(built.model, feeds)) if feeds else [decoder_case(path, arguments.steps)]
            for case in cases:
                cells = [path.stem, case.label, f"{(built.folder / 'model.o').stat().st_size / 1e3:,.0f}"]
                pairs = list(built.answers(case, arguments.launcher))
                if elsewhere:
                    differences = [compare_outputs(*pair) for pair in pairs]
                    agree &= all(each.ok for each in differences)
                    print_row(*cells, f"{max(each.relative_error for each in differences):.1e}")
                    continue
                is_same = all(y.tobytes() == python[name].tobytes() for c, python in pairs for name, y in c.items())
                agree &= is_same
                c, python = built.speeds(case, arguments.seconds)
                cells += ["yes" if is_same else "NO", *(milliseconds(1e3 * median(each)) for each in (c, python))]
                cells += [f"{median_ratio(python, c):.2f}x", "", "", ""]
                if case.steps[0] is feeds:
                    firsts = built.first_answers(case, path, arguments.starts)
                    cells[-3:] = *(milliseconds(1e3 * median(each)) for each in firsts), f"{median_ratio(*firsts):.2f}"
                print_row(*cells)
    print_machine(("tensmith", "onnxruntime"))
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
