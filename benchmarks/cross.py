"""Builds models for another processor, runs them in that processor's Python, and compares with ONNX Runtime.

The other Python needs numpy, llvmlite and ml-dtypes, and may run under an emulator. `make test-arm` makes one:
python -m benchmarks.cross --cpu neonmatrix --precision bf16 --python .venv-arm/python mobilenetv2
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensmith
from benchmarks.common import model_and_feeds, parser_with_models, print_header, print_row
from tensmith.tools.measure.compare import compare_outputs, tolerance_at
from tensmith.tools.measure.engines import Job, open_engine

_RUN = """
import platform, sys, numpy, tensmith
outputs = tensmith.load(sys.argv[1], threads=2).run(dict(numpy.load(sys.argv[2])))
numpy.savez(sys.argv[3], *outputs.values())
print(platform.machine())
"""


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_models(__doc__)
    parser.add_argument("names", nargs="*", default=["mobilenetv2"], metavar="MODEL")
    parser.add_argument("--cpu", default="neon")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--python", required=True, help="the command that starts the other Python")
    arguments = parser.parse_args(argv)
    search = [str(Path(tensmith.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    print_header("Model", "Built for", "Precision", "Ran on", "Relative error")
    agree = True
    for name in arguments.names:
        path, feeds = model_and_feeds(arguments.models, name)
        peer = open_engine(Job("onnxruntime", str(path), feeds))
        expected = peer.named(peer.call(feeds))
        with tempfile.TemporaryDirectory() as folder:
            built, saved = Path(folder) / "model.tsm", Path(folder) / "outputs.npz"
            build = [sys.executable, "-m", "tensmith", "build", path, "-o", built, "--cpu", arguments.cpu]
            subprocess.run([*build, "--precision", arguments.precision], check=True, stdout=subprocess.DEVNULL)
            run = [*shlex.split(arguments.python), "-c", _RUN, built, path.with_suffix(".npz"), saved]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
            machine = subprocess.run(run, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout
            with np.load(saved) as outputs:
                found = dict(zip(expected, outputs.values(), strict=True))
        differences = compare_outputs(found, expected, tolerance_at(arguments.precision, None))
        agree &= differences.ok
        print_row(name, arguments.cpu, arguments.precision, machine.strip(), f"{differences.relative_error:.1e}")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
