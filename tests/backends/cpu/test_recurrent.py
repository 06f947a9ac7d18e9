import numpy as np
import pytest

import tensmith
from tests.support import check, one_node, random, stopped_by_ctrl_c

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(op, hidden, fed=1, **attributes):
    ways, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    weights = [random(ways, gates, 5) / 3, random(ways, gates, hidden) / hidden**0.5 / 2, random(ways, 2 * gates) / 3]
    return one_node(op, [random(3, 1, 5), *weights], fed=fed, dynamic=(0,), outputs=2, hidden_size=hidden, **attributes)


@pytest.mark.parametrize(("op", "hidden", "fed"), [("LSTM", 131, 1), ("GRU", 163, 3), ("RNN", 320, 1), ("GRU", 7, 1)])
def test_threads_share_units_and_examples(op, hidden, fed):
    model, feeds = layer(op, hidden, fed)
    cases = [feeds | {"x0": random(*shape, 5)} for shape in [(300, 1), (4, 2), (3, 7), (2, 101), (1, 1)]]
    check(model, *cases, threads=3)


def test_plain_arithmetic_gives_an_example_the_same_bits_in_any_batch():
    model, x = layer("LSTM", 131)[0], random(5, 9, 5)
    alone, shared = (tensmith.compile(model, arithmetic="plain", threads=n) for n in (1, 3))
    assert alone(x[:, 4:5])[0].tobytes() == shared(x)[0][:, :, 4:5].tobytes()


@pytest.mark.parametrize(
    ("op", "activations", "alphas", "betas"),
    [
        ("GRU", ["Sigmoid", "Affine", "HardSigmoid", "ScaledTanh"], [0.5, 0.3, 1.2], [0.1, 0.4, 0.7]),
        ("LSTM", ["Softsign", "Elu", "ThresholdedRelu", "Tanh", "Softplus", "LeakyRelu"], [0.9, 0.05, 0.2], [0.0]),
    ],
)
def test_each_listed_activation_is_applied(op, activations, alphas, betas):
    style = {"activations": activations, "activation_alpha": alphas, "activation_beta": betas}
    check(*layer(op, 9, direction="bidirectional", **style))


def test_a_layer_runs_within_a_memory_limit():
    check(*layer("GRU", 163), memory_limit=1 << 24)


def test_an_unknown_activation_is_named():
    with pytest.raises(tensmith.ModelError, match='no activation "Wobble"'):
        tensmith.compile(layer("RNN", 2, activations=["Wobble"])[0])


def test_ctrl_c_stops_a_long_sequence():
    model = tensmith.compile(layer("RNN", 1024)[0], threads=1)
    y = np.full((20_000, 1, 1, 1024), np.nan, np.float32)
    with stopped_by_ctrl_c(0.15):
        model.run({"x0": np.ones((20_000, 1, 5), np.float32)}, out={"y0": y})
    assert np.isnan(y).all()
