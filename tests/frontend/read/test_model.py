import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.read.scope import Scope
from tensmith.frontend.source import load_source
from tests.support import assert_same, check, parse, random

HEADER = '<ir_version: 10, opset_import: ["": 18, "own": 1, "com.microsoft": 1]>'
FUNCTION = '<domain: "own", opset_import: ["": 18, "own": 1]>'


def read(model):
    return import_graph(load_source(model))


def test_nodes_may_come_in_any_order():
    model = parse("g (float[3] x) => (y) { y = Sub(b, a) b = Relu(a) a = Neg(x) }")
    assert_same(tensmith.compile(model)(random(3)), np.maximum(random(3), 0))


def test_functions_are_inlined_with_their_attributes_and_absent_inputs():
    model = onnx.parser.parse_model(
        f"""{HEADER} g (float[N] x) => (float[N] y, float[N] z) {{ y = own.Outer <slope = 0.5> (x) z = own.Outer(y) }}
        {FUNCTION} Outer <slope: float = 0.25> (x) => (y) {{ y = own.Inner <a: float = @slope> (x) }}
        {FUNCTION} Inner <a> (x, low) => (y) {{ h = LeakyRelu <alpha: float = @a> (x) y = Clip(h, low) }}"""
    )
    y, z = tensmith.compile(model, strict=True)(np.array([-8, 3], np.float32))
    assert (y.tolist(), z.tolist()) == ([-4, 3], [-1, 3])


def test_an_operator_that_onnx_defines_by_others_needs_no_fallback():
    model = parse("g (float[N, 5] x, int64[N] t) => (y) { y = SoftmaxCrossEntropyLoss(x, t) }")
    check(model, {"x": random(3, 5), "t": np.array([4, 0, 2])})


@pytest.mark.parametrize(
    "call",
    [
        "com.microsoft.Gelu(x)",
        "com.microsoft.BiasGelu(x, b)",
        "com.microsoft.QuickGelu(x)",
        "com.microsoft.FastGelu(x)",
        "com.microsoft.FastGelu(x, b)",
        "com.microsoft.SkipLayerNormalization(x, x, b)",
        "com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, x, b, b, b)",
        "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, b, b)",
        "SimplifiedLayerNormalization <epsilon = 0.1> (x, b)",
        "com.microsoft.QuickGelu <alpha = 1.0> (x)",
    ],
)
def test_onnx_runtimes_own_operators(call):
    model = onnx.parser.parse_model(f"{HEADER} g (float[2, 3, 8] x, float[8] b) => (float[2, 3, 8] y) {{ y = {call} }}")
    check(model, {"x": random(2, 3, 8), "b": random(8)})


def test_every_unknown_operator_is_listed_in_one_error_unless_nothing_needs_it():
    model = onnx.parser.parse_model(
        f"""{HEADER} g (float[2] x, bool c) => (y) {{
            a = own.First(x) b = own.First(a) unused = own.Idle(x)
            y = If(c) <then_branch = t () => (r) {{ r = Second(b) }}, else_branch = e () => (r) {{ r = own.F(b) }}> }}
        {FUNCTION} F (x) => (y) {{ y = Gelu(x) }}"""
    )
    with pytest.raises(tensmith.UnsupportedError) as caught:
        read(model)
    assert '"Gelu" in opset 18 (1 node), "Second" (1 node), "own.First" (2 nodes);' in str(caught.value)


def test_functions_that_recurse_or_explode_are_refused_quickly():
    main = f"{HEADER} g (float[2] x) => (y) {{ y = own.F0(x) }}"
    with pytest.raises(tensmith.ModelError, match="calls itself"):
        read(onnx.parser.parse_model(f"{main} {FUNCTION} F0 (x) => (y) {{ y = own.F0(x) }}"))
    doubling = (f"{FUNCTION} F{n} (x) => (y) {{ h = own.F{n + 1}(x) y = own.F{n + 1}(h) }}" for n in range(30))
    with pytest.raises(tensmith.UnsupportedError, match="more than 1,000,000 nodes"):
        read(onnx.parser.parse_model(f"{main} {' '.join(doubling)} {FUNCTION} F30 (x) => (y) {{ y = Neg(x) }}"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Neg(x) y = Relu(x)", "produced twice"),
        ("y = Add(x, absent)", 'nothing produces "absent"'),
        ("z = Neg(x)", 'nothing produces "y"'),
        ("y = Add(x)", "number of its inputs is 1"),
        ("y = Neg(x, x)", "at most 1"),
        ('y = Add("", x)', '"A" is missing'),
        ("y = Concat(x, x)", '"axis" is missing'),
        ('y = Softmax <axis = "last"> (x)', "must be of type INT, not STRING"),
        ("y = Relu <slope = 1.0> (x)", "slope"),
        ("y = Cast <to = 999> (x)", "999"),
        ("y = MaxPool <kernel_shape = [1], strides = [0]> (x)", "MaxPool"),
        ("y, i = TopK(x, x)", "TopK"),
        ("y = If(x) <then_branch = t () => (a, b) { a = Neg(x) b = Neg(x) }, else_branch = e () => () {}>", "outputs"),
    ],
)
def test_a_malformed_graph_is_a_model_error(nodes, message):
    with pytest.raises(tensmith.ModelError, match=message):
        read(parse(f"g (float[1, 2, 3] x) => (y) {{ {nodes} }}"))


def test_an_old_opset_is_converted_and_a_future_one_refused():
    text = "g (float[2, 3] x, float[2] b) => (float[2, 3] y) { y = Add <broadcast = 1, axis = 0> (x, b) }"
    assert_same(tensmith.compile(parse(text, 6))(random(2, 3), random(2)), random(2, 3) + random(2)[:, None])
    with pytest.raises(tensmith.UnsupportedError, match=r"opset 999.*upgrade onnx"):
        read(parse(text, 999))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6]])
def test_sparse_initializers(indices):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), (2, 3))
    model.graph.sparse_initializer.append(sparse)
    if indices == [1, 6]:
        with pytest.raises(tensmith.ModelError, match='sparse tensor "w" is damaged'):
            read(model)
    else:
        assert tensmith.compile(model)(np.zeros((2, 3), np.float32)).tolist() == [[0, 7, 0], [0, 0, 9]]


def test_an_input_of_unknown_rank_takes_any_rank():
    model = parse("g (float[] x) => (y) { h = Relu(x) y = Softmax(h) }", opset=11)
    check(model, {"x": random(2, 3, 4)}, {"x": random(1, 5)}, strict=False)


def test_a_symbol_that_nothing_uses_keeps_nothing_alive():
    model = parse("g (float[N, 2] x) => (y) { h = NonZero(x) y = Shape <end = 1> (h) }")
    assert read(model).nodes == ()


def test_a_repeated_node_is_read_once_but_a_random_one_each_time():
    graph = read(parse("g (float[N] x) => (y) { a = Unique(x) b = Unique(x) y = Add(a, b) }"))
    assert [node.op for node in graph.nodes] == ["Fallback", "Add"] and not graph.facts.checks
    model = parse("g (float[9] x) => (y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }")
    assert tensmith.compile(model)(random(9)).any()


def test_an_optional_output_that_nothing_reads_costs_no_fallback():
    model = parse("g (float[1, 2, 6] x) => (y) { y, unread = MaxPool <kernel_shape = [2]> (x) }")
    check(model, {"x": random(1, 2, 6)})


def test_sequences_and_optionals_with_known_contents_cost_no_fallback():
    model = parse(
        """g (float[N, 3] x) => (y, n, has) {
            parts = SplitToSequence <axis = 1, keepdims = 0> (x)
            fewer = SequenceErase(parts, zero)
            last = SequenceAt(parts, minus)
            wrapped = Optional(last)
            has = OptionalHasElement(wrapped)
            again = OptionalGetElement(wrapped)
            more = SequenceInsert(fewer, again, zero)
            n = SequenceLength(fewer)
            y = ConcatFromSequence <axis = -1, new_axis = 1> (more)
        }""",
        zero=0,
        minus=-1,
    )
    check(model, {"x": random(5, 3)})


def chain(length, meetings):
    """Adds the input `a` or `b` to a chain at the steps that `meetings` names."""
    steps = (
        f"h{n + 1} = Add(h{n}, {meetings[n]})" if n in meetings else f"h{n + 1} = Neg(h{n})" for n in range(length)
    )
    return parse(f"g (float[N] h0, float[M] a, float[K] b) => (h{length}) {{ {' '.join(steps)} }}")


def test_a_long_graph_whose_input_sizes_meet_early_is_not_read_twice(monkeypatch):
    seen, read_node = [], Scope._read_node
    monkeypatch.setattr(Scope, "_read_node", lambda *arguments: seen.append(1) or read_node(*arguments))
    graph = read(chain(80, {1: "a", 3: "b"}))
    assert len({value.shape for value in graph.inputs}) == 1 and len(seen) <= 90


def test_input_sizes_that_meet_early_and_late_are_all_checked():
    model = chain(40, {1: "a", 38: "b"})
    lengths = [(5, 5, 5), (5, 1, 5), (5, 5, 1), (1, 1, 3)]
    compiled = check(model, *({"h0": random(n), "a": random(m, seed=1), "b": random(k, seed=2)} for n, m, k in lengths))
    for wrong in (5, 4, 5), (5, 5, 4):
        with pytest.raises(tensmith.InputError, match="broadcast"):
            compiled(*map(random, wrong))


def test_a_note_of_another_tool_is_ignored():
    model = parse("g (float[2] x) => (y) { s = SequenceConstruct(x, x) y = ConcatFromSequence <axis = 0> (s) }")
    model.graph.node[1].attribute.append(helper.make_attribute("__note", 1))
    assert_same(tensmith.compile(model, strict=True)(random(2)), np.tile(random(2), 2))


def test_reading_imports_no_heavy_module_that_the_nodes_do_not_need(tmp_path):
    onnx.save(parse("g (float[N] x) => (y) { h = Relu(x) y = Unique(h) }"), tmp_path / "model.onnx")
    script = """
import sys
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
import_graph(load_source(sys.argv[1]))
assert not {"onnx.reference", "numpy.random"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)
