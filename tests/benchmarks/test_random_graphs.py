import onnx
import pytest

import tensmith
from benchmarks.random_graphs.__main__ import main
from benchmarks.random_graphs.comparison import judge
from benchmarks.random_graphs.generator import random_graph


@pytest.mark.parametrize(("way", "count"), [("optimized", 200), ("compiled", 50)])
def test_results_agree_with_the_oracle(capsys, way, count):
    assert main(["--only", way, "--count", str(count)]) == 0
    assert f"{way} agreed {count}" in capsys.readouterr().out


@pytest.mark.parametrize("seed", [933, 2482, 6129, 6521])
def test_a_graph_that_once_failed(seed):
    assert {verdict.kind for verdict in judge(*random_graph(seed)).values()} == {"agreed"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", [4397, 4663, 8505, 9988])
def test_a_graph_on_which_onnxruntime_gives_noise_or_crashes_is_optimized(seed):
    assert judge(*random_graph(seed), ["optimized"])["optimized"].kind == "agreed"


def test_graphs_are_valid_varied_and_fixed_by_their_seed():
    models = [random_graph(seed)[0] for seed in range(200)]
    for model in models:
        onnx.checker.check_model(model, full_check=True)
    assert len({node.op_type for model in models for node in model.graph.node}) > 70
    assert random_graph(7)[0] == models[7]


def test_a_wrong_answer_is_a_failure(monkeypatch):
    run = tensmith.Model.run
    monkeypatch.setattr(tensmith.Model, "run", lambda *args: {name: y + 0.01 for name, y in run(*args).items()})
    assert judge(*random_graph(0), ["compiled"])["compiled"].kind == "failed"
