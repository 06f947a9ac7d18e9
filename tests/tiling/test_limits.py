import json
import pickle
import re
import runpy
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tensmith
from tensmith.cli.main import app
from tensmith.tiling.run import limits
from tensmith.tiling.run.limits import in_bytes, shown
from tests.support import assert_same, onnxruntime_outputs, random
from tests.tiling.models import MODELS, SAME, C, check_tiled, model_of, smallest_limit

NORMS = model_of(MODELS["norms"])


@pytest.fixture(scope="module")
def limited():
    return tensmith.compile(NORMS, memory_limit="2MB", threads=1)


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("strided", [False, True])
def test_a_call_allocates_less_than_the_limit(strided):
    x = random(1, 500, 401, C).transpose(0, 3, 1, 2) if strided else random(1, C, 500, 401)
    model, out = tensmith.compile(NORMS, memory_limit="6MB", threads=1), {"y": np.empty(x.shape, np.float32)}
    assert peak_of(lambda: model.run({"x": x}, out)) < 6e6 < x.nbytes
    assert_same(out["y"], onnxruntime_outputs(NORMS, {"x": x})[0], atol=1e-3)


def test_the_batch_is_split_before_the_image(limited):
    limited(random(1, C, 40, 40))
    assert (limited.tiling.passes, limited.tiling.tiles, limited.tiling.batch_parts, limited.tiling.work) == (
        1,
        1,
        1,
        1,
    )
    assert_same(limited(x := random(37, C, 40, 40)), onnxruntime_outputs(NORMS, {"x": x})[0], atol=1e-4)
    assert limited.tiling.tiles == 1 < limited.tiling.batch_parts < 37
    limited(random(2, C, 300, 300))
    assert limited.tiling.batch_parts == 2 and limited.tiling.passes > 2


def test_mapped_files_saved_models_and_threads(limited, tmp_path):
    np.save(tmp_path / "x.npy", x := random(1, C, 150, 170))
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, x.shape)
    limited.save(tmp_path / "model.tsm")
    loaded = tensmith.load(tmp_path / "model.tsm", threads=1)
    assert loaded.run({"x": np.load(tmp_path / "x.npy", mmap_mode="r")}, {"y": y})["y"] is y
    assert loaded.tiling.tiles > 1
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(pickle.loads(pickle.dumps(limited)), [x] * 3):
            np.testing.assert_array_equal(result, y)


def test_what_cannot_be_tiled_is_named_with_the_smallest_limit():
    model = model_of(f"a = {SAME}(x, w) axis = Constant<value_int = 2>() b = CumSum(a, axis) y = {SAME}(b, v)")
    feeds = {"x": random(1, C, 200, 100) / 10}
    limit = smallest_limit(model, feeds, threads=1)
    check_tiled(model, feeds, limit)
    with pytest.raises(tensmith.InputError, match=rf'node "CumSum:b".*{re.escape(limit)}'):
        tensmith.compile(model, memory_limit=in_bytes(limit, "") * 0.95, threads=1).run(feeds)


def test_both_sides_of_a_size_that_depends_on_data_are_tiled():
    body = f"""a = {SAME}(x, w) r = Relu(a) b = Conv<strides = [8, 8]>(r, v) c = Compress<axis = 3>(b, chosen)
        d = ConvTranspose<strides = [8, 8]>(c, w) e = Relu(d) y = {SAME}(e, v)"""
    model = model_of(body, f"float[n, {C}, h, wide] x, bool[columns] chosen")
    feeds = {"x": random(1, C, 200, 240), "chosen": np.arange(30) % 5 > 0}
    assert check_tiled(model, feeds, "800kB").tiling.tiles > 1


@pytest.mark.parametrize(
    ("text", "count"), [("200MB", 2e8), ("1.5 GiB", 3 << 29), ("64k", 64e3), (4096, 4096), ("9", 9)]
)
def test_limits_are_read_as_people_write_them(text, count):
    assert in_bytes(text, "memory_limit") == count <= in_bytes(shown(int(count)), "memory_limit") < 1.01 * count + 1


@pytest.mark.parametrize("limit", ["lots", "", "-5MB", "200MBs", "1,5GB", 0, -1, True, float("nan"), [1]])
def test_an_unreadable_limit_is_refused(limit):
    with pytest.raises(tensmith.InputError, match='memory_limit must be a positive amount such as "200MB"'):
        tensmith.compile(NORMS, memory_limit=limit)


def test_blended_tiles_are_labelled_and_weigh_every_pixel_once():
    model = model_of('a = Sigmoid(x) y = Resize<mode = "nearest">(a, , twice)', f"float[1, {C}, 16, 16] x")
    compiled, x = tensmith.compile(model, blended_tiles=16), random(1, C, 45, 31)
    assert_same(compiled(x), (1 / (1 + np.exp(-x))).repeat(2, 2).repeat(2, 3))
    assert compiled.tiling.approximate and "approximate" in str(compiled.tiling) and compiled.tiling.tiles == 12


def test_what_cannot_be_blended_is_refused():
    with pytest.raises(tensmith.InputError, match="blended_tiles must be a size"):
        tensmith.compile(NORMS, blended_tiles=0)
    with pytest.raises(tensmith.InputError, match=r'output "y".*too small to be blended'):
        tensmith.compile(model_of("y = GlobalMaxPool(x)"), blended_tiles=16)(random(1, C, 40, 40))


def test_a_long_run_shows_a_bar_on_a_terminal_only(limited, monkeypatch, capsys):
    monkeypatch.setattr(limits, "_PATIENCE", -1)  # On Windows a whole run may fit in one tick of the clock.
    expected = limited(x := random(1, C, 150, 170))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    np.testing.assert_array_equal(limited(x), expected)
    assert "exact" in capsys.readouterr().err


def test_the_command_line_reports_the_tiling(tmp_path):
    onnx.save(NORMS, path := tmp_path / "model.onnx")
    command = ["run", str(path), "--shape", f"1,{C},300,300", "--threads", "1", "--memory-limit", "2MB", "--json"]
    tiling = json.loads(CliRunner().invoke(app, command).stdout)["tiling"]
    assert tiling["passes"] > 1 and tiling["memory"] <= 2e6


def test_the_example_saves_its_picture(tmp_path, monkeypatch, capsys):
    image = pytest.importorskip("PIL.Image")
    arguments = ["--size", "300", "200", "--memory-limit", "6MB", "--output", str(tmp_path / "tiles.png")]
    monkeypatch.setattr(sys, "argv", ["large_image.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/large_image.py"), run_name="__main__")
    assert "tiling is exact" in capsys.readouterr().out
    with image.open(tmp_path / "tiles.png") as saved:
        assert saved.size == (600, 200)
