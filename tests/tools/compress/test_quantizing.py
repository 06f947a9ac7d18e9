import numpy as np
import onnx
import pytest

import tensmith
from tensmith.frontend.source import load_source
from tensmith.tools.compress.equalizing import equalized
from tensmith.tools.compress.network import open_network
from tests.support import onnxruntime_outputs, parse, random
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


def quantize(model, mode="static", calibration=None, **options):
    result = tensmith.quantize(model, mode, calibration, seconds=0, **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    return result


def precisions(result):
    return {row.name: row.precision for row in result.report.layers}


def operators(model):
    return [node.op_type for node in model.graph.node]


@pytest.fixture(scope="module")
def static():
    return quantize(residual(), "static", iter(images(16)))


def test_static_is_accurate_in_onnxruntime_and_here_on_unseen_shapes(static):
    feeds = {"x": random(3, 3, 13, 7, seed=99)}
    assert error(static.model, residual(), feeds) < 0.01
    found = tensmith.compile(static.model, strict=True).run(feeds)["y"]
    np.testing.assert_allclose(found, answer(static.model, feeds), atol=0.01)
    assert static.report.accuracy.measured_on == "held-out samples"


def test_static_leaves_in_float_only_the_layer_that_would_not_gain(static):
    assert [(row.name, row.precision) for row in static.report.layers if row.why] == [("stem", "float32")]


@pytest.mark.parametrize(("aim", "counts"), [("speed", [4, 0, 1]), ("portability", [5, 1, 1])])
def test_onnxruntime_fuses_every_layer_whose_result_is_rounded(static, tmp_path, aim, counts):
    import onnxruntime

    model = (static if aim == "speed" else quantize(residual(), "static", images(8), aim=aim)).model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = operators(onnx.load(tmp_path / "fused.onnx"))
    assert [fused.count(op) for op in ("QLinearConv", "QLinearAdd", "QGemm")] == counts


@pytest.mark.parametrize("calibration", [None, rows(40)])
def test_no_pair_of_weights_can_saturate_sixteen_bits(static, calibration):
    dynamic = quantize(mlp(), "dynamic", calibration).model
    convolutions = [w for w in stored(static.model, "Conv") if w.dtype == np.int8 and w.shape[1] > 1]
    matrices = [*stored(dynamic, "MatMulInteger"), *(np.moveaxis(w, 1, 0) for w in convolutions)]
    assert len(matrices) == 7
    for matrix in matrices:
        assert np.abs(matrix[::2].astype(int) + matrix[1::2]).max() * 255 < 2**15
        assert np.abs(matrix).max() > 80  # Yet they have more than 7 bits.


def test_symmetric_has_one_scale_for_each_tensor_and_no_zero_point():
    model = quantize(residual(), "static", images(8), symmetric=True, aim="size").model
    assert all(scale.size == 1 for scale in stored(model, "QuantizeLinear DequantizeLinear"))
    assert all(zero.dtype == np.int8 and zero == 0 for zero in stored(model, "QuantizeLinear", 2))
    assert all(w.dtype == np.int8 for w in stored(model, "Conv Gemm"))
    assert error(model, residual(), images(1, 99)[0]) < 0.03


@pytest.mark.parametrize("activation", ["Relu", "Softplus"])
def test_channels_of_very_different_ranges_are_equalised(activation):
    """Through Relu the gains fold into the layers. Softplus needs a Mul."""
    gains = np.where(np.arange(96) < 2, 300, 1).astype(np.float32)
    model = mlp(w1=weight(48, 96) * gains, w2=weight(96, 64) / gains[:, None])
    model.graph.node[1].op_type = activation
    result = quantize(model, "static", rows(256), max_error=10)
    assert error(result.model, model, rows(50, seed=3)) < 0.07
    assert ("Mul" in operators(result.model)) == (activation == "Softplus")


def test_what_a_relu_removes_from_a_residual_sum_takes_none_of_the_range():
    w3 = weight(32, 64, 1, 1)
    w3[0] = -300 * np.abs(w3[0])
    model = residual(w3=w3)
    assert error(quantize(model, "static", images(16), max_error=10).model, model, images(1, 99)[0]) < 0.01


def test_channels_that_were_quiet_in_calibration_are_not_clipped_later():
    """Each hidden unit answers to a rare feature, as the last layers of a classifier do."""
    text = "g (float[n, 256] x) => (float[n, 16] y) { a = MatMul(x, w1)  h = Relu(a)  y = MatMul(h, w2) }"
    model = parse(text, w1=np.eye(256, dtype=np.float32), w2=weight(256, 16))

    def features(count, seed):
        generator = np.random.default_rng(seed)
        return {"x": (generator.random((count, 256)) / 20 + (generator.random((count, 256)) < 0.02)).astype(np.float32)}

    assert error(quantize(model, "static", features(60, 0), max_error=10).model, model, features(500, 1)) < 0.03


@pytest.mark.parametrize("count", [60, 128])
def test_the_held_out_error_of_a_few_rows_holds_on_new_ones(count):
    result = quantize(mlp(), "static", rows(count))
    assert error(result.model, mlp(), rows(2000, seed=3)) < 1.25 * result.report.accuracy.error


def test_a_huge_bias_beside_tiny_weights_does_not_overflow_int32():
    w2 = weight(96, 64)
    w2[:, 0] *= 1e-9
    model = mlp(w2=w2, b2=np.ones(64, np.float32))
    assert error(quantize(model, "static", rows(128), max_error=10).model, model, rows(20, seed=3)) < 0.03


def test_a_dynamic_row_does_not_depend_on_its_batch():
    result, x = quantize(mlp(), "dynamic"), rows(5)["x"]
    x[1] *= 1000
    x[2] = 0
    together = answer(result.model, {"x": x})
    np.testing.assert_array_equal(together[:1], answer(result.model, {"x": x[:1]}))
    np.testing.assert_allclose(together[2], answer(mlp(), {"x": x})[2], atol=0.01)
    assert result.report.budget is None and result.report.accuracy.measured_on == "made-up inputs"


@pytest.mark.parametrize(
    ("mode", "bits", "smaller", "most_error"),
    [("static", 8, 3, 0.03), ("dynamic", 8, 3, 0.02), ("weights", 8, 3.3, 0.02), ("weights", 4, 5, 0.15)],
)
def test_every_integer_mode_covers_the_table_too(mode, bits, smaller, most_error):
    result = quantize(transformer(), mode, sentences(16), bits=bits)
    assert "float32" not in precisions(result).values()
    assert transformer().ByteSize() / result.model.ByteSize() > smaller
    assert error(result.model, transformer(), sentences(1, seed=5)[0]) < most_error
    assert any("raised from 17 to 21" in note for note in result.report.notes) == (bits == 4)


def test_convolutions_of_whole_blocks_are_stored_in_int4():
    result, feeds = quantize(residual(), "weights", images(16), bits=4), images(1, 99)[0]
    narrow = [name for name, precision in precisions(result).items() if precision == "int4 weights"]
    assert narrow == ["expand", "grouped", "project", "classifier"]
    expected = onnxruntime_outputs(result.model, feeds)[0]
    np.testing.assert_allclose(tensmith.compile(result.model, strict=True).run(feeds)["y"], expected, atol=1e-5)
    assert error(result.model, residual(), feeds) < 0.03


def test_the_default_budget_is_tighter_for_scores_with_a_large_offset():
    plain, shifted = (quantize(mlp(b3=np.full(10, b, np.float32)), "weights", rows(32)) for b in (0, -2))
    scores = answer(mlp(b3=np.full(10, -2, np.float32)), rows(500))
    assert plain.report.budget.max_error == 0.15
    assert shifted.report.budget.max_error == pytest.approx(0.2 * scores.std() / np.sqrt(np.mean(scores**2)), rel=0.3)


def test_calibration_makes_rounded_weights_more_accurate():
    plain, fitted = (quantize(mlp(), "weights", data, bits=4, max_error=data and 10) for data in (None, rows(256)))
    assert error(fitted.model, mlp(), rows(64, seed=3)) < 0.6 * error(plain.model, mlp(), rows(64, seed=3))


def test_ids_in_a_float_row_stay_exact_and_narrow_tables_still_shrink():
    text = """g (float[n, 25] x) => (float[n, 16] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] end = {25}> {
        raw = Slice(x, zero, one, one)  dense = Slice(x, one, end, one)
        flat = Squeeze(raw, one)  ids = Cast<to=7>(flat)
        looked = Gather(table, ids)  both = Concat<axis=1>(looked, dense)  y = MatMul(both, w) }"""
    model = parse(text, table=random(9001, 8), w=weight(32, 16))
    x = np.hstack([np.arange(9000, 0, -45, np.float32)[:, None] - 1, random(200, 24)])
    for mode, smaller in (("static", 3.7), ("fp16", 1.9)):
        result = quantize(model, mode, x, max_error=10)
        assert error(result.model, model, {"x": x}) < 0.02
        assert model.ByteSize() / result.model.ByteSize() > smaller


def test_fp16_keeps_a_huge_mask_in_float32_without_any_data():
    result = quantize(transformer(), "fp16")
    assert "mask" in result.report.kept and set(precisions(result).values()) == {"float16"}
    assert error(result.model, transformer(), sentences(1)[0]) < 0.003


def test_fp16_names_the_nodes_that_would_overflow():
    model = mlp(w1=weight(48, 96) * 3e4, w2=weight(96, 64) / 100)
    result = quantize(model, "fp16", rows(32))
    assert "overflow" in result.report.kept["first"]
    assert precisions(result) == {"first": "float32", "second": "float32", "last": "float16"}
    assert error(result.model, model, rows(9, seed=3)) < 0.003


def test_masks_and_missing_readings_stay_out_of_the_ranges():
    text = """g (float[n, 48] x, float[n, 64] bias) => (float[n, 16] y) <float zero = {0}> {
        missing = IsNaN(x)  filled = Where(missing, zero, x)  [clean] a = MatMul(filled, w1)  b = Add(a, bias)
        s = Softmax(b)  [scores] c = MatMul(s, w2)
        [raw] d = MatMul(x, w3)  unknown = IsNaN(d)  e = Where(unknown, zero, d)  y = Add(c, e) }"""
    model = parse(text, w1=weight(48, 64), w2=weight(64, 16), w3=weight(48, 16))

    def readings(count, seed):
        x, hidden = rows(count, seed)["x"], random(count, 64, seed=seed) > 0.5
        x[::3, 7] = np.nan
        return {"x": x, "bias": np.where(hidden, -np.inf, 0).astype(np.float32)}

    result = quantize(model, "static", readings(128, 0))
    assert precisions(result) == {"clean": "int8", "scores": "int8", "raw": "int8 weights"}
    found, expected = (onnxruntime_outputs(each, readings(30, 1))[0] for each in (result.model, model))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    with pytest.raises(tensmith.InputError, match='"x" has NaN or infinity, and the model then gives nothing finite'):
        quantize(
            parse("g (float[n, 48] x) => (y) { y = MatMul(x, w) }", w=weight(48, 16)),
            "static",
            [readings(30, 1)["x"][:1]],
        )


def test_a_layer_that_decides_a_length_stays_float_unless_a_metric_judges():
    text = """g (float[1, 48] x) => (float[t, 16] y) <float zero = {0}, float one = {1}, int64[1] last = {1}> {
        [duration] d = MatMul(x, w1)  e = Abs(d)  c = Ceil(e)  n = ReduceSum<keepdims=0>(c)  r = Range(zero, n, one)
        t = Unsqueeze(r, last)  a = Mul(t, x)  s = Sin(a)  [sound] y = MatMul(s, w2) }"""
    model, data = parse(text, w1=weight(48, 16), w2=weight(48, 16, seed=1)), rows(16)
    assert precisions(quantize(model, "static", data)) == {"duration": "float32", "sound": "int8"}
    assert precisions(quantize(model, "static", data, metric=lambda _: 1))["duration"] == "int8"


def test_a_depthwise_layer_with_quiet_channels_reads_floats():
    text = """g (float[n, 16, 6, 6] x) => (float[n, 16, 4, 4] y) {
        a = Conv(x, w1)  b = HardSwish(a)  [each] c = Conv<group=32>(b, w2)  d = Tanh(c)  y = Conv(d, w3) }"""
    gains = np.where(np.arange(32) < 2, 200, 1).astype(np.float32)[:, None, None, None]
    model = parse(text, w1=weight(32, 16, 1, 1) * gains, w2=weight(32, 1, 3, 3) / gains, w3=weight(16, 32, 1, 1))
    result = quantize(model, "static", random(64, 16, 6, 6), max_error=10)
    assert error(result.model, model, {"x": random(9, 16, 6, 6, seed=1)}) < 0.05


def fragile():
    """The second layer's result is a small difference of large terms, which rounding ruins."""
    w1, w2, b1 = weight(48, 96), weight(96, 64), random(96) / 4
    w1[:, 48:], b1[48:] = w1[:, :48] * 1.37, b1[:48] * 1.37
    large = 60 * weight(48, 64, seed=1)
    return mlp(w1=w1, b1=b1, w2=w2 + np.vstack([large * 1.37, -large]))


def test_the_guard_returns_the_most_harmful_layer_to_float():
    result = quantize(fragile(), "weights", inputs=rows(64), max_error=0.3)
    assert precisions(result) == {"first": "int8 weights", "second": "float32", "last": "int8 weights"}
    assert result.report.layers[0].name == "second"
    harms = [row.harm for row in result.report.layers]
    assert harms == sorted(harms, reverse=True)
    # Without ONNX Runtime's fusions, which round the activations of such layers too.
    found, expected = (onnxruntime_outputs(model, rows(64))[0] for model in (result.model, fragile()))
    measured = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert measured == pytest.approx(result.report.accuracy.error, rel=0.01)
    assert result.report.accuracy.error <= 0.3


def test_the_guard_follows_the_users_metric():
    feeds = rows(200, seed=7)
    labels = answer(fragile(), feeds).argmax(1)
    result = quantize(
        fragile(),
        "static",
        rows(128),
        metric=lambda model: np.mean(model(feeds["x"]).argmax(1) == labels),
        max_drop=0.05,
    )
    assert precisions(result)["second"] == "float32" and precisions(result)["last"] == "int8"
    assert np.mean(answer(result.model, feeds).argmax(1) == labels) >= 0.95
    assert result.report.accuracy.score_before == 1


def test_a_float_layer_among_integer_ones_keeps_the_budget_in_onnxruntime(static):
    budget = static.report.accuracy.error * 0.6
    result = quantize(residual(), "static", images(16), max_error=budget)
    assert result.report.accuracy.error <= budget
    assert error(result.model, residual(), images(1, 99)[0]) < 2 * budget


def test_an_old_opset_is_raised_and_weights_listed_as_inputs_are_quantized():
    text = """g (float[n, 48] x, float[48, 32] w) => (float[n, 3] y, int64[n, 3] i) {
        a = MatMul(x, w)  y, i = TopK<k=3>(a) }"""
    model = parse(text, 9, w=weight(48, 32))
    result = tensmith.quantize(model, "weights", seconds=0)
    assert len(result.report.notes) == 3 and result.model.opset_import[0].version == 13
    assert model.opset_import[0].version == 9
    assert error(result.model, model, rows(7)) < 0.02


@pytest.mark.parametrize("nodes", ["y = MatMul(x, w)", "a = MatMul(x, w)  y, i = TopK<k=32>(a)"])
def test_weights_that_ir_version_3_lists_as_inputs_do_not_become_inputs(nodes):
    """TopK has changed since opset 8, so it needs ONNX's converter."""
    model = parse(f"g (float[n, 48] x, float[48, 32] w) => (float[n, 32] y) {{ {nodes} }}", 8, w=weight(48, 32))
    model.ir_version = 3
    result = tensmith.quantize(model, "weights", seconds=0)
    assert [port.name for port in result.model.graph.input] == ["x"]
    assert error(result.model, model, rows(7)) < 0.02


def test_tied_transposed_and_recurrent_weights_are_stored_in_bytes():
    text = """g (int64[t, n] ids) => (float[t, n, 600] y) <int64[1] one = {1}> {
        x = Gather(table, ids)  h = GRU<hidden_size=32>(x, w, r)  s = Squeeze(h, one)
        back = Transpose(table)  y = MatMul(s, back) }"""
    model = parse(text, table=random(600, 32), w=weight(96, 32)[None], r=weight(96, 32, seed=1)[None])
    result = quantize(model, "weights")
    assert max(np.prod(t.dims) for t in result.model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT) <= 600
    assert error(result.model, model, {"ids": np.arange(12).reshape(4, 3)}) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "int8"}, "no mode"),
        ({}, "needs calibration"),
        ({"mode": "dynamic", "bits": 4}, "bits"),
        ({"mode": "fp16", "symmetric": True}, "symmetric"),
        ({"mode": "dynamic", "max_error": 0.1}, "measured on data"),
        ({"mode": "dynamic", "max_drop": 0.1}, "metric"),
        ({"calibration": rows(8), "max_error": float("nan")}, "at least 0"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tensmith.InputError, match=message):
        tensmith.quantize(mlp(), **options)


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="max_eror"):
        tensmith.prune(mlp(), max_eror=0.1)


@pytest.mark.parametrize("function", [lambda model: tensmith.quantize(model, "weights"), tensmith.prune, tensmith.fit])
def test_a_quantized_or_weightless_model_is_refused(static, function):
    with pytest.raises(tensmith.ModelError, match="already quantized"):
        function(static.model)
    with pytest.raises(tensmith.ModelError, match="no Conv, MatMul"):
        function(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))


@pytest.mark.parametrize(("whole", "last"), [(True, "Identity"), (False, "Floor")])
def test_equalizing_rescales_no_layer_that_counts_or_decides_a_step(whole, last):
    text = f"""g (float[n, 64] x) => (float[n, 64] y) {{
        h = MatMul(x, first)  r = Relu(h)  s = MatMul(r, second)  y = {last}(s) }}"""
    first, second = random(64, 64) * 10 ** random(64), random(64, 64, seed=1) * 3
    network = open_network(load_source(parse(text, first=first, second=second.round() if whole else second)), {})
    after = equalized(network, [{"x": random(32, 64, seed=n)} for n in range(4)], network.products, per_tensor=False)
    assert after.products[1].input.op == "Relu"
    np.testing.assert_array_equal(after.products[1].matrix, network.products[1].matrix)
