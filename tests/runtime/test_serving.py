import copy
import gc
import multiprocessing
import os
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tensmith
from benchmarks import serving
from tensmith.runtime import segment
from tensmith.runtime.system import usable_cores
from tests.runtime.models import WEIGHT, broadcasting, dense, python
from tests.support import assert_same, parse, random, stopped_by_ctrl_c

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
WIDE = random(128, 96)


@pytest.fixture(scope="module")
def model():
    return tensmith.compile(dense(WIDE), threads=2)


def thread_count():
    return len(os.listdir("/proc/self/task"))


def test_threads_get_the_answers_of_one_while_a_second_program_is_compiled():
    sizes = (1, 1), (3, 3), (1, 7), (61, 61), (257, 1), (0, 0)
    feed_sets = [{"x": random(n, 128), "z": random(m, 128, seed=1)} for n, m in sizes]
    alone, shared = (tensmith.compile(broadcasting(WIDE), threads=2) for _ in range(2))
    assert serving.wrong_answers(shared, feed_sets, list(map(alone.run, feed_sets)), 8, 1000) == 0


@linux
def test_models_share_one_pool_that_sleeps_when_idle(model):
    model(random(999, 128))
    before = thread_count()
    for other in [tensmith.compile(dense(WIDE + n), threads=2) for n in range(3)]:
        other(random(999, 128))
    assert thread_count() <= before
    assert serving.idle_cores(0.3) < 0.05


@linux
def test_memory_stays_flat(model, tmp_path):
    model.save(tmp_path / "m.tsm")
    inputs = [random(n, 128) for n in (1, 2, 3)]
    assert serving.growth(lambda n: model(inputs[n % 3]), 100_000) < serving.FLAT_MEGABYTES
    assert serving.growth(lambda n: tensmith.load(tmp_path / "m.tsm")(inputs[0]), 200) < serving.FLAT_MEGABYTES


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = tensmith.compile(broadcasting())
        model(random(2, 7), random(2, 7))
        model(random(2, 7), random(1, 7))
        weights = [weakref.ref(executor.program.weights) for executor in model._executors]
        del model
        assert [each() for each in weights] == [None, None]
    finally:
        gc.enable()


@linux
def test_a_fork_gets_workers_of_its_own_even_while_the_parent_is_busy(model):
    x, stop = random(999, 128), threading.Event()

    def keep_busy():
        while not stop.is_set():
            copy.deepcopy(model)(x)  # Inside LLVM, then inside the pool.

    def child():
        return np.array_equal(copy.deepcopy(model)(x), expected), thread_count()

    expected, busy = model(x), threading.Thread(target=keep_busy)
    busy.start()
    try:
        assert [serving.in_a_fork(child) for _ in range(8)] == [(True, 2)] * 8
    finally:
        stop.set()
        busy.join()


def test_a_model_goes_to_a_spawned_process():
    model, x = tensmith.compile(broadcasting()), random(3, 7)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(model, x, x).result(), 2 * x @ WEIGHT)


def test_a_process_may_end_while_a_thread_is_in_a_call(model, tmp_path):
    model.save(tmp_path / "m.tsm")
    code = """import sys, threading, time, numpy, tensmith
model, x = tensmith.load(sys.argv[1], threads=2), numpy.ones((9999, 128), "f")
threading.Thread(target=lambda: [model(x).size for _ in iter(int, 1)], daemon=True).start()
time.sleep(0.1)
print("done")"""
    assert python(code, tmp_path / "m.tsm") == "done"


@pytest.mark.parametrize("threads", [1, 3])
def test_a_plan_in_pieces_gives_the_same_answer_and_errors(monkeypatch, threads):
    text = """g (float[n, 8, h, w] x, int64[1] i) => (float[n, 1, h, w] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, k) b = Softmax<axis=1>(a) g = Gather<axis=1>(b, i) y = Softmax<axis=2>(g) }"""
    model, x = tensmith.compile(parse(text, k=random(24, 8, 3, 3)), threads=threads), random(3, 8, 61, 67)
    expected = model(x, [5])
    monkeypatch.setattr(segment, "PIECE_WORK", 50_000)
    cut = copy.deepcopy(model)
    assert np.array_equal(cut(x, [5]), expected)
    (loaded,) = cut._executors[0].segments.values()
    assert all(len(plan.pieces) > len(loaded.segment.launches) for plan in loaded._plans.values())
    with pytest.raises(tensmith.InputError, match="index 24 is out of range"):
        cut(x, [24])


def test_ctrl_c_stops_a_long_call_and_the_model_lives_on():
    steps = " ".join(f"p{n} = MatMul(c{n}, c0) c{n + 1} = Relu(p{n})" for n in range(100))
    model = tensmith.compile(parse(f"g (float[n, n] c0) => (float[n, n] c100) {{ {steps} }}"), threads=1)
    x, y = np.eye(2000, dtype=np.float32), np.full((2000, 2000), np.nan, np.float32)
    with stopped_by_ctrl_c(0.1):
        model.run({"c0": x}, out={"c100": y})
    assert np.isnan(y).all()  # The last kernel never ran.
    assert_same(model(x[:5, :5]), x[:5, :5])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 6),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 6),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 6),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
