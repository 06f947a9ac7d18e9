import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensmith.cli.main import main
from tests.tools.compress.models import error, mlp, rows


@pytest.fixture
def tensmith(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds m.onnx and c.npz. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    model = mlp()
    model.graph.node[0].name = "[bold]first\x1b"
    onnx.save(model, "m.onnx")
    np.savez("c.npz", **rows(128))
    np.savez("nan.npz", x=np.full((4, 48), np.nan, np.float32))

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return command


def test_quantize_prints_the_layers_by_their_own_names(tensmith):
    status, out, _ = tensmith("quantize m.onnx -o q.onnx -c c.npz --seconds 0.01")
    assert status == 0 and "[bold]first\\x1b" in out and "held-out" in out and "as fast" in out
    assert 0 < error(onnx.load("q.onnx"), mlp(), rows(9, seed=3)) < 0.03


def test_prune_reports_as_json(tensmith):
    status, out, _ = tensmith("prune m.onnx -o p.onnx --amount 0.9 --seconds 0 --json")
    report = json.loads(out)
    assert status == 0 and report["needs_retraining"] and report["layers"][2]["kept"] == 64


def test_fit_says_how_close_it_came_and_writes_nothing(tensmith):
    status, out, err = tensmith("fit m.onnx -o f.onnx --max-size 7kB --max-error 0.0001 --seconds 0")
    assert status == 1 and "int4 weights" in out and "too large" in out
    assert "the smallest that is accurate enough is" in err and "the best that is small enough is" in err
    assert not Path("f.onnx").exists()


@pytest.mark.parametrize(
    "line",
    [
        "quantize m.onnx -o out.onnx",
        "quantize m.onnx -o out.onnx -c nan.npz",
        "quantize m.onnx -o out.onnx -c c.npz --mean red",
        "quantize m.onnx -o m.onnx --mode fp16",
        "prune m.onnx -o out.onnx --amount 20",
        "fit m.onnx -o out.onnx --max-size small",
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(tensmith, line):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, err = tensmith(line)
    assert status == 2 and len(err.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
