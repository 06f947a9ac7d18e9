import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tensmith.cli.main import main
from tensmith.tools.measure.listings import STAGES
from tests.runtime.models import eventful
from tests.tools.measure.models import WEIGHT, dense, parse

X = np.random.default_rng(1).standard_normal((3, 7), dtype=np.float32)


@pytest.fixture
def tensmith(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds m.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "m.onnx")
    np.save("x.npy", X)

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return command


@pytest.mark.parametrize("file", ["结果.npz", "y.npy"])
def test_run_saves_the_outputs(tensmith, file):
    result = tensmith(f"run m.onnx --input x.npy --output {file}")
    assert result.status == 0 and "(3, 5)" in result.out
    saved = np.load(file)
    found = saved["y"] if file.endswith("z") else saved
    np.testing.assert_allclose(found, np.maximum(X @ WEIGHT + 0.5, 0), atol=1e-5)


@pytest.mark.parametrize("option", ["--shape 4x7", "--shape x=4,7", "--batch 4"])
def test_run_makes_up_inputs(tensmith, option):
    assert json.loads(tensmith(f"run m.onnx {option} --json").out)["outputs"][0]["shape"] == [4, 5]


def test_inspect_counts_without_compiling(tensmith):
    onnx.save(parse("g (float[n, 7] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=WEIGHT), "product.onnx")
    report = json.loads(tensmith("inspect product.onnx --batch 3 --json").out)
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 7]}]
    assert (report["operators"], report["parameters"], report["megabytes"]) == ({"MatMul": 1}, 35, 140e-6)
    assert report["flops"] == 2 * 3 * 7 * 5
    assert "(n, 7)" in tensmith("inspect product.onnx").out


def test_inspect_and_profile_name_each_layers_method_and_why(tensmith):
    assert "MatMul for make_p: direct" in (plain := tensmith("inspect m.onnx").out) and "not sparse" not in plain
    assert "MatMul direct" in tensmith("profile m.onnx --runs 1").out
    assert "not sparse: no more than half" in tensmith("inspect m.onnx --why").out
    (layer,) = json.loads(tensmith("profile m.onnx --runs 1 --why --json").out)["layers"]
    assert layer["method"] == "direct" and "Strassen" in layer["declined"]
    tensmith("build m.onnx -o m.tsm")
    assert "MatMul direct for make_p" in tensmith("inspect m.tsm").out
    assert all("ONNX model" in tensmith(f"{command} m.tsm --why").err for command in ("inspect", "profile"))


@pytest.mark.parametrize("stage", STAGES)
def test_inspect_shows_every_stage_of_any_model_as_text(tensmith, stage):
    model = eventful()
    for node in model.graph.node:
        node.name = f"\x1b[31m{node.output[0]}"
    onnx.save(model, "eventful.onnx")
    result = tensmith(f"inspect eventful.onnx --stage {stage}")
    assert result.status == 0 and "MatMul" in result.out and "\x1b" not in result.out


def test_inspect_shows_a_model_that_cannot_run(tensmith):
    model = parse("g (float[2] x) => (float[2] y) { y = vendor.Magic(x) }")
    model.opset_import.add(domain="vendor", version=1)
    onnx.save(model, "magic.onnx")
    result = tensmith("inspect magic.onnx")
    assert result.status == 0 and "vendor.Magic" in result.out


def test_profile_accounts_for_every_node(tensmith):
    report = json.loads(tensmith("profile m.onnx --batch 64 --threads 1 --json").out)
    assert {node for kernel in report["kernels"] for node in kernel["nodes"]} == {"make_p", "make_s", "make_y"}
    assert sum(kernel["share_of_time"] for kernel in report["kernels"]) == pytest.approx(1)
    assert sum(kind["flops"] for kind in report["kinds"]) >= 2 * 64 * 7 * 5
    assert "make_p" in tensmith("profile m.onnx --threads 1 --top 3").out


def test_verify_exits_1_on_a_mismatch_and_names_the_node(tensmith):
    assert tensmith("verify m.onnx").status == 0
    onnx.save(dense(offset=2), "other.onnx")
    result = tensmith("verify m.onnx other.onnx -i x.npy")
    assert result.status == 1 and '"make_s"' in result.out
    assert json.loads(tensmith("verify m.onnx other.onnx --json").out)["status"] == "failed"


def test_bench_sets_a_peer_beside_tensmith(tensmith):
    result = tensmith("bench m.onnx --against onnxruntime --runs 2 --threads 1")
    assert result.status == 0
    assert all(text in result.out for text in ("p99", "start-up", "peak memory", "x the speed of onnxruntime"))


def test_the_demo_verifies_and_times_its_model(tensmith, monkeypatch):
    monkeypatch.setattr("tensmith.tools.measure.resnet.resnet50", dense)
    result = tensmith("demo --seconds 0 --threads 1 --json")
    report = json.loads(result.out)
    assert result.status == 0 and report["verification"]["status"] == "passed"
    assert report["benchmark"]["fastest_peer"] == "onnxruntime"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run no.onnx", "does not exist"),
        ("inspect x.npy", "not an ONNX model"),
        ("run m.onnx -i z=x.npy", '"z"'),
        ("run m.onnx --shape 3,8", "expects (batch, 7)"),
        ("run m.onnx --shape x=a,b", "cannot read the shape"),
        ("run m.onnx -o no/y.npz", "cannot write"),
        ("run m.onnx -o m.onnx", "the model itself"),
        ("run m.onnx --threads 0", "--threads"),
        ("run m.onnx --device abacus", "abacus"),
        ("bench m.onnx --against tvm", "unknown peer"),
        ("run", "MODEL"),
        ("dance", "dance"),
    ],
)
def test_bad_input_exits_2_with_a_short_message(tensmith, line, cause):
    result = tensmith(line)
    assert result.status == 2 and not result.out
    assert cause in result.err and len(result.err.splitlines()) <= 2


@pytest.mark.parametrize("line", ["--debug run no.onnx", "run no.onnx --debug"])
def test_debug_shows_the_traceback(tensmith, line):
    result = tensmith(line)
    assert result.status == 2 and "Traceback" in result.err


@pytest.mark.parametrize("command", ["inspect", "run", "verify"])
def test_names_from_a_model_stay_text(tensmith, command):
    model = dense()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "[/red]:smile:\x1b[2J"
    onnx.save(model, "odd.onnx")
    result = tensmith(f"{command} odd.onnx")
    assert "[/red]:smile:\\x1b[2J" in result.out and "\x1b" not in result.out


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tensmith", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "bench" in done.stdout
    assert "typer" in imported and not imported & {"numpy", "onnx", "llvmlite"}


@pytest.mark.parametrize("line", ["run", "verify", "profile", "inspect", "build -o m.tsm", "bench --runs 1"])
def test_commands_that_compile_take_the_arithmetic(tensmith, line):
    assert tensmith(f"{line} m.onnx --arithmetic plain").status == 0
    refused = tensmith(f"{line} m.onnx --arithmetic slow")
    assert refused.status == 2 and '"fast" or "plain"' in refused.err
