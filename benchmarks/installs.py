"""Installs a wheel, then the git URL, each into an empty environment away from the checkout, and runs a model there.

Both are made from the last commit.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from benchmarks.common import ROOT

_USE = """
import numpy as np, onnx, tensmith
text = '<ir_version: 10, opset_import: ["": 17]> g (float[n, 2] x) => (float[n, 2] y) { p = MatMul(x, x) y = Relu(p) }'
onnx.save(onnx.parser.parse_model(text), "m.onnx")
x = np.array([[1, -2], [3, 4]], np.float32)
assert (tensmith.compile("m.onnx")(x) == np.maximum(x @ x, 0)).all()
print("ran from", tensmith.__file__)
"""


def main() -> int:
    url = f"git+{ROOT.resolve().as_uri()}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def run(*command: str | Path) -> None:
            subprocess.run(command, cwd=folder, env=environment | {"TENSMITH_CACHE": temporary}, check=True)

        pip = sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"
        run(*pip, "wheel", "--no-deps", url)
        for name, requirement in {"wheel": next(folder.glob("*.whl")), "git": url}.items():
            venv.create(folder / name)
            programs = folder / name / "bin"
            run(*pip, "--python", programs / "python", "install", "--no-compile", requirement)
            run(programs / "python", "-c", _USE)
            run(programs / "tensmith", "build", "m.onnx", "-o", "m.tsm")
            run(programs / "tensmith", "run", "m.tsm", "--batch", "2")
    return 0


if __name__ == "__main__":
    sys.exit(main())
