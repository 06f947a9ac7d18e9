import numpy as np
import pytest

import tensmith
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import load_source
from tests.support import assert_same, check, parse, random

YES, NO = np.array(True), np.array(False)


def operators(model):
    return [node.op for node in import_graph(load_source(model)).nodes]


def test_if_reads_outer_values_through_two_levels():
    model = parse(
        """g (bool a, bool b, float[N, 3] x) => (float[?, 3] y) {
            h = Relu(x)
            z = If(a) <
                then_branch = t () => (float[?, 3] r) { r = If(b) <
                    then_branch = tt () => (float[?, 3] s) { s = Concat <axis = 0> (h, x) },
                    else_branch = te () => (float[?, 3] s) { s = Identity(h) }> },
                else_branch = e () => (float[?, 3] r) { r = MatMul(h, w) }>
            y = Add(z, z)
        }""",
        w=random(3, 3),
    )
    check(model, *({"a": a, "b": b, "x": random(n, 3)} for a in (YES, NO) for b in (YES, NO) for n in (0, 5)))


def test_if_on_a_constant_is_inlined():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            y = If(no) <then_branch = t () => (float[2] r) { r = Neg(x) },
                        else_branch = e () => (float[2] r) { r = Relu(x) }>
        }""",
        no=NO,
    )
    assert operators(model) == ["Relu"]


SQUEEZE_IF_ONE = """
    s = Shape <start = 1> ({0})
    c = Equal(s, one)
    y = If(c) <then_branch = t () => (float r) {{ r = Squeeze({0}, one) }},
               else_branch = e () => (float r) {{ r = Identity({0}) }}>
""".replace("float r", "r")


def test_if_on_a_size_gives_either_rank():
    model = parse(f"g (float[N, M] x) => (z) {{ {SQUEEZE_IF_ONE.format('x')} z = Neg(y) }}", one=[1])
    assert "If" not in operators(model)
    check(model, {"x": random(3, 1)}, {"x": random(3, 2)}, {"x": random(4, 1)})


def test_if_on_a_size_that_depends_on_values_gives_either_rank():
    model = parse(f"g (bool[N] x) => (y) {{ h = NonZero(x) {SQUEEZE_IF_ONE.format('h')} }}", one=[1])
    check(model, *({"x": np.arange(4) < count} for count in (1, 3, 0, 1)), strict=False)


def test_a_guess_at_a_branch_that_makes_the_model_invalid_is_reversed():
    text = f"g (float[N, M] x) => (z) {{ {SQUEEZE_IF_ONE.format('x')} z = Transpose <perm = [1, 0]> (y) }}"
    compiled = tensmith.compile(parse(text, one=[1]))
    assert_same(compiled(random(3, 2)), random(3, 2).T)


def test_a_branch_that_does_not_fit_raises_only_when_taken():
    compiled = tensmith.compile(
        parse(
            """g (bool c, float[2, 3] x) => (y) {
                z = If(c) <then_branch = t () => (r) { r = Relu(x) }, else_branch = e () => (r) { r = MatMul(x, x) }>
                y = Neg(z)
            }"""
        )
    )
    with pytest.raises(tensmith.InputError, match="MatMul"):
        compiled(NO, random(2, 3))
    assert_same(compiled(YES, random(2, 3)), -np.maximum(random(2, 3), 0))


def test_loop_carries_a_growing_value_stacks_steps_and_stops_early():
    model = parse(
        """g (int64 most, bool go, float[N, 2] x) => (float[?, 2] y, float[?, 2] sums) {
            grown, sums = Loop(most, go, x) <body = b (int64 i, bool c, float[?, 2] v) => (bool d, w, float[2] s) {
                row = Gather(x, i)
                s = Add(row, row)
                last = Unsqueeze(s, zero)
                w = Concat <axis = 0> (v, last)
                d = Less(i, two)
            }>
            y = Neg(grown)
        }""",
        zero=[0],
        two=2,
    )
    runs = [(2, YES), (100, YES), (0, YES), (5, NO)]
    check(model, *({"most": np.array(most), "go": go, "x": random(3, 2)} for most, go in runs))


def test_loop_gathers_a_sequence_whose_elements_stay_native():
    model = parse(
        """g (int64 n, float[2, 3] x) => (y) {
            empty = SequenceEmpty()
            all = Loop(n, yes, empty) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
                f = Cast <to = 1> (i)
                v = Mul(x, f)
                t = SequenceInsert(s, v)
                d = Identity(c)
            }>
            joined = ConcatFromSequence <axis = 1> (all)
            y = Relu(joined)
        }""".replace("seq(float)", "seq(float[])"),
        yes=YES,
    )
    compiled = check(model, *({"n": np.array(n), "x": random(2, 3)} for n in (1, 4)), strict=False)
    assert "Relu" not in {fallback.op for fallback in compiled.fallbacks}


def test_scan_follows_its_axes_and_directions():
    model = parse(
        """g (float[N] start, float[N, T] a, float[T, N] b) => (last, steps) {
            last, steps = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
                scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
                body = s (float[N] h, float[N] p, float[N] q) => (float[N] k, float[N] r) {
                    m = Mul(h, p)
                    k = Add(m, q)
                    r = Sub(k, start)
                }>
        }"""
    )
    compiled = check(model, *({"start": random(3), "a": random(3, t), "b": random(t, 3)} for t in (1, 5)))
    with pytest.raises(tensmith.InputError, match="2 and 4|4 and 2"):  # noqa: RUF043
        compiled(random(3), random(3, 2), random(4, 3))


def test_opset_8_scan_has_a_batch_axis():
    model = parse(
        """g (float[2, 3] start, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] steps) {
            last, steps = Scan("", start, x) <num_scan_inputs = 1, directions = [1],
                body = s (float[3] h, float[3] p) => (float[3] k, float[3] r) { k = Add(h, p) r = Neg(k) }>
        }""",
        opset=8,
    )
    check(model, {"start": random(2, 3), "x": random(2, 4, 3)})


def test_an_index_out_of_range_in_a_body_names_the_node_and_leaves_the_model_usable():
    compiled = tensmith.compile(
        parse(
            """g (int64 n, float[3] x) => (y) {
                y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, r) { [pick] r = Gather(x, i) d = Identity(c) }>
            }"""
        )
    )
    with pytest.raises(tensmith.InputError, match=r'"pick".* 3 '):
        compiled(np.array(4), random(3))
    assert_same(compiled(np.array(3), random(3)), random(3))
