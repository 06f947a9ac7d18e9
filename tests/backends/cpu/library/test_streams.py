"""A library's streams give the bits of Python's, which are tested against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tensmith
from tests.backends.cpu.library import harness as h
from tests.backends.cpu.library.harness import Library, assert_same_bits, fails
from tests.runtime.test_stream import appending, compiled, grouped, ring, ring_step, tokens
from tests.support import parse, random

pytestmark = h.needs_cc


@cache
def library(make):
    return Library(make(), "--threads", "3")


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_that_outgrows_its_room(batch):
    stream, python = library(appending).load(3).stream(), compiled(appending).stream()  # It outlives its model.
    for step, count in enumerate([7, 1, 1, 55, 1, 2, 0, 70, 4, 1]):
        feeds = tokens(batch, count, step)
        assert stream.shapes(feeds) == {"logits": (batch, count, 50)}
        for bad in {"ids": np.full((batch, 90), 50)}, {"ids": np.array([1])}, {}:
            with fails(h.BAD_INPUT, "out of range|has shape|missing"):
                stream.run(bad)
        assert_same_bits(stream.run(feeds), python.run(feeds))
    with fails(h.BAD_INPUT, "do not fit node"):
        stream.run(tokens(batch + 1, 1, 0))


def test_the_model_itself_takes_and_gives_the_caches():
    feeds = tokens(2, 3, 0) | {f"past_key_values.0.{part}": random(2, 2, 5, 12) for part in ("key", "value")}
    model = library(appending).load(3)
    assert_same_bits(model.run(feeds), compiled(appending).run(feeds))
    assert [port.carried for port in model.library.inputs] == [-1, 1, 2]
    stream = model.stream()
    stream.run(tokens(1, 80, 1))
    assert_same_bits(stream.run(feeds), {"logits": model.run(feeds)["logits"]})  # Those that are given take over.


@pytest.mark.parametrize("lengths", [[6], [6, 3]])
def test_grouped_query_attention_with_padded_prompts(lengths):
    stream, python, last = library(grouped).load(3).stream(), compiled(grouped).stream(), np.array(lengths, "i") - 1
    for step in range(70):
        feeds = tokens(len(lengths), 1 if step else 6, step) | {"last": last + step, "total": np.int32(6 + step)}
        assert_same_bits(stream.run(feeds), python.run(feeds))


def test_a_scatter_in_place_is_undone_when_its_step_fails():
    first = random(2, 5, 3)
    stream, python = library(ring).load().stream(), compiled(ring).stream(initial={"cache": first})
    assert_same_bits(stream.run(ring_step(0) | {"cache": first}), python.run(ring_step(0)))
    for step in range(1, 12):
        for more in {}, {"cache": first}:
            with fails(h.BAD_INPUT, "out of range"):
                stream.run(ring_step(step + 2, pick=5) | more)
        feeds = ring_step(step, pick=(step + 3) % 5)
        assert_same_bits(stream.stream().run(feeds), expected := python.run(feeds))
        assert_same_bits(stream.run(feeds), expected)
    np.testing.assert_array_equal(first, random(2, 5, 3))


def test_copies_are_independent_and_threads_take_turns():
    stream = library(appending).load(3).stream()
    stream.run(tokens(1, 9, 0))

    def go_on(other, seed):
        return [other.run(tokens(1, 1, 100 * seed + step))["logits"] for step in range(80)]

    alone = [go_on(stream.stream(), seed) for seed in range(3)]
    in_order, shared, feeds = stream.stream(), stream.stream(), tokens(1, 1, 0)
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(go_on, [stream.stream(), stream.stream(), stream], range(3))), alone
        )
        found = {each["logits"].tobytes() for each in pool.map(shared.run, [feeds] * 90)}
    assert found == {in_order.run(feeds)["logits"].tobytes() for _ in range(90)}


def test_a_state_of_any_name_a_tensor_that_is_passed_on_and_a_second_program():
    text = """g (float[n, 3] x, float[m, 3] z, float[n, 3] a, float[n, k] b, float[n, past] c) => (y, p, q, r) {
        s = Add(x, z)  t = Add(a, s)  p = Tanh(t)  q = Identity(b)  r = Concat<axis=1>(c, p)
        both = Concat<axis=1>(r, b)  y = ReduceSum<keepdims=0>(both, one) }"""
    proto, carry = parse(text, one=np.array([1])), {"p": "a", "q": "b", "r": "c"}
    stream = Library(proto, *(f"--carry={made}={taken}" for made, taken in carry.items())).load().stream()
    python = tensmith.compile(proto, threads=2).stream(carry, {"b": random(4, 6)})
    for step in range(30):
        feeds = {"x": random(4, 3, seed=step), "z": random(1 if step in (3, 9) else 4, 3)}
        assert_same_bits(stream.run(feeds | ({} if step else {"b": random(4, 6)})), python.run(feeds))


def test_a_cross_attention_cache_that_only_the_first_step_gives():
    text = """g (float[batch, 3] x, bool[1] use_cache, float[batch, encoded, 3] past_key) => (y, present_key) {
        y, present_key = If(use_cache) <
            then_branch = a () => (s, none) { s = ReduceSum<keepdims=0>(past_key)  none = Identity(empty) },
            else_branch = b () => (s, made) { s = ReduceMax<keepdims=0>(x)  made = Unsqueeze(x, one) }> }"""
    stream, x = Library(parse(text, empty=np.zeros((0, 1, 3), "f"), one=np.array([1]))).load().stream(), random(2, 3)
    results = [stream.run({"x": x * (step + 1), "use_cache": np.array([step > 0])})["y"] for step in range(3)]
    np.testing.assert_allclose(results, [x.max(), x.sum(), x.sum()], rtol=1e-5)
