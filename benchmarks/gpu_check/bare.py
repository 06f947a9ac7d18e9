"""Makes Tensmith importable from a source tree, with nothing installed. It uses only the standard library."""

import os
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"
# What the check imports, besides PyTorch, Triton, NumPy and onnx. The first two are often missing.
NEEDED = ("platformdirs", "llvmlite", "ml_dtypes")


def how_to_bring(names) -> str:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    platforms = " ".join(f"--platform {name}_{os.uname().machine}" for name in ("manylinux_2_28", "manylinux2014"))
    command = f"pip download --no-deps --only-binary=:all: --python-version {version} {platforms} -d {WHEELS.name}"
    return (
        f"This Python lacks {' and '.join(names)}. In the source tree, on a machine with a network, run\n"
        f"    {command} {' '.join(names)}\nand bring {WHEELS.name} along."
    )


def prepare(scratch: Path, wheels: Path = WHEELS) -> None:
    """For this process and its children. Wheels are unpacked into `scratch`, and only for what is missing."""
    found = {name: sorted(wheels.glob(f"{name}-*.whl")) for name in NEEDED if find_spec(name) is None}
    if missing := [name for name, files in found.items() if not files]:
        sys.exit(how_to_bring(missing))
    for files in found.values():
        with zipfile.ZipFile(files[-1]) as wheel:
            wheel.extractall(scratch)
    paths = [str(ROOT / "src"), str(ROOT), str(scratch)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
