"""`python -m benchmarks.gpu_check`, from the root of a source tree."""

import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import bare

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        bare.prepare(Path(scratch))
        from benchmarks.gpu_check.report import main

        sys.exit(main())
