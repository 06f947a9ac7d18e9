"""Streams on a device, against ONNX Runtime with the outputs fed back by hand."""

import numpy as np
import pytest
import torch

import tensmith
from benchmarks.gpu_check import plans
from benchmarks.gpu_check.networks import decoder
from benchmarks.gpu_check.recorder import Recorder
from tensmith.runtime import in_place
from tensmith.runtime.device import arithmetic
from tensmith.runtime.device.device import Device, DeviceArray
from tensmith.runtime.device.vendors import INTERPRETER
from tensmith.runtime.program import ROOM
from tensmith.runtime.segment import Arithmetic
from tests.backends.triton.harness import compiled, guarded_device
from tests.runtime.test_stream import appending, by_hand, grouped, ring, tokens
from tests.support import assert_same, onnxruntime_outputs, parse, random


@pytest.fixture(scope="module")
def model():
    return tensmith.compile(appending(), INTERPRETER, strict=True)


def oracle(batch):
    return by_hand(lambda feeds: onnxruntime_outputs(appending(), feeds), batch)


def test_one_graph_serves_every_step_while_the_caches_grow_and_move(monkeypatch):
    monkeypatch.setattr(in_place, "LEAST_ROOM", 4)
    api = Recorder.of_interpreter(monkeypatch)
    device, bands = guarded_device(api=api, graph="CUDAGraph")
    stream, theirs, rooms = compiled(appending(), device).stream(), oracle(1), set()
    for step, count in enumerate([2, 1, 1, 1, 1]):
        assert_same(stream.run(feeds := tokens(1, count, step))["logits"], theirs.run(feeds), atol=1e-4)
        rooms.add(stream._state.in_place.storages[0].room)
    assert len(api.captured) == 1 and api.replays >= 3 and rooms == {4, 8} and stream._state.quick
    bands.assert_intact()


def test_a_long_decoding_needs_few_captures():
    captures, replays, _ = plans.decoding(decoder(small=True)[0])
    assert captures <= 4 and replays >= plans.STEPS - 4


def test_copies_beams_and_tensors(model):
    stream, theirs = model.stream(), oracle(2)
    logits = stream.run({"ids": torch.from_numpy((feeds := tokens(2, 3, 0))["ids"])})["logits"]
    assert_same(logits.numpy(), theirs.run(feeds), atol=1e-4)
    other = stream.copy()
    stream.run(tokens(2, 1, 5))
    for each in other, stream:
        each._reorder(np.array([1, 1]))
        each._shorten(2, 2)
    theirs.state = {name: x[[1, 1], :, :2] for name, x in theirs.state.items()}
    assert_same(stream._contents()["past_key_values.0.key"], theirs.state["past_key_values.0.key"])
    expected = theirs.run(feeds := tokens(2, 1, 1))
    for each in other, stream:
        assert_same(each.run(feeds)["logits"], expected, atol=1e-4)


def test_a_cache_that_is_its_own_destination_is_still_copied(model):
    past = {f"past_key_values.0.{part}": random(1, 2, 3, 12, seed=len(part)) for part in ("key", "value")}
    out = {name.replace("past_key_values", "present"): x for name, x in past.items()}
    before = [x.copy() for x in past.values()]
    model.run(tokens(1, 0, 0) | past, out)
    assert np.array_equal(list(past.values()), before)


def test_grouped_query_attention_with_lengths_from_data():
    proto, last = grouped(), np.array([5, 2], np.int32)
    stream = tensmith.compile(proto, INTERPRETER).stream()
    theirs = by_hand(lambda feeds: onnxruntime_outputs(proto, feeds), 2, 16)
    for step in range(3):
        feeds = tokens(2, 1 if step else 6, step) | {"last": last + step, "total": np.array(6 + step, np.int32)}
        found = stream.run({name: torch.from_numpy(x) for name, x in feeds.items()})["logits"]
        assert_same(found.numpy()[:, :3], theirs.run(feeds)[:, :3], atol=1e-4)
    assert stream._state.in_place


def test_a_failed_step_takes_back_what_it_overwrote():
    cache, x = random(2, 5, 3), random(2, 2, 3)
    stream = tensmith.compile(ring(), INTERPRETER).stream(initial={"cache": cache})
    stream.run({"x": x, "at": np.array([4, 1]), "pick": np.array([0])})
    cache[0, [4, 0]], cache[1, [1, 2]] = x
    with pytest.raises(tensmith.InputError, match="index 5 is out of range"):
        stream.run({"x": x + 9, "at": np.array([0, 0]), "pick": np.array([5])})
    assert_same(stream._contents()["cache"], cache, 0, 0)


def test_a_state_and_a_fixed_input_stay_on_the_device(monkeypatch):
    text = """g (float[3] x, float[99, 3] context, float[99, 3] state) => (y, new_state) {
        scaled = Mul(context, x)  new_state = Add(state, scaled)  y = ReduceSum(new_state) }"""
    context, sent, upload = random(99, 3), [], Device.upload
    stream = tensmith.compile(parse(text), INTERPRETER).stream(initial={"context": context})
    monkeypatch.setattr(Device, "upload", lambda self, x: sent.append(x.size) or upload(self, x))
    for step in range(1, 4):
        assert_same(stream.run({"x": np.ones(3, np.float32)})["y"], step * context.sum(keepdims=True), atol=1e-4)
    assert sent.count(context.size) == 2 and isinstance(stream._state.values["state"], DeviceArray)


def test_compiled_sizes_are_those_of_the_tape_and_a_roomy_cache_takes_wide_indices(model, monkeypatch):
    monkeypatch.setattr(arithmetic, "_WORTH_WRITING", 0)
    (loaded,) = model._executors[0].segments.values()
    names, generator = loaded.segment.tape.symbols, np.random.default_rng(0)
    for symbols in generator.choice([0, 1, 2, 77, 2**40], (20, len(names))).tolist():
        assert loaded._arithmetic.registers(symbols) == Arithmetic(loaded.segment).registers(symbols)
    narrow, wide = (loaded.plan(tuple(room if name == ROOM else 2 for name in names)) for room in (64, 2**26))
    assert max(narrow.rows.forms) < max(wide.rows.forms)
