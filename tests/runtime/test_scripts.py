"""Control flow that runs without Python."""

import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tensmith
from tensmith.cli.main import app
from tensmith.runtime import call as layout
from tensmith.runtime import executor, script, segment
from tensmith.runtime.profiling import time_kernels
from tests.backends.cpu.harness import Bands
from tests.support import assert_same, calls_made, check, onnxruntime_outputs, parse, random, stopped_by_ctrl_c

YES, NO = np.array(True), np.array(False)
INT64 = np.iinfo(np.int64)


@pytest.fixture
def native(monkeypatch):
    """Python may run no step, and all memory starts as poison between bands that must stay so."""
    bands = Bands()
    monkeypatch.setattr(executor.Executor, "_step", lambda _, step, *rest: pytest.fail(f"Python ran {step}"))
    for module in (script, segment):
        monkeypatch.setattr(module, "aligned_bytes", bands.memory)
    yield
    bands.assert_intact()


def shuffling():
    """Carried values that swap places, pass through, repeat, and come from the counter, a constant and outside."""
    return parse(
        """g (int64 n, bool go, float[N] x, float[M] y) => (a, b, c, d, e, f, h, steps, counts, same) {
            a, b, c, d, e, f, h, steps, counts, same = Loop(n, go, x, y, x, y, n, fixed, x) <body = b (
                int64 i, bool on, float[?] p, float[?] q, float[N] r, float[?] s, int64 t, float[2] u, float[N] v
            ) => (bool on2, q2, p2, r2, p3, i2, other2, x2, total, t2, r3) {
                on2 = Identity(on) q2 = Identity(q) p2 = Add(p, one) r2 = Identity(r) p3 = Identity(p) i2 = Identity(i)
                other2 = Identity(other) x2 = Identity(x) t2 = Identity(t) r3 = Identity(v)
                sum = ReduceSum<keepdims=0>(s) total = Add(sum, u) }>
        }""",
        one=np.float32(1),
        fixed=random(2),
        other=random(2, seed=1),
    )


def shuffling_feeds(n, x=3, y=5):
    return {"n": np.array(n), "go": YES, "x": random(x), "y": random(y, seed=2)}


def test_carried_values_swap_and_pass_through(native):
    cases = [(1,), (2,), (3,), (40, 17, 1), (5, 0, 2), (2,)]
    model = check(shuffling(), *(shuffling_feeds(*case) for case in cases))
    feeds = shuffling_feeds(2)
    arrays = [*feeds.values(), *model.run(feeds).values(), *model.run(feeds).values()]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
    for none in (shuffling_feeds(0), shuffling_feeds(-3), shuffling_feeds(4) | {"go": NO}):
        outputs = model.run(none)
        assert [y.shape for y in outputs.values()] == [(3,), (5,), (3,), (5,), (), (2,), (3,), (0, 2), (0,), (0, 0)]
        assert_same(outputs["b"], none["y"])
    given = {name: np.empty_like(y) for name, y in model.run(feeds).items()}
    for y, expected in zip(model.run(feeds, out=given).values(), onnxruntime_outputs(shuffling(), feeds), strict=True):
        assert_same(y, expected)


def collatz():
    """A condition and a branch on data, and as many stacked steps as those decide."""
    return parse(
        """g (int64[1] start) => (last, path) {
            go = Greater(start, one)
            last, path = Loop("", go, start) <body = b (int64 i, bool[1] c, int64[1] v) => (bool[1] d, w, seen) {
                rest = Mod(v, two) even = Equal(rest, zero) seen = Identity(v)
                w = If(even) <then_branch = t () => (r) { r = Div(v, two) },
                              else_branch = e () => (r) { m = Mul(v, three) r = Add(m, one) }>
                d = Greater(w, one) }>
        }""",
        **{name: [n] for n, name in enumerate(["zero", "one", "two", "three"])},
    )


def test_data_decides_the_branch_and_the_end(native):
    model = check(collatz(), *({"start": np.array([n])} for n in (2, 27, 7, 63_728_127)))
    assert model(np.array([1]))[1].shape == (0, 1)
    assert calls_made(model, np.array([63_728_127])) == calls_made(model, np.array([2]))


def test_a_carried_value_may_take_its_length_from_another_that_changes(native):
    model = parse(
        """g (int64 n, float[N] x, float[M] y) => (a, b) {
            a, b = Loop(n, "", x, y) <body = b (int64 i, bool c, float[?] p, float[?] q) => (bool d, twice, sums) {
                d = Identity(c) twice = Concat<axis=0>(p, p)
                total, sums = Scan(zero, p) <num_scan_inputs = 1, body = s (float h, float e) => (k, o) {
                    k = Add(h, e) o = Neg(k) }> }>
        }""",
        zero=np.float32(0),
    )
    check(model, *({"n": np.array(n), "x": random(3), "y": random(2)} for n in (1, 4)))


def test_nested_loops_and_scans(native):
    model = parse(
        """g (int64 n, float[T, 3] x) => (y, all) {
            y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[T, 3] v) => (bool d, w, top) {
                d = Identity(c)
                u, parts = Loop(i, "", v) <body = inner (int64 j, bool e, float[T, 3] a) => (bool f, z, part) {
                    f = Identity(e) s = Cast<to=1>(j) t = Add(a, s) z = Sin(t) part = ReduceMax<keepdims=0>(z) }>
                sum = ReduceSum<keepdims=0>(parts)
                top, w = Scan(zeros, u) <num_scan_inputs = 1, body = s (float[3] h, float[3] row) => (k, o) {
                    k = Add(h, row) p = Add(k, sum) o = Cos(p) }> }>
        }""",
        zeros=np.zeros(3, np.float32),
    )
    check(model, *({"n": np.array(n), "x": random(t, 3)} for n, t in [(1, 2), (6, 5), (3, 1)]), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float", "uint8", "double"])
def test_every_axis_and_direction_of_a_scan(native, dtype):
    ways = list(itertools.product(range(-3, 3), (0, 1)))
    scans = [
        f"""y{n} = Scan(x) <num_scan_inputs = 1, scan_input_axes = [{a}], scan_input_directions = [{back}],
            scan_output_axes = [{b}], scan_output_directions = [{forth}], body = s (p) => (q) {{ q = Identity(p) }}>"""
        for n, ((a, back), (b, forth)) in enumerate(itertools.product(ways[4:], ways[:8]))
    ]
    outputs = ", ".join(f"y{n}" for n in range(len(scans)))
    model = tensmith.compile(parse(f"g ({dtype}[A, B, C] x) => ({outputs}) {{ {' '.join(scans)} }}"), strict=True)
    for shape in [(2, 3, 5), (1, 7, 1), (3, 0, 2)]:
        x = random(*shape, dtype=model.inputs[0].dtype)
        for y, ((a, back), (b, forth)) in zip(model(x), itertools.product(ways[4:], ways[:8]), strict=True):
            steps = np.moveaxis(x, a, 0)[:: -1 if back != forth else 1]
            assert np.array_equal(y, np.moveaxis(steps, 0, b)) if len(steps) else y.shape == (0, 0, 0)


def decoder():
    """Appends a token in each step, and reads all of them."""
    return parse(
        """g (int64 n, int64[T] prompt) => (tokens) {
            tokens = Loop(n, "", prompt) <body = b (int64 i, bool c, int64[?] seen) => (bool d, longer) {
                d = Identity(c) e = Gather(table, seen) h = MatMul(e, mix) a = Tanh(h)
                mean = ReduceMean<axes=[0]>(a) logits = MatMul(mean, head) next = ArgMax<axis=1, keepdims=0>(logits)
                longer = Concat<axis=0>(seen, next) }>
        }""",
        table=random(31, 16),
        mix=random(16, 16),
        head=random(16, 31),
    )


def test_a_carried_value_grows(native):
    model = check(decoder(), *({"n": np.array(n), "prompt": np.array([3, 9])} for n in (1, 20, 0)))
    assert calls_made(model, np.array(2000), np.array([5])) < 4000  # Its memory doubles, from nothing.
    assert calls_made(model, np.array(2000), np.array([5])) < 200


def test_a_body_slices_by_its_counter_up_to_extreme_bounds(native):
    model = parse(
        """g (int64 n, float[T, 4] x, int64[1] far, int64[1] stride) => (sums) {
            sums = Loop(n, "") <body = b (int64 i, bool c) => (bool d, sum) {
                d = Identity(c) at = Unsqueeze(i, zero) rest = Slice(x, at, far, zero, stride)
                sum = ReduceSum<keepdims=0>(rest, zero) }>
        }""",
        zero=[0],
    )
    x, compiled = random(7, 4), tensmith.compile(model, strict=True)
    for far, stride in [(INT64.max, 1), (INT64.min, -1), (-2, 2), (INT64.min + 1, -3), (5, 1), (INT64.max, 2**40)]:
        expected = np.stack([x[i:far:stride].sum(axis=0) for i in range(9)])
        assert_same(compiled(np.array(9), x, np.array([far]), np.array([stride])), expected)


def test_sizes_too_large_for_the_interpreter_are_left_to_python():
    model = parse(
        """g (bool c, float[N] x, int64[1] a, int64[1] b, int64[1] s) => (y, z) {
            y, z = If(c) <then_branch = t () => (r, k) { r = Slice(x, a, b, zero, s) k = Identity(x) },
                          else_branch = e () => (r, k) { r = Neg(x) k = Neg(r) }> }""",
        zero=[0],
    )
    x, compiled = random(5), tensmith.compile(model)
    for a, b, s in itertools.product([INT64.min + 5, 1, INT64.max], [INT64.min, INT64.max], [INT64.min, INT64.max]):
        y, z = compiled(YES, x, *(np.array([n]) for n in (a, b, s)))
        assert_same(y, x[max(a, 0) : b : s])  # ONNX clamps a start before the front to 0.
        assert not np.shares_memory(z, x)


def branches():
    return parse(
        """g (bool c, float[N] x, float[M] w, int64[1] i) => (y) {
            y = If(c) <then_branch = t () => (r) { [product] p = MatMul(x, w) r = Add(x, p) },
                       else_branch = e () => (r) { s = Add(x, w) [first] f = Gather(s, zero) t = Softmax(s)
                                                   [second] g = Gather(t, i) r = Add(f, g) }> }""",
        zero=[0],
    )


def test_guards_and_checks_count_only_in_the_branch_that_is_taken():
    def feeds(c, n, m, i):
        return {"c": c, "x": random(n), "w": random(m, seed=1), "i": np.array([i])}

    valid = [feeds(YES, 3, 3, 99), feeds(NO, 3, 3, 2), feeds(NO, 3, 1, 0), feeds(NO, 1, 4, -4)]
    model = check(branches(), *valid)
    for wrong, message in [
        (feeds(YES, 3, 1, 0), '"product".* 3 and 1'),
        (feeds(NO, 3, 3, 3), '"second": index 3 '),
        (feeds(NO, 0, 0, 0), '"first"'),
    ]:
        with pytest.raises(tensmith.InputError, match=message):
            model.run(wrong)
    for each in valid:
        assert_same(model.run(each)["y"], onnxruntime_outputs(branches(), each)[0])


def test_a_scan_output_may_not_change_its_shape_nor_a_condition_be_several():
    model = tensmith.compile(
        parse(
            """g (int64 n, bool[K] go, float[9] x) => (y) {
                y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, r) {
                    d = Identity(c) end = Unsqueeze(i, zero) r = Slice(x, zero, end) }> }""",
            zero=[0],
        )
    )
    assert model(np.array(1), np.array([True]), random(9)).shape == (1, 0)
    with pytest.raises(tensmith.InputError, match=r"shape \(0,\) in one step and \(1,\)"):
        model(np.array(2), np.array([True]), random(9))
    assert calls_made(pytest.raises, tensmith.InputError, model, np.array(10_000), np.array([True]), random(9)) < 10_000
    with pytest.raises(tensmith.InputError, match="condition must be one element"):
        model(np.array(1), np.array([True, True]), random(9))


def test_scripts_run_around_and_inside_what_python_runs():
    model = parse(
        """g (int64 n, float[N] x) => (y) {
            where = NonZero(x) empty = SequenceEmpty() f = Cast<to=1>(where)
            all = Loop(n, "", empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
                v = Loop(i, "", f) <body = inner (int64 j, bool e, a) => (bool g, z) { g = Identity(e) z = Cos(a) }>
                t = SequenceInsert(s, v) d = Identity(c) }>
            y = ConcatFromSequence<axis=0>(all) }"""
    )
    check(model, *({"n": np.array(n), "x": random(9, dtype=bool).astype("f")} for n in (1, 5)), strict=False)


def products():
    return parse(
        """g (int64 n, float[N, N] x, int64[1] i) => (y) {
            y = Loop(n, "", x) <body = b (int64 k, bool c, float[N, N] v) => (bool d, w) {
                d = Identity(c) p = MatMul(v, x) [pick] g = Gather(p, i) s = Add(p, g) w = Softmax(s) }> }"""
    )


@pytest.mark.parametrize("piece", [segment.PIECE_WORK, 100_000])
def test_large_bodies_are_shared_among_threads_and_cut_into_pieces(native, monkeypatch, piece):
    monkeypatch.setattr(segment, "PIECE_WORK", piece)
    model = check(products(), {"n": np.array(3), "x": random(211, 211), "i": np.array([5])}, threads=3)
    with pytest.raises(tensmith.InputError, match='"pick": index 211 '):
        model(np.array(3), random(211, 211), np.array([211]))


@pytest.mark.parametrize("body", ["w = Cos(v)", "w = Identity(v)"])
def test_ctrl_c_stops_an_endless_loop_and_the_model_lives_on(body):
    text = f"""g (int64 n, float[3] x) => (y) {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] v) => (bool d, w) {{ d = Identity(c) {body} }}> }}"""
    model = tensmith.compile(parse(text))
    with stopped_by_ctrl_c(0.05):
        model(np.array(INT64.max), random(3))
    feeds = {"n": np.array(3), "x": random(3)}
    assert_same(model.run(feeds)["y"], onnxruntime_outputs(parse(text), feeds)[0])


def test_threads_built_files_and_pickles_give_the_same_answers(native, tmp_path):
    model = tensmith.compile(shuffling())
    model.save(tmp_path / "m.tsm")
    cases = [shuffling_feeds(100 + n, n, 9 - n) for n in range(8)]
    expected = [model.run(feeds) for feeds in cases]
    for each in (model, tensmith.load(tmp_path / "m.tsm"), pickle.loads(pickle.dumps(model))):
        with ThreadPoolExecutor(4) as pool:
            for found, wanted in zip(pool.map(each.run, cases * 20), expected * 20, strict=True):
                assert all(map(np.array_equal, found.values(), wanted.values()))


def test_memory_does_not_grow_with_steps_or_calls():
    model = tensmith.compile(shuffling())
    feeds = shuffling_feeds(50, 0, 10_000)
    model.run(feeds)
    tracemalloc.start()
    try:
        for _ in range(50):
            model.run(feeds)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


def test_a_memory_limit_holds_inside_a_loop():
    feeds = {"n": np.array(2), "x": random(20, 20), "i": np.array([5])}
    model = check(products(), feeds, memory_limit=1_000_000)
    with pytest.raises(tensmith.InputError, match="inside a branch or a loop"):
        model.run(feeds | {"x": random(400, 400)})


def test_profile_and_inspect_look_inside_loops(tmp_path):
    model = tensmith.compile(products())
    once, five = (
        time_kernels(model, {"n": np.array(n), "x": random(20, 20), "i": np.array([5])}, repeats=1) for n in (1, 5)
    )
    assert once and [5 * kernel.flops for kernel in once] == [kernel.flops for kernel in five]
    onnx.save(collatz(), path := tmp_path / "m.onnx")
    lines = CliRunner().invoke(app, ["inspect", str(path), "--stage", "program"]).output.splitlines()
    assert "Loop, native" in lines and "    If, native" in lines


def tangle(seed):
    """Nested control flow on vectors of changing lengths. Outputs are picked from all that is in scope."""
    chance, names = np.random.default_rng(seed), (f"v{n}" for n in itertools.count())

    def block(known, count, depth):
        """Nodes, and `count` outputs."""
        known, lines = list(known), []

        def pick():
            return known[min(chance.integers(len(known) + 2), len(known) - 1)]

        for kind in chance.choice(["Neg", "Concat", "If", "Loop", "Scan"][: 5 if depth else 2], 2 if depth < 2 else 3):
            a, b, c, d, p, q, i, on = itertools.islice(names, 8)
            lines.append(f"{c} = ReduceSum<keepdims=0>({pick()}) {d} = Mod({c}, three)")
            if kind == "Neg":
                lines.append(f"{a} = Neg({pick()}) {b} = Add({pick()}, {d})")
            elif kind == "Concat":
                lines.append(f"{a} = Concat<axis=0>({pick()}, {pick()}) {b} = Slice({a}, start, end)")
            elif kind == "If":
                (x, xs), (y, ys) = (block(known, 2, depth - 1) for _ in range(2))
                lines.append(f"{p} = Cast<to=9>({d}) {a}, {b} = If({p})")
                lines.append(f"<then_branch = t () => ({', '.join(xs)}) {{ {x} }},")
                lines.append(f" else_branch = e () => ({', '.join(ys)}) {{ {y} }}>")
            else:
                text, (x, y, z) = block([*known, p, q], 3, depth - 1)
                text += f" {z}_ = ReduceSum<keepdims=0>({z}) {i}_ = Add({z}_, {i})"
                state, given = f"int64[?] {p}, int64[?] {q}", f"{pick()}, {pick()}"
                if kind == "Loop":
                    ports = f"(int64 {i}, bool {on}, {state}) => ({on}_, {x}, {y}, {i}_)"
                    head, text = f'Loop({d}, "", {given}) <', f"{text} {on}_ = Identity({on})"
                else:
                    ports = f"({state}, int64 {i}) => ({x}, {y}, {i}_)"
                    head = f"Scan({given}, {on}) <num_scan_inputs = 1,"
                    lines.append(f"{on} = Slice({pick()}, start, end)")
                lines.append(f"{a}, {b}, {a}_ = {head} body = b {ports} {{ {text} }}>")
                known.append(f"{a}_")
            known += [a, b]
        outputs = list(itertools.islice(names, count))
        return " ".join([*lines, *(f"{y} = Identity({pick()})" for y in outputs)]), outputs

    text, outputs = block(["x", "y"], 5, 2)
    return parse(f"g (int64[N] x, int64[M] y) => ({', '.join(outputs)}) {{ {text} }}", three=3, start=[1], end=[4])


@pytest.mark.parametrize("seed", [0, 4, 6, 31])
def test_tangled_control_flow_agrees_with_python_and_frees_every_block(seed):
    model = tensmith.compile(tangle(seed), strict=True)
    for n, m in itertools.product([4, 1, 0], [2, 3, 0]):
        x, y = random(n, dtype=np.int64, seed=m), random(m, dtype=np.int64, seed=n)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(executor.Executor, "_step", lambda _, step, *rest: pytest.fail(f"Python ran {step}"))
            found = model(x, y)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(script.LoadedScript, "run", lambda *_: False)
            for actual, expected in zip(found, model(x, y), strict=True):
                assert_same(actual, expected)
    kept = [memory for each in model._executors for loaded in each.scripts.values() for memory in loaded._idle]
    assert kept and not any(block[layout.REFERENCES] for memory in kept for block in memory.blocks.values())
