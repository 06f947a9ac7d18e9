"""Streams, against ONNX Runtime with the outputs fed back by hand."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache

import numpy as np
import pytest

import tensmith
from tensmith.compat import onnxruntime as face
from tensmith.runtime import segment
from tensmith.runtime.carrying import usual_pairs
from tensmith.runtime.program import Port
from tensmith.runtime.stopping import checkpoint
from tests.backends.cpu.harness import kinds
from tests.support import assert_same, needs_triton, onnxruntime_outputs, parse, random

WEIGHTS = {
    name: random(*shape, seed=len(name)) / 3
    for name, shape in {"table": (50, 24), "wq": (24, 48), "wkk": (24, 24), "wvvv": (24, 24), "head": (48, 50)}.items()
}
PROJECTIONS = "e = Gather(table, ids)  q = MatMul(e, wq)  k = MatMul(e, wkk)  v = MatMul(e, wvvv)"


def caches(prefix, length, kind="float"):
    return ", ".join(f'{kind}[batch, 2, {length}, 12] "{prefix}.0.{part}"' for part in ("key", "value"))


PAST, PRESENT = (
    ", ".join(f'"{prefix}.0.{part}"' for part in ("key", "value")) for prefix in ("past_key_values", "present")
)


def appending(dtype=np.float32):
    kind = "float" if dtype == np.float32 else "float16"
    text = f"""g (int64[batch, n] ids, {caches("past_key_values", "past", kind)})
        => (logits, {caches("present", "total", kind)}) {{
        {PROJECTIONS}  y, {PRESENT} = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, "", {PAST})
        logits = MatMul(y, head) }}"""
    return parse(text, opset=23, **{name: w.astype(dtype) for name, w in WEIGHTS.items()})


def grouped():
    text = f"""g (int64[batch, n] ids, int32[batch] last, int32 total, {caches("past_key_values", "past")})
        => (float[batch, n, 50] logits, {caches("present", "total")}) {{ {PROJECTIONS}
        y, {PRESENT} = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, {PAST}, last, total)
        logits = MatMul(y, head) }}"""
    model = parse(
        text.replace(", 12]", ", 16]"),
        **{n: random(*(d * 4 // 3 if d != 50 else d for d in w.shape), seed=len(n)) / 3 for n, w in WEIGHTS.items()},
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def ring():
    """A cache of a fixed size. The lookup comes after the write, so that a step can fail halfway."""
    text = """g (float[batch, n, 3] x, int64[batch] at, int64[1] pick, float[batch, 5, 3] cache) => (y, new_cache) {
        new_cache = TensorScatter<axis=1, mode="circular">(cache, x, at)  y = Gather<axis=1>(new_cache, pick) }"""
    return parse(text, opset=24)


@cache
def compiled(make, *arguments):
    return tensmith.compile(make(*arguments), strict=True, threads=3)


def tokens(batch, count, seed):
    return {"ids": np.random.default_rng(seed).integers(0, 50, (batch, count))}


class ByHand:
    def __init__(self, run, names, **state):
        self._run, self._names, self.state = run, names, state

    def run(self, feeds):
        first, *rest = self._run({**feeds, **self.state})
        self.state = dict(zip(self._names, rest, strict=True))
        return first


def by_hand(run, batch, width=12, dtype=np.float32):
    names = ["past_key_values.0.key", "past_key_values.0.value"]
    return ByHand(run, names, **dict.fromkeys(names, np.zeros((batch, 2, 0, width), dtype)))


@pytest.mark.parametrize(("batch", "dtype"), [(1, np.float32), (3, np.float32), (2, np.float16)])
def test_a_stream_gives_what_feeding_back_gives(batch, dtype):
    proto, model = appending(dtype), compiled(appending, dtype)
    stream, ours = model.stream(), by_hand(lambda feeds: model.run(feeds).values(), batch, dtype=dtype)
    theirs = by_hand(lambda feeds: onnxruntime_outputs(proto, feeds), batch, dtype=dtype)
    assert len(model._programs[0].main.caches) == 2 and "Cast" not in kinds(model)
    for step, count in enumerate([7, 1, 1, 55, 1, 2, 0, 70, 4, 1]):  # The room runs out twice.
        feeds = tokens(batch, count, step)
        (logits,) = stream.run(feeds).values()
        np.testing.assert_array_equal(logits, ours.run(feeds))
        if count:
            assert_same(logits, theirs.run(feeds), atol=1e-4 if dtype == np.float32 else 2e-2)


def test_a_step_allocates_nothing_like_its_cache():
    stream = compiled(appending, np.float32).stream()
    stream.run(tokens(1, 2100, 0))
    stream.run(tokens(1, 1, 0))
    tracemalloc.start()
    for step in range(300):
        stream.run(tokens(1, 1, step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2100 * 24 * 4 // 2


@pytest.mark.parametrize("lengths", [[6], [6, 3]])
def test_grouped_query_attention_with_padded_prompts(lengths):
    proto, stream, last = grouped(), compiled(grouped).stream(), np.array(lengths, np.int32) - 1
    theirs = by_hand(lambda feeds: onnxruntime_outputs(proto, feeds), len(lengths), 16)
    for step in range(70):
        feeds = tokens(len(lengths), 1 if step else 6, step) | {
            "last": last + step,
            "total": np.array(6 + step, np.int32),
        }
        real = slice(min(lengths))
        assert_same(stream.run(feeds)["logits"][:, real], theirs.run(feeds)[:, real], atol=1e-4)
    assert stream._state.in_place


def test_a_buffer_that_is_bound_to_an_input_and_its_output_is_changed_in_place():
    import onnxruntime

    results = []
    for package in onnxruntime, face:
        session, buffers = package.InferenceSession(grouped().SerializeToString()), np.zeros((2, 1, 2, 40, 16), "f")
        buffers[..., 30:, :] = 7  # Only a copy would clear this.
        for step in range(4):
            binding, total = session.io_binding(), 5 + step
            feeds = tokens(1, 1 if step else 5, step) | {
                "last": np.array([total - 1], "i"),
                "total": np.array(total, "i"),
            }
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            for part, buffer in zip(("key", "value"), map(package.OrtValue.ortvalue_from_numpy, buffers), strict=True):
                binding.bind_ortvalue_input(f"past_key_values.0.{part}", buffer)
                binding.bind_ortvalue_output(f"present.0.{part}", buffer)
            session.run_with_iobinding(binding)
        results.append((binding.copy_outputs_to_cpu()[0], buffers))
    for ours, theirs in zip(*results[::-1], strict=True):
        assert_same(ours, theirs, atol=1e-4)


def ring_step(step, pick=None):
    return {
        "x": random(2, 2, 3, seed=step),
        "at": np.array([step, 2 * step]),
        "pick": np.array([step % 5 if pick is None else pick]),
    }


def test_a_scatter_in_place_is_undone_when_its_step_fails():
    proto, first = ring(), random(2, 5, 3)
    stream, theirs = (
        compiled(ring).stream(initial={"cache": first}),
        ByHand(lambda feeds: onnxruntime_outputs(proto, feeds), ["cache"], cache=first.copy()),
    )
    for step in range(9):
        with pytest.raises(tensmith.InputError, match="out of range"):
            stream.run(ring_step(step + 2, pick=5))
        np.testing.assert_array_equal(
            (stream.copy() if step % 2 else stream).run(ring_step(step))["y"], theirs.run(ring_step(step))
        )
        if step % 2:
            stream.run(ring_step(step))
        np.testing.assert_array_equal(stream._state.contents()["cache"], theirs.state["cache"])
    assert stream._state.in_place
    np.testing.assert_array_equal(first, random(2, 5, 3))


@pytest.mark.parametrize("pieces", range(4))
def test_an_interrupted_step_leaves_no_trace(pieces, monkeypatch):
    model = compiled(appending, np.float32)
    stream, untouched = model.stream(), model.stream()
    for each in stream, untouched:
        each.run(tokens(1, 60, 0))
    monkeypatch.setattr(segment, "PIECE_WORK", 1000)
    remaining = iter(range(pieces, -1, -1))

    def interrupt():
        if not next(remaining):
            raise KeyboardInterrupt

    token = checkpoint.set(interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.run(tokens(1, 30, 1))
    checkpoint.reset(token)
    for bad in {"ids": np.array([[50]])}, tokens(2, 1, 0), {"ids": np.array([1])}, {}:
        with pytest.raises(tensmith.InputError):
            stream.run(bad)
    np.testing.assert_array_equal(*(each.run(tokens(1, 1, 2))["logits"] for each in (stream, untouched)))


def test_copies_and_threads_are_independent_and_reset_starts_again():
    stream = compiled(appending, np.float32).stream()
    opening = stream.run(tokens(1, 9, 0))["logits"]

    def go_on(other, seed):
        return [other.run(tokens(1, 1, 100 * seed + step))["logits"] for step in range(80)]

    alone = [go_on(stream.copy(), seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(go_on, [stream.copy(), deepcopy(stream), stream], range(3))), alone)
    stream.reset()
    np.testing.assert_array_equal(stream.run(tokens(1, 9, 0))["logits"], opening)
    stream.reset()
    assert stream.run(tokens(4, 2, 0))["logits"].shape == (4, 2, 50)


@pytest.mark.parametrize(
    "how", [{"memory_limit": "9MB"}, pytest.param({"device": "triton-interpreter"}, marks=needs_triton)], ids=str
)
def test_streams_of_built_files_pickles_and_other_ways_to_run(tmp_path, how):
    model = compiled(appending, np.float32)
    model.save(tmp_path / "m.tsm")
    in_place = [tensmith.load(tmp_path / "m.tsm").stream(), pickle.loads(pickle.dumps(model)).stream()]
    others = [tensmith.compile(appending(), **how).stream()]
    stream = model.stream()
    for step in range(3):
        expected = stream.run(tokens(2, 3 - step, step))["logits"]
        for other in in_place + others:
            assert_same(other.run(tokens(2, 3 - step, step))["logits"], expected)
    assert all(each._state.in_place for each in in_place)


def test_a_caller_may_carry_only_some_of_the_caches():
    model, feeds = compiled(appending, np.float32), tokens(1, 2, 0)
    stream, empty = model.stream({"present.0.key": "past_key_values.0.key"}), np.zeros((1, 2, 0, 12), "f")
    first = stream.run(feeds | {"past_key_values.0.value": empty})
    second, whole = stream.run(feeds | {"past_key_values.0.value": first["present.0.value"]}), model.stream()
    np.testing.assert_array_equal(second["logits"], [whole.run(feeds) for _ in range(2)][1]["logits"])


def test_a_recurrent_state_and_a_fixed_input():
    text = """g (float[?, 3] x, float[2, ?, 3] state, int64 rate) => (y, float[2, ?, 3] stateN) {
        high = Greater(rate, limit)
        stateN = If(high) <then_branch = a () => (s) { t = Add(state, x)  s = Tanh(t) },
                           else_branch = b () => (s) { s = Sub(state, x) }>
        y = ReduceSum<keepdims=0>(stateN) }"""
    proto, rate = parse(text, limit=np.int64(8000)), np.array(16000)
    stream = tensmith.compile(proto).stream(initial={"rate": rate})
    theirs = ByHand(
        lambda feeds: onnxruntime_outputs(proto, {"rate": rate} | feeds), ["state"], state=np.zeros((2, 4, 3), "f")
    )
    for step in range(5):
        feeds = {"x": random(4, 3, seed=step)} | ({"rate": np.array(8000)} if step == 2 else {})
        assert_same(stream.run(feeds)["y"], theirs.run(feeds))


def test_a_cross_attention_cache_that_only_the_first_step_gives():
    text = """g (float[batch, 3] x, bool[1] use_cache, float[batch, encoded, 3] "past_key_values.0.encoder.key")
        => (y, float[batch, encoded, 3] "present.0.encoder.key") {
        y, "present.0.encoder.key" = If(use_cache) <
            then_branch = a () => (s, none) { s = ReduceSum<keepdims=0>("past_key_values.0.encoder.key")
                none = Identity(empty) },
            else_branch = b () => (s, made) { s = ReduceMax<keepdims=0>(x)  made = Unsqueeze(x, one) }> }"""
    stream, x = tensmith.compile(parse(text, empty=np.zeros((0, 1, 3), "f"), one=np.array([1]))).stream(), random(2, 3)
    results = [stream.run({"x": x * (step + 1), "use_cache": np.array([step > 0])})["y"] for step in range(3)]
    np.testing.assert_allclose(results, [x.max(), x.sum(), x.sum()], rtol=1e-5)


def test_samples_that_are_left_over_start_as_none_and_may_become_none():
    text = """g (float[n] x, float[kept] cache) => (y, new_cache) { both = Concat<axis=0>(cache, x)  all = Shape(both)
        rest = Mod(all, frame)  end = Sub(all, rest)  y = Slice(both, zero, end)  new_cache = Slice(both, end, all) }"""
    stream, x = tensmith.compile(parse(text, frame=np.array([4]), zero=np.array([0]))).stream(), random(16)
    frames = [stream.run({"x": part})["y"] for part in np.split(x, [3, 4, 9, 12])]
    np.testing.assert_array_equal(np.concatenate(frames), x)


def test_the_graph_tells_which_axis_is_the_batch():
    text = """g (float[?, ?, 5] x, float[1, ?, 7] h0, float[1, ?, 7] c0) => (y, hn, cn) {
        y, hn, cn = LSTM<hidden_size=7>(x, w, r, "", "", h0, c0) }"""
    proto, x, zeros = parse(text, w=random(1, 28, 5), r=random(1, 28, 7)), random(6, 2, 5), np.zeros((1, 2, 7), "f")
    stream = tensmith.compile(proto).stream()
    steps = [stream.run({"x": part})["y"] for part in np.split(x, [3, 4])]
    assert_same(np.concatenate(steps), onnxruntime_outputs(proto, {"x": x, "h0": zeros, "c0": zeros})[0])


def test_sequences_and_strings_beside_a_cache():
    text = """g (seq(float[?]) parts, string[n] words, float[p] cache, string[q] state)
        => (y, text, new_cache, new_state) {
        x = ConcatFromSequence<axis=0>(parts)  new_cache = Concat<axis=0>(cache, one)
        y = Concat<axis=0>(x, new_cache)  joined = Concat<axis=0>(state, words)
        new_state = Identity(joined)  text = Identity(joined) }"""
    proto = parse(text, one=np.ones(1, "f"))
    stream, parts = tensmith.compile(proto).stream(), [random(2), random(3)]
    for step in 1, 2:
        y, words = stream.run({"parts": parts, "words": np.array(["a"], object)}).values()
        np.testing.assert_array_equal(y, np.concatenate([*parts, np.ones(step)]))
        assert words.tolist() == ["a"] * step


def test_a_sum_into_a_shared_buffer_counts_once_when_another_program_takes_over():
    text = """g (int64[1, 1] at, float[1] u, float[3] sums, float[n, m] x) => (new_sums, y) {
        new_sums = ScatterND<reduction="add">(sums, at, u)
        above = Greater(x, new_sums)  found = NonZero(above)  y = Squeeze(found) }"""
    model, sums = tensmith.compile(parse(text)), np.zeros(3, "f")
    feeds = {"at": np.array([[1]]), "u": np.ones(1, "f"), "sums": sums, "x": np.array([[5, -1, -1]], "f")}
    model.run(feeds, out={"new_sums": sums})
    assert len(model._executors) == 2 and sums.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("output", "given", "paired"),
    [
        ("present.3.decoder.key", "past_key_values.3.decoder.key", True),
        ("present_key_self_0", "past_key_self_0", True),
        ("present_11", "past_11", True),
        ("stateN", "state", True),
        ("hn", "h0", True),
        ("cn", "c", True),
        ("new_conv_cache_2", "conv_cache_2", True),
        ("state_out", "state_in", True),
        ("present.3.key", "past_key_values.3.value", False),
        ("output", "input", False),
        ("last_hidden_state", "encoder_hidden_states", False),
        ("output_hidden_states", "hidden_states", False),
    ],
)
def test_the_usual_names(output, given, paired):
    assert usual_pairs([Port(given, None, None)], [Port(output, None, None)]) == ({output: given} if paired else {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"carry": {"wide": "x"}}, r'"wide" is float32 \(\?, 6\), and cannot be carried into input "x"'),
        ({"carry": {"whole": "x"}}, "is int64"),
        ({"carry": {"same": "z"}}, 'no input "z"'),
        ({"carry": {"same": "x", "wide": "x"}}, "two outputs"),
        ({"carry": {"same": "x"}, "initial": {"x": random(2, 4)}}, "has shape"),
        ({"carry": ["same"]}, "carry must"),
        ({}, "pair them with carry="),
    ],
)
def test_pairs_that_do_not_fit_are_refused_at_once(arguments, message):
    text = (
        "g (float[n, 3] x) => (same, wide, whole) { same = Neg(x)  wide = Concat<axis=1>(x, x)  whole = Cast<to=7>(x) }"
    )
    with pytest.raises(tensmith.InputError, match=message):
        tensmith.compile(parse(text)).stream(**arguments)


def test_a_carried_input_cannot_be_passed():
    with pytest.raises(tensmith.InputError, match="is carried by the stream"):
        compiled(ring).stream().run(ring_step(0) | {"cache": random(2, 5, 3)})


def test_only_the_last_position_is_computed():
    model, whole = tensmith.compile(appending(), last_position="logits"), compiled(appending, np.float32)
    streams = model.stream(), whole.stream()
    for count in 33, 1, 0, 5:
        last, every = (stream.run(tokens(2, count, count))["logits"] for stream in streams)
        assert_same(last, every[:, -1:])
    assert "Slice" not in kinds(model)
    with pytest.raises(tensmith.InputError, match='no output "logit"'):
        tensmith.compile(appending(), last_position="logit")
