"""A library's functions, against the same model in Python and in ONNX Runtime."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.library import systems
from tensmith.runtime.system import host_architecture, host_features
from tests.backends.cpu.library import harness as h
from tests.backends.cpu.library.harness import Library, Tensor, assert_same_bits, fails
from tests.runtime import models
from tests.runtime.test_scripts import branches, shuffling, shuffling_feeds
from tests.support import assert_same, onnxruntime_outputs, parse, random

pytestmark = h.needs_cc


def network():
    """Its second program is for a batch of one that is broadcast."""
    text = """g (float[n, 16, h, w] image, int64[m, 3] ids) => (float[n, 40] y, same, image, fixed) {
        c = Conv<pads=[1, 1, 1, 1]>(image, filters)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)
        e = Gather(table, ids)  s = ReduceMax<axes=[1], keepdims=0>(e)  both = Add(f, s)
        y = MatMul(both, dense)  same = Identity(y)  fixed = Identity(numbers) }"""
    weights = {"filters": random(32, 16, 3, 3) / 9, "table": random(11, 32), "dense": random(32, 40)}
    return parse(text, numbers=np.arange(5), **weights)


def feeds(n=2, m=None, height=9, width=7):
    return {"image": random(n, 16, height, width), "ids": random(n if m is None else m, 3, dtype=np.int64)}


@cache
def library(make=network):
    return Library(make(), "--threads", "2")


def test_it_gives_pythons_bits_at_any_shape_and_with_any_program():
    proto, handle = network(), library().load()
    model = tensmith.compile(proto, threads=2)
    for given in feeds(), feeds(5, height=33, width=1), feeds(3, 1), feeds(0), feeds(1, 4, 64, 64), feeds():
        assert_same_bits(found := handle.run(given), model.run(given))
        assert handle.shapes(given) == {name: y.shape for name, y in found.items()}
    assert len(model._executors) == 2
    assert_same(found["y"], onnxruntime_outputs(proto, given)[0], atol=1e-4)


def test_the_ports_describe_the_model():
    ports = [(p.name, p.type, p.shape[: p.rank], p.carried) for p in (*library().inputs, *library().outputs)]
    assert ports[:3] == [(b"image", 1, [-1, 16, -1, -1], -1), (b"ids", 7, [-1, 3], -1), (b"y", 1, [-1, 40], -1)]
    assert len(ports) == 6


def test_outputs_go_into_the_callers_memory_and_no_further():
    handle, given = library().load(), feeds()
    expected, room = handle.run(given), np.full(2 * 40 + 5, np.nan, "f")
    asked = handle.call("shapes", {"image": Tensor(None, 0, 1, 4, (2, 16, 9, 7)), "ids": given["ids"]}, {"y": room[:9]})
    assert (asked["y"].bytes, asked["same"].bytes, asked["same"].data) == (36, 320, None)
    found = handle.call("run", given, {"y": room})
    assert (found["y"].data, found["y"].sizes) == (room.ctypes.data, (2, 40)) and np.isnan(room[80:]).all()
    np.testing.assert_array_equal(room[:80].reshape(2, 40), expected["y"])
    with fails(h.TOO_SMALL, r'output "y" has shape \(2, 40\), which takes 320 bytes, but its `bytes` is 316'):
        handle.call("run", given, {"y": room[:79]})
    with fails(h.BAD_INPUT, 'output "same" shares memory with output "y"'):
        handle.call("run", given, {"y": room, "same": room[79:]})
    with fails(h.BAD_INPUT, 'output "y" shares memory with input "image"'):
        handle.call("run", given, {"y": given["image"][1]})


_MEMORY = random(4096)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"image": random(2, 9, 7, 16)}, r'"image" has shape \(2, 9, 7, 16\); the model expects \(n, 16, h, w\)'),
        ({"image": random(16, 9, 7)}, r"has shape \(16, 9, 7\); the model expects"),
        ({"image": random(2, 16, 9, 7, dtype="d")}, 'input "image" is float64; the model expects float32'),
        ({"image": Tensor()}, 'input "image" is missing'),
        ({"image": Tensor(_MEMORY.ctypes.data, 64, -(2**40), 4)}, "is of no known type"),
        ({"image": Tensor(_MEMORY.ctypes.data, 64, 1, 2**40)}, "has rank 1099511627776"),
        ({"image": Tensor(_MEMORY.ctypes.data, 64, 1, -1)}, "has rank -1"),
        ({"image": Tensor(_MEMORY.ctypes.data, 9999, 1, 4, (2, 16, -9, -7))}, r"has shape \(2, 16, -9, -7\)"),
        (
            {"image": Tensor(_MEMORY.ctypes.data, 8063, 1, 4, (2, 16, 9, 7))},
            "takes 8064 bytes, but its `bytes` is 8063",
        ),
        ({"image": Tensor(_MEMORY.ctypes.data, 9999, 1, 4, (2, 16, 2**32, 2**32))}, "too large for any memory"),
        ({"image": Tensor(_MEMORY.ctypes.data, 9999, 1, 4, (0, 16, 2**62, 3))}, "too large for any memory"),
        ({"image": Tensor(_MEMORY.ctypes.data + 1, 9999, 1, 4, (2, 16, 9, 7))}, "not aligned"),
        ({"image": Tensor(None, 9999, 1, 4, (2, 16, 9, 7))}, 'input "image" has no data'),
        (
            {"ids": np.array([[0, 1, 2], [3, 11, 5]])},
            'node "Gather:e": index 11 is out of range for an axis of size 11',
        ),
        ({"ids": np.array([[0, 1, 2], [3, -(2**63), 5]])}, "index -9223372036854775808 is out of range"),
        ({"ids": np.zeros((3, 3), np.int64)}, 'the inputs do not fit node "Add:both": .*2.*3'),
    ],
)
def test_bad_input_is_an_error_and_the_model_lives_on(bad, message):
    handle = library().load()
    before = handle.run(feeds())
    with fails(h.BAD_INPUT, message):
        handle.run(feeds() | bad)
    assert_same_bits(handle.run(feeds()), before)


def test_null_arguments_and_bad_numbers_of_threads():
    lib, made, tensors = library(), ctypes.c_void_p(1), (Tensor * 4)()
    handle, weights = lib.load(), bytes(lib.folder / "model.weights")
    for function, *arguments in [
        ("load", None, 1, ctypes.byref(made)),
        ("load", weights, 1, None),
        ("load", weights, -1, ctypes.byref(made)),
        ("load", weights, 257, ctypes.byref(made)),
        ("run", None, tensors, tensors),
        ("run", handle.address, None, tensors),
        ("shapes", handle.address, tensors, None),
        ("stream", None, ctypes.byref(made)),
    ]:
        with fails(h.BAD_INPUT, "NULL|threads must be"):
            lib.call(function, *arguments)
        assert getattr(lib.c, f"model_{function}")(*arguments, None) == h.BAD_INPUT
    assert not made
    lib.c.model_free(None)
    with fails(h.UNSUPPORTED, "--carry"):
        handle.stream()


def test_weights_that_are_not_its_own_are_refused():
    lib = library()
    own = (lib.folder / "model.weights").read_bytes()
    pages = [own[start : start + 4096] for start in range(64, len(own), 4096)]
    files = [
        (own[:-1], "truncated or damaged"),
        (own[:64], "truncated or damaged"),
        (own[:20], "truncated or damaged"),
        (b"", "truncated or damaged: 0 bytes"),
        (own + b"\0", "truncated or damaged"),
        (own[:-5000] + bytes([own[-5000] ^ 4]) + own[-4999:], "checksum"),
        (b"".join([own[:64], pages[1], pages[0], *pages[2:]]), "checksum"),
        ((library(branches).folder / "model.weights").read_bytes(), "another build"),
        ((lib.folder / "model.onnx").read_bytes(), "not a file that `tensmith build --library` wrote"),
    ]
    for contents, message in files:
        (lib.folder / "100%s.weights").write_bytes(contents)
        with fails(h.BAD_WEIGHTS, f'100%s.weights" .*{message}'):
            lib.load(weights="100%s.weights")
    for name in "missing", ".":
        with fails(h.BAD_WEIGHTS, "cannot be read: (No such file|Is a directory)"):
            lib.load(weights=name)


def test_a_processor_without_the_instructions_is_refused():
    lacking = [
        row for row in INSTRUCTION_SETS.values() if row.architecture == host_architecture() and not row.runs_here()
    ]
    if not lacking:
        pytest.skip("this processor has every instruction set of its architecture")

    missing = " ".join(name for name in lacking[0].features if name not in host_features())
    with fails(h.BAD_PROCESSOR, f'built for "{lacking[0].name}", and the processor lacks {missing}; build it'):
        Library(models.dense(), "--cpu", lacking[0].name).load()


def test_many_threads_may_call_one_model():
    handle, sets = library().load(3), [feeds(n, 1 if n % 2 else n, 20 + n) for n in range(1, 9)]
    alone = [handle.run(each) for each in sets]
    with ThreadPoolExecutor(8) as pool:
        for n, found in enumerate(pool.map(handle.run, sets * 25)):
            assert_same_bits(found, alone[n % 8])


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads in /proc")
def test_it_starts_the_threads_that_are_asked_for_and_leaves_none():
    def threads():
        return set(os.listdir("/proc/self/task"))

    lib, before = library(), threads()
    for asked, expected in (1, 1), (5, 5), (0, tensmith.compile(models.dense()).threads):
        handle = lib.load(asked)
        started = threads() - before
        assert len(started) == expected - 1
        handle.run(feeds(height=64))
        del handle
        before |= started
        assert not any(map(_lives, started))
    assert str(lib.folder / "model.weights") not in open("/proc/self/maps").read()  # noqa: SIM115


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads in /proc")
def test_a_mac_gets_a_thread_for_each_core_that_is_not_an_efficiency_core(monkeypatch):
    monkeypatch.setattr(systems.Linux, "cores", systems.MacOS().cores)
    folder = h.build(models.dense())
    (folder / "mac.c").write_text("""#include <string.h>
        int sysctlbyname(const char *name, void *value) {
            const char *kinds[] = {"Super", "Performance", "Efficiency"};
            int level = name[strlen("hw.perflevel")] - '0', cores = 2 + level;
            if (strncmp(name, "hw.perflevel", strlen("hw.perflevel")) || level > 2) return -1;
            strstr(name, ".name") ? strcpy(value, kinds[level]) : memcpy(value, &cores, sizeof cores);
            return 0;
        }""")
    h.cc(folder, "-shared", "-fPIC", "model.o", "mac.c", "-omac.so")
    c, handle, before = ctypes.CDLL(str(folder / "mac.so")), ctypes.c_void_p(), set(os.listdir("/proc/self/task"))
    assert c.model_load(bytes(folder / "model.weights"), 0, ctypes.byref(handle), None) == h.OK
    assert len(set(os.listdir("/proc/self/task")) - before) == 2 + 3 - 1
    c.model_free(handle)


def _lives(thread):
    """One that has been joined may be listed for a moment, without its memory."""
    try:
        with open(f"/proc/self/task/{thread}/status") as status:
            return "VmSize" in status.read()
    except OSError:
        return False


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_the_child_of_a_fork_can_run_and_free_it():
    handle = library().load(3)
    expected = handle.run(feeds(height=64))["y"].tobytes()
    if not (child := os.fork()):
        is_same = handle.run(feeds(height=64))["y"].tobytes() == expected
        del handle
        os._exit(not is_same)
    assert os.waitpid(child, 0)[1] == 0


def test_loops_and_branches():
    handle, proto = Library(shuffling()).load(), shuffling()
    for n in 0, 1, 7, 300:
        found = handle.run(shuffling_feeds(n))
        for actual, expected in zip(found.values(), onnxruntime_outputs(proto, shuffling_feeds(n)), strict=True):
            assert_same(actual, expected.reshape(actual.shape) if not expected.size else expected, atol=1e-3)


def test_sizes_that_depend_on_data_and_loops_that_do_not_fit():
    text = """g (float[n] x, int64[1] k, int64 turns) => (found, top, places, stacked) {
        found = NonZero(x)  top, places = TopK(x, k)
        stacked = Loop(turns, "") <body = b (int64 i, bool c) => (bool d, r) {
            d = Identity(c)  r = Range(zero, i, one) }> }"""
    proto = parse(text, zero=np.int64(0), one=np.int64(1))
    handle, given = Library(proto).load(), {"x": np.array([0, 3, 0, 5, 1], "f"), "k": np.array([2]), "turns": 1}
    assert_same_bits(handle.run(given), tensmith.compile(proto).run(given))
    assert handle.shapes(given) == {"found": (1, -1), "top": (2,), "places": (2,), "stacked": (-1, -1)}
    assert handle.call("shapes", given)["found"].bytes == 0
    with fails(h.BAD_INPUT, 'sizes depend on the data of input "k"'):
        handle.shapes(given | {"k": Tensor(None, 0, 7, 1, (1,))})
    with fails(h.BAD_INPUT, 'do not fit node "TopK:top"'):
        handle.shapes(given | {"k": np.array([6])})
    with fails(h.BAD_INPUT, r'node "Loop:stacked" \(Loop\): .* must keep their shapes'):
        handle.run(given | {"turns": 2})


def test_random_numbers_are_pythons_with_a_seed_and_fresh_without():
    text = """g (float[n] x, float ratio, bool training) => (seeded, fresh, other, dropped) {
        seeded = RandomNormalLike<seed=3.0>(x)  fresh = RandomUniformLike(x)  other = RandomUniformLike(x)
        dropped = Dropout<seed=-5>(x, ratio, training) }"""
    lib, model = Library(parse(text)), tensmith.compile(parse(text))
    given, handle = {"x": random(99), "ratio": np.float32(0.5), "training": True}, lib.load()
    calls = [handle.run(given), handle.run(given)]
    for found, expected in zip(calls, [model.run(given), model.run(given)], strict=True):
        assert_same_bits(*({name: each[name] for name in ("seeded", "dropped")} for each in (found, expected)))
    draws = [each[name].tobytes() for each in (*calls, lib.load().run(given)) for name in ("fresh", "other")]
    assert len(set(draws)) == 6
    handle.run(given | {"ratio": np.float32(-0.0)})
    for ratio in 1.0001, -1e-30, np.nan:
        with fails(h.BAD_INPUT, "ratio must be from 0 to 1"):
            handle.run(given | {"ratio": np.float32(ratio)})


def test_a_rank_that_it_was_not_built_for_is_refused():
    handle = Library(parse("g (float[n, 3] x) => (y) { s = Squeeze(x)  y = ReduceSum<keepdims=0>(s) }")).load()
    assert_same(handle.run({"x": random(4, 3)})["y"], random(4, 3).sum())
    with fails(h.UNSUPPORTED, 'at node "Squeeze:s" these sizes need a program that the library lacks'):
        handle.run({"x": random(1, 3)})
