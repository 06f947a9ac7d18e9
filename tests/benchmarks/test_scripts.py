import shlex
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks import (
    control_flow,
    cross,
    growth,
    library,
    lone_nodes,
    optimized_files,
    photos,
    plain,
    scaling,
    search,
    serving,
    startup,
    suite,
    weights,
)
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tests.backends.cpu.library.harness import needs_cc
from tests.support import reads_proc
from tests.tools.measure.models import parse


@pytest.fixture
def models(tmp_path):
    """Options that name a folder holding "tiny", whose class is an image's strongest colour."""
    text = "g (float[n, 3, h, w] input) => (float[n, 3] output) { p = GlobalAveragePool(input) output = Flatten(p) }"
    onnx.save(parse(text), tmp_path / "tiny.onnx")
    np.savez(tmp_path / "tiny.npz", input=np.random.default_rng(0).random((1, 3, 5, 5), np.float32))
    return ["--models", str(tmp_path)]


@pytest.mark.parametrize(
    ("script", "options", "label"),
    [
        (suite, ["tiny@3", "--seconds", "0", "--precision", "int16"], "tiny, batch 3"),
        (optimized_files, ["tiny", "--seconds", "0", "--starts", "1"], "tiny"),
        (plain, ["tiny", "--seconds", "0"], "tiny"),
        (scaling, ["tiny", "--seconds", "0"], "tiny"),
        (search, ["tiny", "--seconds", "0"], "tiny"),
        pytest.param(
            weights,
            ["tiny", "--scale", "0.01"],
            "Peak memory up to the first answer, with 0 MB of inline weights",
            marks=reads_proc,
        ),
        (startup, ["tiny", "--repeats", "1"], "tiny"),
        pytest.param(library, ["tiny", "--seconds", "0", "--starts", "1"], "tiny", marks=needs_cc),
        (growth, ["tiny", "--copies", "3"], "tiny x 3"),
        (cross, ["tiny", "--cpu", "plain", "--python", shlex.quote(sys.executable)], "tiny"),
        pytest.param(
            serving,
            ["tiny", "--scale", "0.01"],
            "8 threads, 10 calls each, 8 batch sizes: answers unlike one thread's",
            marks=reads_proc,
        ),
    ],
)
def test_a_script_prints_a_full_table(models, capsys, script, options, label):
    assert script.main(models + options) == 0
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[:3])
    assert len(row) == len(header) and row[0] == label and "-" not in row


def test_the_suite_s_ratios_leave_out_a_peer_that_is_not_held_and_find_openvino_s_default():
    ours, *peers, default = (
        SimpleNamespace(engine=engine, median_ms=ms)
        for engine, ms in (("tensmith", 2), ("onnxruntime", 4), ("openvino", 6), ("openvino", 3))
    )
    result = SimpleNamespace(tensmith=ours, peers=peers, peers_at_default=[default])
    assert suite.ratios_of(result, ()) == (2, 1.5) and suite.ratios_of(result, ("onnxruntime",)) == (3, 1.5)
    result.peers_at_default = []
    assert suite.ratios_of(result, ()) == (2, 3)


@pytest.mark.skipif(not INSTRUCTION_SETS["avx2"].runs_here(), reason="it takes AVX2")
def test_held_to_fewer_instructions_no_peer_runs_in_16_bits(models, capsys):
    assert suite.main([*models, "tiny", "--seconds", "0", "--cpu", "avx2"]) == 0
    printed = capsys.readouterr().out
    assert "its avx2 kernels" in printed and "bf16" not in printed


def test_control_flow_is_timed_and_checked(capsys):
    assert control_flow.main(["Scan", "--steps", "20", "--seconds", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[2].startswith("| Scan | ")


def test_a_lone_node_is_timed_beside_onnxruntime(capsys):
    assert lone_nodes.main(["top-k-boxes", "--seconds", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[2].startswith("| top-k-boxes | ")


def test_photos_are_classified_by_both_engines(models, tmp_path, capsys):
    for index, colour in enumerate(("red", "lime", "blue")):
        Image.new("RGB", (300, 250), colour).save(tmp_path / f"{index:03}.jpg")
    assert photos.main([*models, "--model", "tiny", "--data", str(tmp_path), "--batch", "2"]) == 0
    out = capsys.readouterr().out
    assert "3 of 3 photos" in out and "Tensmith 100.0%" in out


def test_only_an_exact_tie_excuses_another_class():
    found = np.array([[0, 1.0], [0, 1], [np.nan, 0]])
    assert list(photos.disagreements(found, np.array([[1, 1], [1, 0.999999], [1, 0]]))) == [1, 2]
