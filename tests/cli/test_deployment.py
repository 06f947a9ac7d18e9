import io
import json
import os
import pickle
import signal
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensmith.backends.cpu.peak import Peak
from tensmith.cli.main import main
from tensmith.runtime.system import host_architecture
from tests.cli.test_commands import X, tensmith  # noqa: F401  (a fixture)
from tests.support import not_on_windows
from tests.tools.measure.models import WEIGHT, dense, parse

# ruff: noqa: F811

HOSTILE = '</title></svg><script>alert("x")</script>&amp;\x1b[2J'


@pytest.fixture(autouse=True)
def _quick_peak(monkeypatch):
    monkeypatch.setattr("tensmith.tools.measure.profile.measure_peak", lambda threads: Peak(1e11, 2e10))


def test_a_built_file_works_in_every_command_that_runs_a_model(tensmith):
    assert json.loads(tensmith("build m.onnx -o 模型.tsm --json").out)["programs"] == 1
    assert tensmith("run 模型.tsm -i x.npy -o y.npy --threads 1").status == 0
    np.testing.assert_allclose(np.load("y.npy"), np.maximum(X @ WEIGHT + 0.5, 0), atol=1e-5)
    assert "make_p" in tensmith("profile 模型.tsm").out
    assert "median" in tensmith("bench 模型.tsm --runs 1").out
    assert tensmith("verify 模型.tsm m.onnx").status == 0
    onnx.save(dense(offset=2), "other.onnx")
    assert tensmith("verify 模型.tsm other.onnx").status == 1
    for line in "verify 模型.tsm", "bench 模型.tsm --against onnxruntime", "run 模型.tsm --device cuda":
        assert "ONNX model" in tensmith(line).err


@pytest.mark.usefixtures("tensmith")
def test_a_name_that_the_output_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["build", "m.onnx", "-o", "模型.tsm"])
    assert rb"\u6a21\u578b.tsm" in pipe.buffer.getvalue()


def test_a_file_for_another_processor_can_be_inspected_but_not_run(tensmith):
    cpu, architecture = ("neon", "aarch64") if host_architecture() == "x86_64" else ("avx2", "x86_64")
    assert tensmith(f"build m.onnx -o m.tsm --cpu {cpu}").status == 0
    assert f"linux on {architecture}" in tensmith("inspect m.tsm").out
    result = tensmith("run m.tsm")
    assert result.status == 2 and architecture in result.err


@pytest.mark.parametrize("batch", [1, 5])
def test_the_shape_that_a_file_is_built_for_is_never_refused(tensmith, batch):
    onnx.save(parse("g (float[n, 3] x) => (float[] y) { s = Squeeze(x) y = Neg(s) }"), "s.onnx")
    assert "may be refused" in tensmith(f"build s.onnx -o s.tsm --shape {batch},3").out
    assert tensmith(f"run s.tsm --batch {batch}").status == 0


def _without_its_data():
    onnx.save(dense(), "bad.onnx", save_as_external_data=True, location="gone", size_threshold=0)
    os.remove("gone")
    return Path("bad.onnx").read_bytes()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (bytes, "is empty"),
        (lambda: dense().SerializeToString()[:150], "truncated"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (lambda: pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (_without_its_data, "does not exist"),
        (lambda: parse("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Neg(a) }").SerializeToString(), "cycle"),
    ],
)
def test_a_bad_model_exits_2_and_leaves_no_file(tensmith, contents, cause):
    Path("bad.onnx").write_bytes(contents())
    result = tensmith("build bad.onnx -o m.tsm")
    assert result.status == 2 and cause in result.err and len(result.err.splitlines()) == 1
    assert sorted(os.listdir()) == ["bad.onnx", "m.onnx", "x.npy"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build m.onnx -o m.onnx", "the model itself"),
        ("build m.onnx -o m.tsm --cpu z80", "choose from native, "),
        ("build m.onnx -o no/m.tsm", "folder does not exist"),
        ("profile m.onnx --html m.onnx", "the model itself"),
        ("run cut.tsm", "truncated"),
    ],
)
def test_a_bad_argument_exits_2(tensmith, line, cause):
    Path("cut.tsm").write_bytes(b"\x89TSM")
    result = tensmith(line)
    assert result.status == 2 and cause in result.err


@not_on_windows("limit on the size of files")
def test_a_write_that_fails_midway_keeps_the_old_file(tensmith):
    import resource

    Path("m.tsm").write_text("old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        result = tensmith("build m.onnx -o m.tsm")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert result.status == 2 and "cannot write" in result.err
    assert Path("m.tsm").read_text() == "old" and len(os.listdir()) == 3


def test_a_report_of_quantizing_has_each_layers_error(tensmith):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=np.resize(WEIGHT, (64, 64)))
    onnx.save(model, "wide.onnx")
    np.save("rows.npy", np.resize(X, (16, 64)))
    report = json.loads(tensmith("quantize wide.onnx -o q.onnx -c rows.npy --seconds 0 --html q.html --json").out)
    (layer,) = report["layers"]
    assert 0 < layer["harm"] < 0.1 and f"{layer['harm']:.2g}" in Parsed("q.html").text


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("line", "section"),
    [
        ("profile odd.onnx", "GFLOP/s overall"),
        ("bench odd.onnx --runs 1", "p99"),
        ("optimize odd.onnx -o out.onnx --seconds 0", "Before and after"),
        ("quantize odd.onnx -o out.onnx --mode weights --aim size --seconds 0", "Error per layer"),
    ],
)
def test_a_report_is_one_page_on_which_names_stay_text(tensmith, line, section):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=np.tri(64, dtype=np.float32))
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = HOSTILE
    onnx.save(model, "odd.onnx")
    result = tensmith(f"{line} --html 报告.html")
    assert result.status == 0 and "\x1b" not in result.out, result.err
    page = Parsed("报告.html")
    assert page.tags.count("svg") == 2 and {"rect", "circle", "table"} <= set(page.tags)
    assert "script" not in page.tags and not page.attributes & {"src", "href"}
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text and section in page.text
