import numpy as np
import onnx
import pytest

import tensmith
from tests.support import parse, random
from tests.tools.compress.models import (
    answer,
    error,
    images,
    mlp,
    residual,
    rows,
    sentences,
    stored,
    transformer,
    weight,
)


def prune(model, *arguments, **options):
    result = tensmith.prune(model, *arguments, seconds=0, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def test_magnitude_zeroes_the_smallest_fifth_of_each_layer_by_default():
    for before, after in zip(stored(mlp(), "Gemm MatMul"), stored(prune(mlp()).model, "Gemm"), strict=True):
        threshold = np.sort(np.abs(before), None)[round(0.2 * before.size)]
        np.testing.assert_array_equal(after, np.where(np.abs(before) < threshold, 0, before))


def test_refitting_comes_close_to_exact_least_squares():
    model, data = parse("g (float[n, 48] x) => (float[n, 7] y) { y = MatMul(x, w) }", w=weight(48, 7)), rows(4000)
    result = prune(model, 0.8, calibration=data)
    (fitted,), x, y = stored(result.model, "Gemm"), data["x"], answer(model, data)
    assert np.count_nonzero(fitted) == fitted.size - round(0.8 * fitted.size)
    least = sum(np.linalg.lstsq(x[:, fitted[:, n] != 0], y[:, n])[1][0] for n in range(7))
    assert np.square(answer(result.model, data) - y).sum() < 1.15 * least


@pytest.mark.parametrize("mode", ["magnitude", "channels"])
def test_refitting_helps_convolutions_and_the_report_is_true(mode):
    data, unseen = images(16), images(1, 99)[0]
    plain, fitted = (prune(residual(), 0.5, mode, data, refit=refit, max_error=0.2) for refit in (False, True))
    assert error(fitted.model, residual(), unseen) < 0.5 * error(plain.model, residual(), unseen)
    assert error(plain.model, residual(), unseen) == pytest.approx(plain.report.accuracy.error, rel=0.2)
    assert plain.report.needs_retraining and "retraining" in plain.report.notes[-1]
    assert fitted.report.needs_retraining is False


@pytest.mark.parametrize("mode", ["magnitude", "channels"])
def test_a_later_layer_makes_up_for_an_earlier_one(mode):
    """The last layer gets the input as well, so it can restore what the hidden layer has lost."""
    text = """g (float[n, 8] x) => (float[n, 4] y) {
        a = MatMul(x, w1)  locked = Softmax(a)  b = MatMul(locked, w2)  c = MatMul(x, w3)  y = Add(b, c) }"""
    model = parse(text, w1=weight(8, 64) / 4, w2=30 * weight(64, 4), w3=weight(8, 4))
    if mode == "channels":
        text = text.replace("Softmax", "Tanh").replace("c = MatMul(x, w3)", "wide = Sin(x)  c = MatMul(wide, w3)")
        model = parse(text, w1=weight(8, 64), w2=weight(64, 4), w3=weight(8, 4))
    x = random(4000, 8) / 2
    pruned = prune(model, 0.75, mode, x).model
    last, residual = stored(pruned, "Gemm MatMul")[-1], answer(pruned, {"x": x}) - answer(model, {"x": x})
    seen = np.sin(x) if mode == "channels" else x
    # At the least-squares optimum, what is left of the whole model's error is unrelated to the last layer's inputs.
    assert np.abs(np.corrcoef(seen.T, residual.T)[:8, 8:][last != 0]).max() < 0.12


def test_of_two_channels_that_say_the_same_only_one_goes():
    w1, w2 = weight(48, 16), weight(16, 32)
    w1[:, 8:] = w1[:, :8]
    w2 *= np.tile([1, 1, 1, 1, 0.2, 0.2, 0.2, 0.2], 2).astype(np.float32)[:, None]
    model = parse(
        "g (float[n, 48] x) => (float[n, 32] y) { a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v) }", u=w1, v=w2
    )
    assert error(prune(model, 0.5, "channels", random(4000, 48)).model, model, {"x": random(50, 48, seed=1)}) < 0.04


@pytest.mark.parametrize("mode", ["magnitude", "channels"])
def test_spreading_spares_the_layers_that_matter(mode):
    text = """g (float[n, 48] x) => (float[n, 48] y) {
        [loud] a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)
        [quiet] d = MatMul(c, p)  e = Tanh(d)  f = MatMul(e, q)  y = Add(c, f) }"""
    model = parse(text, u=weight(48, 128), v=weight(128, 48), p=weight(48, 128, seed=1), q=weight(128, 48, seed=1) / 30)
    even, spread = (prune(model, 0.5, mode, random(1000, 48), spread=spread) for spread in (False, True))
    kept, feeds = {row.name: row.kept for row in spread.report.layers}, {"x": random(50, 48, seed=1)}
    assert sum(kept.values()) == pytest.approx(2 * 48 * 128, rel=0.07) and kept["loud"] > 3 * kept["quiet"]
    assert error(spread.model, model, feeds) < 0.6 * error(even.model, model, feeds)


def test_channels_go_from_residual_depthwise_and_grouped_layers_in_whole_vectors():
    shapes = [w.shape[:2] for w in stored(prune(residual(), 0.3, "channels").model, "Conv")]
    assert shapes == [(8, 3), (24, 8), (24, 1), (48, 24), (48, 24), (24, 48)]


def test_a_head_and_hidden_units_that_nothing_reads_go_at_no_cost():
    wo, w2 = weight(64, 64, seed=3), weight(128, 64)
    wo[16:32], w2[1::4] = 0, 0
    model = transformer(wo=wo, w2=w2)
    pruned = prune(model, 0.25, "channels").model
    assert sorted(w.shape for w in stored(pruned, "MatMul")) == [(48, 64), *[(64, 48)] * 3, (64, 96), (96, 64)]
    assert error(pruned, model, sentences(1)[0]) < 1e-5


BETWEEN = {
    "gate": "p = GlobalAveragePool(a)  q = Sigmoid(p)  b = Mul(a, q)",
    "constants": "p = PRelu(a, slopes)  b = InstanceNormalization(p, vector, vector)",
    "resize": 'p = Resize<mode="linear">(a, , scales)  q = Pad(p, pads)  b = Resize(q, , scales)',
    "channels last": "p = Transpose<perm=[0,2,3,1]>(a)  q = Add(p, vector)  b = Transpose<perm=[0,3,1,2]>(q)",
    "split and concat": "p, q = Split<axis=1>(a)  r = Tanh(q)  b = Concat<axis=1>(p, r)",
    "flatten": "p = Reshape(a, flat)  q = Softmax(p)  b = Reshape(q, image)",
}


def around(nodes, reader):
    text = f"""g (float[n, 5, 4, 6] x) => (float[n, 3, h, w] y)
        <float[4] scales = {{1, 1, 1.5, 2}}, int64[8] pads = {{0, 0, 1, 0, 0, 0, 0, 2}},
         int64[3] flat = {{0, 32, 24}}, int64[4] image = {{0, 32, 4, 6}}>
        {{ a = Conv(x, first)  {nodes}  y = Conv(b, second) }}"""
    return parse(text, first=weight(32, 5, 1, 1), second=reader, slopes=random(32, 1, 1), vector=random(32))


@pytest.mark.parametrize("nodes", BETWEEN.values(), ids=BETWEEN)
def test_unread_channels_are_removed_through_other_operators(nodes):
    reader = weight(3, 32, 1, 1)
    reader[:, 1::2] = 0
    model = around(nodes, reader)
    pruned = prune(model, 0.5, "channels").model
    assert stored(pruned, "Conv")[0].shape[0] == 16
    assert error(pruned, model, {"x": random(2, 5, 4, 6)}) < 1e-5


@pytest.mark.parametrize("nodes", ["b = Softmax<axis=1>(a)", "b = LRN<size=3>(a)", "m = ReduceMax(a)  b = Sub(a, m)"])
def test_channels_that_affect_each_other_are_kept(nodes):
    model = around(nodes, weight(3, 32, 1, 1))
    result = prune(model, 0.5, "channels")
    assert "nothing was removed" in result.report.notes[0]
    assert error(result.model, model, {"x": random(2, 5, 4, 6)}) < 1e-5


@pytest.mark.parametrize("mode", ["magnitude", "channels"])
def test_the_ends_of_the_range(mode):
    assert error(prune(mlp(), 0, mode, rows(8)).model, mlp(), rows(3)) < 1e-6
    assert np.isfinite(answer(prune(mlp(), 1, mode, rows(8)).model, rows(3))).all()


@pytest.mark.parametrize("amount", [-0.1, 1.01, 80, float("nan"), "0.5"])
def test_an_amount_outside_0_to_1_is_refused(amount):
    with pytest.raises(tensmith.InputError, match="from 0 to 1"):
        tensmith.prune(mlp(), amount)
