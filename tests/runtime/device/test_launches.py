"""The way from a call to the driver, as on a card."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_check.checks import relative_error
from benchmarks.gpu_check.kernels import Case, normal, whole
from tensmith.runtime.device.kernels import KernelSource
from tests.backends.triton.harness import compiled
from tests.runtime.device.driver import Driver


def on_the_driver(driver, case, **options):
    model = compiled(case.model(), driver.device, **options)
    driver.sources |= {source.name: source for source in map(KernelSource.decoded, model._programs[0].objects)}
    return model


def launches(folder):
    driver, table, w = Driver(folder, cores=8), normal(9, 1600), normal(1600, 40, scale=0.03)
    nodes = "e = Gather(table, ids)  r = Relu(e)  p = MatMul(r, w)  y = Softmax(p)"
    model = on_the_driver(driver, Case(nodes, {"ids": whole(0, 9, 1)}, {"table": table, "w": w}), shapes={"ids": (17,)})
    loaded = len(driver.functions)
    for count in 17, 18, 19:
        scores = np.exp(np.maximum(table[ids := whole(-9, 9, count)], 0).astype(float) @ w)
        relative_error(model(ids), scores / scores.sum(1, keepdims=True), 2e-3)
    assert (len(driver.api.captured), driver.api.replays, len(driver.functions)) == (1, 2, loaded)

    # More than 48 KB of shared memory must be asked for. A card that has less stops fetching ahead.
    for limit, least, depth in (227 << 10, 48 << 10, 512), (24 << 10, 0, 448):
        driver.shared_limit = limit
        sys.modules["triton.compiler.compiler"].max_shared_mem.cache_clear()
        x, w = normal(64, depth), normal(depth, 64)
        case = Case("r = Sigmoid(x)  y = MatMul(r, w)", {"x": x}, {"w": w})
        relative_error(on_the_driver(driver, case, arithmetic="plain")(x), 1 / (1 + np.exp(-x)) @ w, 1e-3)
        assert least < driver.launches[-1][0].shared <= limit

    # A kernel that spills is compiled once more, and only once.
    driver.extra_spills, loaded = 8, len(driver.functions)
    relative_error(on_the_driver(driver, Case("y = Neg(x)", {"x": x}))(x), -x, 0)
    assert len(driver.functions) == loaded + 2 and driver.launches[-1][0] is driver.functions[-1]
    driver.bands.assert_intact()


@pytest.mark.skipif(not shutil.which("cc"), reason="Triton builds its launcher with a C compiler")
def test_tritons_own_launcher_gives_the_driver_what_each_cubin_expects(tmp_path):
    command = [sys.executable, "-m", "tests.runtime.device.test_launches", tmp_path]
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr


if __name__ == "__main__":
    launches(Path(sys.argv[1]))
