"""Models are read and written back, with no rule between, and must give ONNX Runtime's answers for the original."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tensmith.frontend.source import Source
from tensmith.frontend.write.builder import Writer
from tensmith.frontend.write.model import export_graph
from tensmith.frontend.write.operators.table import write_node
from tensmith.frontend.write.round_trip import read_for_export
from tensmith.graph import sizes
from tensmith.graph.dtypes import INT64
from tensmith.graph.nodes import Graph, Type, Value, constant, size_constant
from tensmith.ops.build import apply, narrow, reshape
from tests.support import assert_same, calls_made, onnxruntime_outputs, parse, random


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def round_trip(model, *feed_sets):
    original = read_for_export(Source(model))
    written = export_graph(original.graph, original)
    onnx.checker.check_model(written, full_check=True)
    assert written.opset_import == model.opset_import
    for feeds in feed_sets:
        for found, expected in zip(*(onnxruntime_outputs(m, feeds) for m in (written, model)), strict=True):
            assert_same(found, expected)
    return written


def built(inputs, build, opset):
    """The model whose output `build` makes of the inputs, as a rule might."""
    original = read_for_export(Source(parse(f"g ({inputs}) => (y) {{ y = Identity(x) }}", opset)))
    with original.graph.facts.active():
        graph = replace(original.graph, outputs=(build(*original.graph.inputs),))
    written = export_graph(graph, original)
    onnx.checker.check_model(written, full_check=True)
    return written


def run(model, **feeds):
    return onnxruntime_outputs(model, feeds)[0]


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18, 21])
def test_a_convolutional_network_keeps_its_operators(opset):
    model = parse(
        """g (float[n, 3, h, w] x) => (float[n, 5] y) {
            c = Conv<strides = [2, 1], auto_pad = "SAME_UPPER">(x, w, b)
            r = Relu(c)
            p = MaxPool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(r)
            t = BatchNormalization(p, b, b, b, variance)
            a = GlobalAveragePool(t)
            f = Flatten(a)
            y = Gemm<transB = 1>(f, dense, offset) }""",
        opset,
        w=random(4, 3, 3, 3),
        b=random(4),
        variance=random(4) ** 2 + 1,
        dense=random(5, 4),
        offset=random(5),
    )
    written = round_trip(model, {"x": random(1, 3, 7, 5)}, {"x": random(2, 3, 4, 9)})
    assert operators(written) == operators(model) - Counter(["Flatten"]) + Counter(["Reshape"])


def test_shape_arithmetic_that_constants_can_say_is_gone():
    model = parse(
        """g (float[n, t, 6] x) => (float[n, t, 2, 3] y, float[n, 1, 6] z) {
            s = Shape<end = 2>(x)
            target = Concat<axis = 0>(s, heads)
            y = Reshape(x, target)
            z = Slice(x, last, far, one) }""",
        heads=[2, 3],
        last=[-1],
        far=[2**62],
        one=[1],
    )
    written = round_trip(model, {"x": random(2, 5, 6)}, {"x": random(0, 1, 6)}, {"x": random(3, 0, 6)})
    assert operators(written) == {"Reshape": 1, "Slice": 1}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "target",
    [
        lambda a, b, c: (a * b, c),
        lambda a, b, c: (c, b, a),
        lambda a, b, c: (a, 1, b * c),
        lambda a, b, c: (a * b * c, 1),
        lambda a, b, c: (1, a, b, 1, c),
    ],
)
def test_a_reshape_is_right_for_empty_tensors_too(target, opset):
    model = built("float[a, b, c] x", lambda x: reshape(x, *target(*x.shape)), opset)
    for shape in [(2, 3, 5), (0, 3, 5), (2, 0, 5), (2, 3, 0), (0, 3, 0), (0, 0, 0)]:
        assert_same(run(model, x=random(*shape)), random(*shape).reshape(target(*shape)))


@pytest.mark.parametrize(
    "cut",
    [
        lambda n: (n - 1, 1, 1),
        lambda n: (n - 3, 2, 1),
        lambda n: (n // 2, n - n // 2, 1),
        lambda n: (1, n // 2, 2),
        lambda n: (n - 1, n, -1),
        lambda n: (n // 2, n // 2 + 1, -1),
        lambda n: (2, 2, -2),
    ],
)
def test_a_slice_at_symbolic_places(cut):
    model = built("float[n] x", lambda x: narrow(x, 0, *cut(x.shape[0])), 11)
    for n in (3, 4, 9):
        first, count, step = cut(n)
        assert_same(run(model, x=random(n)), random(n)[first + step * np.arange(count)])


@pytest.mark.parametrize("opset", [11, 13])
def test_size_arithmetic_rounds_down_and_survives_a_zero(opset):
    def formulas(a, b):
        return [
            (a - 7) // 2,
            (a - b) % 3,
            sizes.floordiv(a, b),
            sizes.floordiv(a - 5, b - 2),
            sizes.minimum(a, 2 * b),
            sizes.maximum(a - b, 1),
            sizes.select(sizes.less(a, b), a * b, sizes.equal(a, 4)),
            sizes.scaled(a, *float(np.float32(0.7)).as_integer_ratio()),
        ]

    model = built("float[a, b] x", lambda x: size_constant(formulas(*x.shape), (8,), INT64), opset)
    for shape in [(4, 3), (0, 5), (10, 0), (1, 2), (30, 1)]:
        assert run(model, x=random(*shape)).tolist() == formulas(*shape)


SCALE, BIAS = random(6), random(6, seed=1)


@pytest.mark.parametrize(
    ("op", "weights", "attributes", "since"),
    [
        ("Gelu", (), {}, 20),
        ("Gelu", (), {"approximate": "tanh"}, 20),
        ("HardSwish", (), {}, 14),
        ("Mish", (), {}, 18),
        ("Softmax", (), {"axis": 1}, 13),
        ("LayerNormalization", (SCALE, BIAS), {"epsilon": 0.01}, 17),
        ("RMSNormalization", (SCALE,), {"epsilon": 0.01}, 23),
        ("GroupNormalization", (SCALE, BIAS), {"num_groups": 2}, 21),
    ],
)
def test_what_an_opset_lacks_is_spelled_out(op, weights, attributes, since):
    x, named = random(2, 6, 5, 6), {f"w{n}": w for n, w in enumerate(weights)}
    newer = parse("g (float[n, 6, h, 6] x) => (float[n, 6, h, 6] y) { y = Identity(x) }", since, **named)
    newer.graph.node[0].CopyFrom(helper.make_node(op, ["x", *named], ["y"], **attributes))
    older = built("float[n, 6, h, 6] x", lambda x: apply(op, x, *map(constant, weights), **attributes), 11)
    assert_same(run(older, x=x), run(newer, x=x))


def test_operators_that_the_rules_cannot_improve_go_back_as_they_came():
    model = parse(
        """g (float[t, n, 4] x) => (float[t, 1, n, 3] y, int64[4, ?] where) {
            q = QuantizeLinear(x, scale, zero)
            d = DequantizeLinear(q, scale, zero)
            w = DequantizeLinear(stored, scale, zero)
            m = MatMul(d, w)
            g = com.microsoft.Gelu(m)
            y = LSTM<hidden_size = 3>(g, input_weights, state_weights)
            where = NonZero(y) }""",
        scale=np.float32(0.1),
        zero=np.int8(0),
        stored=random(4, 4, dtype=np.int8),
        input_weights=random(1, 12, 4),
        state_weights=random(1, 12, 3),
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert operators(round_trip(model, {"x": random(5, 2, 4)})) == operators(model)


def test_a_transposed_operand_goes_into_gemm():
    model = parse("g (float[k, n] x) => (float[n, 2] y) { t = Transpose(x) y = MatMul(t, w) }", w=random(3, 2))
    assert operators(round_trip(model, {"x": random(3, 5)})) == {"Gemm": 1}


def test_a_subgraph_reads_what_became_of_the_values_around_it():
    model = parse(
        """g (float[n] x, bool c) => (float[n] y) {
            same = Identity(x)
            twice = Add(w, w)
            y = If(c) <
                then_branch = a () => (float[n] r) { r = Mul(same, twice) },
                else_branch = b () => (float[n] r) { r = Neg(same) } > }""",
        w=np.float32(3),
    )
    written = round_trip(model, *({"x": random(3), "c": np.array(c)} for c in (True, False)))
    assert operators(written) == {"If": 1}


def test_a_rank_that_depends_on_a_size_is_not_fixed():
    model = parse("g (float[a, b] x) => (float[?] y) { s = Squeeze(x) t = Transpose(s) y = Reshape(t, all) }", all=[-1])
    round_trip(model, *({"x": random(*shape)} for shape in [(2, 3), (1, 3), (1, 1)]))


@pytest.mark.parametrize("axes", ['"?", "?"', "n, n"])
def test_axes_that_only_look_equal_may_differ(axes):
    text = "g (float[n, n] x, float[n, n] z) => (int64[2] y) { s = Add(x, z) t = Transpose(s) y = Shape(t) }"
    model = parse(text)
    for port in model.graph.input:
        for dimension in port.type.tensor_type.shape.dim:
            dimension.dim_param = axes[-2:].strip('" ')
    round_trip(model, {"x": random(1, 3), "z": random(2, 3)}, {"x": random(2, 1), "z": random(1, 5)})


def test_an_initializer_that_is_an_input_can_still_be_overridden():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { v = Neg(w) y = Mul(x, v) }", w=random(2, seed=1))
    round_trip(model, {"x": random(2)}, {"x": random(2), "w": random(2, seed=2)})


def test_weights_of_an_old_file_are_folded():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { v = Neg(w) y = Mul(x, v) }", 8, w=random(2, seed=1))
    model.ir_version = 3
    written = round_trip(model, {"x": random(2)})
    assert [port.name for port in written.graph.input] == ["x"] and operators(written) == {"Mul": 1}


def test_the_file_does_not_grow():
    model = parse(
        """g (int64[n] ids) => (float[n, 200] y) {
            rows = Gather(tied, ids)
            half = Cast<to = 1>(narrow)
            ones = ConstantOfShape<value = float[1] {1}>(square)
            a = MatMul(rows, half)
            b = MatMul(a, ones)
            y = Gemm<transB = 1>(b, tied) }""",
        tied=random(200, 100),
        narrow=random(100, 100).astype(np.float16),
        square=[100, 100],
    )
    written = round_trip(model)
    assert written.ByteSize() < model.ByteSize() + 1000
    assert_same(*(run(m, ids=np.array([3, -1])) / 1e4 for m in (written, model)))


def test_outputs_that_are_inputs_constants_or_each_other():
    model = parse(
        "g (float[n] x) => (float[n] x, float[n] a, float[n] b, float[n] c, float[2] w, float[2] v) "
        "{ a = Identity(x) b = Relu(x) c = Identity(b) v = Neg(w) }",
        w=random(2),
    )
    assert round_trip(model, {"x": random(3)}).graph.output == model.graph.output


def test_names_metadata_and_shapes_are_there():
    model = parse(
        "g (float[batch, 7] x) => (float[batch, 5] y) { [first] hidden = MatMul(x, weight) [act] y = Relu(hidden) }",
        weight=random(7, 5),
    )
    model.producer_name, model.doc_string, model.model_version, model.graph.doc_string = "me", "about", 3, "inner"
    helper.set_model_props(model, {"labels": "猫,狗"})
    written = round_trip(model, {"x": random(3, 7)})
    model.graph.value_info.append(helper.make_tensor_value_info("hidden", onnx.TensorProto.FLOAT, ["batch", 5]))
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(random(7, 5), "weight"))
    assert onnx.printer.to_text(written) == onnx.printer.to_text(model)
    assert (written.graph.doc_string, written.graph.value_info) == ("inner", model.graph.value_info)


def test_slices_that_form_no_split_are_written_in_linear_time():
    def calls(count):
        x = Value(Type(INT64, (count + 1,)), name="x")
        windows = tuple(narrow(x, 0, start, 2) for start in range(count))
        writer = Writer(Graph((x,), windows), 17, write_node, ["x"])
        made = calls_made(list, map(writer.name, windows))
        assert [node.op_type for node in writer.nodes] == ["Slice"] * count
        return made

    assert calls(400) < 2.05 * calls(200)
