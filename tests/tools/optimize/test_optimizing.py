import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.cli.main import main
from tensmith.frontend.write import saving
from tensmith.ops.build import apply
from tensmith.rewrite import rule as rules
from tensmith.rewrite.rounding import EXACT
from tensmith.tools.measure.sessions import Sessions
from tensmith.tools.optimize import bisection, checking
from tests.support import assert_same, onnxruntime_outputs, parse, random
from tests.tools.measure import crashes


def first_token():
    """A layer of which only one row is used."""
    return parse(
        """g (float[n, t, 32] x) => (float[n, 48] y) {
            scaled = Mul(x, half)
            p = MatMul(scaled, w)
            r = Tanh(p)
            y = Gather<axis = 1>(r, zero) }""",
        half=np.float32(0.5),
        w=random(32, 48) / 6,
        zero=0,
    )


@pytest.fixture
def add_rule(monkeypatch):
    def add(name, pattern, function):
        function.__name__ = name
        monkeypatch.setitem(rules.RULES, name, None)
        rules.rule(pattern, rounding=EXACT, examples=[], always=True)(function)

    return add


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `tensmith optimize` in a folder that holds in.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(first_token(), "in.onnx")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["optimize", *line.split(), "--seconds", "0.01"])
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_result_is_cheaper_and_the_same_at_any_shape():
    model = first_token()
    before = model.SerializeToString()
    result = tensmith.optimize(model, seconds=0.01)
    report = result.report
    assert model.SerializeToString() == before
    assert report.after.flops * 100 < report.before.flops and report.after.milliseconds > 0
    assert report.fired and report.check.status == "passed" and len(report.check.shapes) > 2
    for shape in [(1, 1, 32), (5, 17, 32), (0, 3, 32)]:
        assert_same(*(onnxruntime_outputs(m, {"x": random(*shape)})[0] for m in (result.model, model)))


def test_the_budget_bounds_the_search_and_the_result_is_deterministic():
    def optimized(budget):
        return tensmith.optimize(first_token(), budget=budget, seconds=0)

    assert [optimized(budget).report.candidates for budget in (0, 1)] == [0, 1]
    assert optimized(None).model == optimized(None).model


def test_a_wrong_rule_is_named_and_not_the_one_that_led_to_it(add_rule):
    def quotient(m, x):
        x = apply("Max", apply("Min", x, 20.0), -20.0)  # Or both parts would overflow.
        return apply("Div", apply("Sinh", x), apply("Cosh", x))

    add_rule("sound", "Tanh(x)", quotient)
    add_rule("wrong", "Sinh(x)", lambda m, x: x)
    with pytest.raises(tensmith.CheckError, match='the rule "wrong" changes'):
        tensmith.optimize(first_token(), seconds=0)
    assert "sound" in tensmith.optimize(first_token(), disable=["wrong"], seconds=0).report.fired


def test_a_rule_that_is_wrong_only_on_hostile_inputs_is_caught(add_rule):
    add_rule("overflowing", "Tanh(x)", lambda m, x: apply("Div", apply("Sinh", x), apply("Cosh", x)))
    with pytest.raises(tensmith.CheckError, match=r'"overflowing"(.|\n)*large common offset.*not finite'):
        tensmith.optimize(first_token(), seconds=0)
    assert "overflowing" in tensmith.optimize(first_token(), hostile=False, seconds=0).report.fired


def test_plain_arithmetic_keeps_the_search_to_exact_rules(command, monkeypatch):
    asked, search = [], bisection.superoptimize
    monkeypatch.setattr(bisection, "superoptimize", lambda g, s, **k: asked.append(s.exact) or search(g, s, **k))
    assert [command(f"in.onnx -o out.onnx --arithmetic {way}")[0] for way in ("plain", "fast", "slow")] == [0, 0, 2]
    assert asked == [True, False]


def test_a_rule_that_is_wrong_only_at_another_shape_is_caught(add_rule):
    model = parse("g (float[n, 3] x) => (float[n, 3] y) { m = ReduceMean<axes = [0]>(x) y = Add(x, m) }")
    add_rule("one_sample", "Add(x, ReduceMean(y))", lambda m, x, y: apply("Add", x, y))
    with pytest.raises(tensmith.CheckError, match=r'"one_sample"(.|\n)*"x" \(2, 3\)'):
        tensmith.optimize(model, seconds=0)


def test_a_rule_whose_result_the_opset_lacks_is_declined(add_rule):
    add_rule("newer", "Greater(x, y)", lambda m, x, y: apply("Not", apply("LessOrEqual", x, y)))
    model = parse("g (float[n] x, float[n] z) => (bool[n] y) { y = Greater(x, z) }", 11)
    result = tensmith.optimize(model, seconds=0)
    assert "opset 11 has no LessOrEqual" in next(iter(result.report.declined["newer"]))
    assert [node.op_type for node in result.model.graph.node] == ["Greater"]


def test_a_model_that_cannot_be_written_back_is_returned_as_it_is():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 6)
    result = tensmith.optimize(model, seconds=0)
    assert result.model == model and "unchanged" in result.report.notes[0]


def test_inputs_that_the_original_rejects():
    model = parse("g (float[n] x) => (float[7, ?] y) { y = Reshape(x, shape) }", shape=[7, -1])
    assert tensmith.optimize(model, seconds=0).report.check.status == "unchecked"
    assert tensmith.optimize(model, inputs={"x": random(14)}, seconds=0).report.check.status == "passed"
    with pytest.raises(tensmith.InputError, match="does not run on these inputs"):
        tensmith.optimize(model, inputs={"x": random(15)}, seconds=0)


@pytest.mark.parametrize(("size", "status"), [(5, "passed"), (100_000, "unchecked")])
def test_an_original_that_crashes_onnxruntime(monkeypatch, size, status):
    monkeypatch.setattr(Sessions, "run", crashes.die)
    monkeypatch.setattr(Sessions, "seconds", crashes.die)
    model = parse(f"g (float[{size}] x) => (float[{size}] y) {{ n = Neg(x) m = Neg(n) y = Relu(m) }}")
    report = tensmith.optimize(model, inputs={"x": random(size)}, seconds=0.01).report
    assert report.check.status == status and crashes.KILLED in report.check.note
    assert report.after.nodes == 1 and report.after.milliseconds is None


def test_a_rule_whose_result_crashes_onnxruntime_is_declined(add_rule, monkeypatch):
    monkeypatch.setattr(Sessions, "load", crashes.die_loading_sinh)
    add_rule("sound", "Tanh(x)", lambda m, x: apply("Div", apply("Sinh", x), apply("Cosh", x)))
    result = tensmith.optimize(parse("g (float[2] x) => (float[2] y) { y = Tanh(x) }"), seconds=0)
    assert "sound" in result.report.declined and [node.op_type for node in result.model.graph.node] == ["Tanh"]


def test_an_output_that_is_only_rounding_error_still_shows_a_wrong_rule(add_rule):
    add_rule("wrong", "Sub(x, y)", lambda m, x, y: apply("Add", x, apply("Mul", y, -0.99)))
    model = parse("g (float[50] x) => (float[1] y) { m = ReduceMean(x) c = Sub(x, m) y = ReduceSum(c) }")
    with pytest.raises(tensmith.CheckError, match='"wrong"'):
        tensmith.optimize(model, seconds=0)


def test_a_short_table_is_checked_with_smaller_indices():
    model = parse("g (int64[n] ids) => (float[n, 3] y) { y = Gather(table, ids) }", table=random(2, 3))
    assert tensmith.optimize(model, seconds=0).report.check.status == "passed"


def test_an_output_that_rounding_alone_moves_gets_more_room(add_rule):
    add_rule(
        "respelled", "Sigmoid(x)", lambda m, x: apply("Reciprocal", apply("Add", apply("Exp", apply("Neg", x)), 1))
    )
    feeds = {"x": random(500)}
    model = parse(
        "g (float[n] x) => (float[n] y) { s = Sigmoid(x) t = Add(x, step) u = Sigmoid(t) y = Sub(u, s) }",
        step=np.float32(1e-4),
    )
    assert "unstable" in tensmith.optimize(model, inputs=feeds, seconds=0).report.check.note
    with pytest.raises(tensmith.CheckError, match="respelled"):
        tensmith.optimize(model, inputs=feeds, tolerance=1e-6, seconds=0)


def test_nan_and_random_outputs_do_not_fail_the_check():
    model = parse(
        "g (float[9] x) => (float[9] y, float[9] z) "
        "{ y = Log(x) a = RandomNormalLike(x) b = RandomNormalLike(x) z = Sub(a, b) }"
    )
    result = tensmith.optimize(model, seconds=0)
    assert result.report.check.status == "passed"
    assert [node.op_type for node in result.model.graph.node].count("RandomNormalLike") == 2


def calling(*bodies):
    """A model that is one call of the function f0. Each body is that of the next function, from `a` to `b`."""
    opsets = 'opset_import: ["": 17, "own": 1]'
    functions = (f'<domain: "own", {opsets}> f{n} (a) => (b) {{ {body} }}' for n, body in enumerate(bodies))
    graph = f"<ir_version: 8, {opsets}> g (float[2] x) => (float[2] y) {{ y = own.f0(x) }}"
    return onnx.parser.parse_model("\n".join([graph, *functions]))


def test_random_numbers_from_a_function_do_not_fail_the_check():
    model = calling("b = own.f1(a)", "r = RandomNormalLike(a) b = Add(r, a)")
    assert tensmith.optimize(model, seconds=0).report.check.status == "passed"


def test_functions_that_never_end_are_refused_before_they_are_inlined():
    with pytest.raises(tensmith.ModelError, match="calls itself"):
        tensmith.optimize(calling("b = own.f0(a)"))
    doubling = (f"c = own.f{n + 1}(a) b = own.f{n + 1}(c)" for n in range(21))
    with pytest.raises(tensmith.UnsupportedError, match="once its functions are inlined"):
        tensmith.optimize(calling(*doubling, "b = Neg(a)"))


def test_metadata_that_is_not_utf8_is_carried_over_as_far_as_it_can_be_read():
    model = first_token()
    model.producer_name = "cafX"
    result = tensmith.optimize(model.SerializeToString().replace(b"cafX", b"caf\xe9"), seconds=0)
    assert result.model.producer_name == "caf\ufffd" and result.report.fired


@pytest.mark.parametrize("name", [b"given", b"inner", b"label"])
def test_a_model_with_a_name_that_is_not_utf8_is_returned_as_it_is(name):
    model = parse("g (float[n] given) => (float[n] y) { [label] inner = Neg(given) y = Neg(inner) }")
    data = model.SerializeToString().replace(name, name[:-1] + b"\xe9")
    assert "not UTF-8" in tensmith.optimize(data, seconds=0).report.notes[0]
    assert tensmith.verify(data).status != "failed"


def test_a_cast_to_no_type_leaves_the_model_unchecked():
    model = parse("g (float[2] x) => (float[2] y) { y = Cast<to = 0>(x) }")
    assert tensmith.optimize(model, seconds=0).report.check.status == "unchecked"


def test_complex_outputs_agree_where_both_are_nan():
    both = {"y": np.array([complex(np.nan, np.nan), 1j], np.complex64)}
    assert checking.compare_outputs(both, both, equal_nan=True).ok


def test_large_weights_go_into_a_second_file_and_leave_the_earlier_one_whole(tmp_path, monkeypatch):
    onnx.save(first_token(), tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    for module in (saving, checking):
        monkeypatch.setattr(module, "INLINE_LIMIT", 2000)
    result = tensmith.optimize(tmp_path / "in.onnx", seconds=0)
    result.save(tmp_path / "out.onnx")
    earlier = (tmp_path / "out.onnx").read_bytes()
    other = parse("g (float[n, 40] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=random(40, 40))
    replace(result, model=other).save(tmp_path / "out.onnx")
    (tmp_path / "out.onnx").write_bytes(earlier)  # As if that had been interrupted before its last step.
    feeds = {"x": random(2, 3, 32)}
    assert len(earlier) < 2000
    assert_same(*(onnxruntime_outputs(m, feeds)[0] for m in (onnx.load(tmp_path / "out.onnx"), first_token())))


@pytest.mark.parametrize("options", [{"budget": -1}, {"disable": ["no_such_rule"]}, {"example_inputs": (1,)}])
def test_bad_options(options):
    with pytest.raises(tensmith.InputError):
        tensmith.optimize(first_token(), **options)


def test_the_command_writes_and_reports(command):
    status, out, _ = command("in.onnx -o 结果.onnx")
    assert status == 0 and all(word in out for word in ("fired", "nodes", "FLOPs", "bytes", "ms", "Agrees"))
    onnx.checker.check_model("结果.onnx", full_check=True)
    report = json.loads(command("in.onnx -o in.onnx --json --budget 50 --shape x=2,9,32")[1])
    assert report["shapes"] == {"x": [2, 9, 32]} and report["after"]["flops"] < report["before"]["flops"]


def test_a_failed_check_writes_nothing(command, add_rule, tmp_path):
    add_rule("wrong", "Tanh(x)", lambda m, x: x)
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    status, _, error = command("in.onnx -o out.onnx")
    assert status == 1 and '"wrong"' in error and (tmp_path / "out.onnx").read_bytes() == b"earlier"


def test_an_interrupted_run_leaves_the_files_whole(command, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("os.fsync", interrupt)
    assert command("in.onnx -o out.onnx")[0] != 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_folder_is_refused(command):
    status, _, error = command("in.onnx -o nowhere/out.onnx")
    assert status == 2 and "folder does not exist" in error
