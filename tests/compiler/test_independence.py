"""A compiled model needs nothing of its source or its compiler, and trouble with files or memory is never a crash."""

import gc
import os
import pickle
import shutil
import threading
import weakref

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.compiler import stages
from tensmith.runtime import spool
from tests.runtime.models import broadcasting, dense, python
from tests.support import assert_same, not_on_windows, random, reads_proc

LARGE = random(600, 700) / 24  # Enough to be mapped.
X = random(3, 600)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSMITH_CACHE_MB")
    return tmp_path / "cache" / "programs"


def assert_recompiles(model, weight=LARGE):
    x = X[:, : len(weight)]
    assert_same(model(x, x[:1]), (x + x[:1]) @ weight)
    assert len(model._executors) == 2


@pytest.mark.parametrize("cache", ["off", "empty", "warm"])
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("weight", [LARGE, LARGE[:7, :5]], ids=["large", "small"])
def test_the_files_may_be_overwritten_and_the_cache_deleted(entries, monkeypatch, cache, external, weight):
    onnx.save(broadcasting(weight), "m.onnx", save_as_external_data=external, location="w.data", size_threshold=0)
    monkeypatch.setenv("TENSMITH_CACHE_MB", "0" if cache == "off" else "2000")
    for _ in range(1 + (cache == "warm")):
        model = tensmith.compile("m.onnx")
    for name in "m.onnx", "w.data":
        open(name, "wb").close()
    for entry in entries.glob("*"):
        entry.unlink()
    assert_recompiles(pickle.loads(pickle.dumps(model)), weight)
    assert_recompiles(model, weight)


def test_a_proto_or_a_buffer_may_be_edited_afterwards():
    proto = broadcasting(LARGE)
    data = bytearray(proto.SerializeToString())
    models = [tensmith.compile(source, threads=n) for n, source in enumerate((proto, data), 1)]
    proto.graph.initializer[0].raw_data, data[:] = bytes(LARGE.nbytes), bytes(len(data))
    for model in models:
        assert_recompiles(model)


@pytest.mark.parametrize("kind", ["weights", "source"])
@pytest.mark.parametrize("spoil", [lambda d: b"", lambda d: d[:-99], lambda d: d[:9999] + b"\xff" * 99 + d[10098:]])
def test_a_damaged_large_entry_is_made_again(entries, kind, spoil):
    onnx.save(broadcasting(LARGE), "m.onnx")
    for _ in range(2):
        tensmith.compile("m.onnx")
    (entry,) = entries.glob(f"*-{kind}.entry")
    whole = entry.read_bytes()
    entry.write_bytes(spoil(whole))
    assert_recompiles(tensmith.compile("m.onnx"))
    assert entry.read_bytes() == whole


def test_the_source_is_kept_in_the_cache_only_if_it_may_be_needed(entries):
    onnx.save(dense(LARGE), "m.onnx")
    for _ in range(2):
        tensmith.compile("m.onnx")
    assert sorted(path.stem.partition("-")[2] for path in entries.iterdir()) == ["", "weights"]


def test_a_writer_that_leaves_no_trace_in_the_stamp_poisons_nothing(monkeypatch):
    onnx.save(dense(LARGE), "m.onnx")
    tensmith.compile("m.onnx", threads=1)
    with monkeypatch.context() as patch, pytest.raises(tensmith.ModelError, match="changed while"):
        patch.setattr("tensmith.frontend.snapshot.stamp_of", lambda path, name: (path.stat().st_size,))
        patch.setattr("tensmith.runtime.cache.fetch_program", lambda key: onnx.save(dense(-LARGE), "m.onnx"))
        tensmith.compile("m.onnx", threads=2)
    onnx.save(dense(LARGE), "m.onnx")
    assert_same(tensmith.compile("m.onnx", threads=2)(X), np.maximum(X @ LARGE, 0))


def test_the_cache_may_be_emptied_during_a_compile(monkeypatch):
    copy = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda source, ours: os.unlink(ours) or copy(source, ours))
    onnx.save(dense(LARGE), "m.onnx", save_as_external_data=True, location="w.data")
    assert_same(tensmith.compile("m.onnx")(X), np.maximum(X @ LARGE, 0))


def test_compiling_needs_no_thread(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    onnx.save(dense(np.tile(LARGE, 3)), "m.onnx")
    assert_same(tensmith.compile("m.onnx")(X)[:, :700], np.maximum(X @ LARGE, 0))


@not_on_windows("limit on the size of files")
@pytest.mark.parametrize("room", [0, 1 << 20, 3 << 20])
def test_a_full_disk_is_done_without(entries, room):
    onnx.save(broadcasting(np.tile(LARGE, 3)), "m.onnx")
    np.save("x.npy", X)
    code = f"""import numpy as np, resource, signal, tensmith
x = np.load("x.npy")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
print(*tensmith.compile("m.onnx")(x, x[:1])[2, -700:])"""
    assert_same(np.array(python(code).split(), np.float32), (X[2] + X[0]) @ LARGE)
    assert not list(entries.glob(".*"))


def test_running_out_of_memory_is_our_error_and_leaves_nothing_behind(entries, monkeypatch):
    def exhausted(self, start, piece):
        raise MemoryError

    onnx.save(dense(LARGE), "m.onnx")
    monkeypatch.setattr(spool.Spool, "write", exhausted)
    with pytest.raises(tensmith.TensmithError, match="not enough memory to compile") as caught:
        tensmith.compile("m.onnx")
    assert isinstance(caught.value, MemoryError) and gc.isenabled() and not list(entries.glob(".*"))


def test_the_compiler_leaves_no_graph_and_no_thread_behind(monkeypatch):
    graphs, rewritten = [], stages.rewritten

    def watched(graph, *rest):
        outcome = rewritten(graph, *rest)
        graphs.extend(map(weakref.ref, graph.nodes + outcome.graph.nodes))
        return outcome

    monkeypatch.setattr(stages, "rewritten", watched)
    threads = threading.active_count()
    model = tensmith.compile(broadcasting(LARGE))
    assert graphs and not any(node() for node in graphs) and threading.active_count() == threads
    assert_recompiles(model)


@reads_proc
def test_models_hold_no_descriptors():
    onnx.save(broadcasting(LARGE), "m.onnx")
    tensmith.compile("m.onnx").save("m.tsm")
    before = len(os.listdir("/proc/self/fd"))
    models = [load(name) for _ in range(20) for load, name in ((tensmith.compile, "m.onnx"), (tensmith.load, "m.tsm"))]
    models.append(tensmith.compile(broadcasting(-LARGE)))
    assert len(os.listdir("/proc/self/fd")) == before


@reads_proc
def test_processes_that_compile_at_once_end_up_with_one_copy(entries, monkeypatch):
    """Here the second finds no program, as when it looked before the first had finished."""
    onnx.save(dense(LARGE), "m.onnx")
    monkeypatch.setattr("tensmith.runtime.cache.fetch_program", lambda key: None)
    models = [tensmith.compile("m.onnx") for _ in range(2)]
    with open("/proc/self/maps") as maps:
        files = [line.split(None, 4)[-1] for line in maps if str(entries) in line]
    assert len(files) == len(models) and len(set(files)) == 1 and "deleted" not in files[0]


@reads_proc
@pytest.mark.parametrize("external", [False, True])
def test_weights_are_never_in_memory_twice(external):
    weight = np.tile(random(64, 4096), (96, 1)) + np.arange(6144, dtype=np.float32)[:, None]
    onnx.save(dense(weight), "m.onnx", save_as_external_data=external, location="w.data")
    onnx.save(dense(), "tiny.onnx")
    code = """import numpy as np, tensmith
def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
tensmith.compile("tiny.onnx")
before = peak()
tensmith.compile("m.onnx")(np.ones((1, 6144), np.float32))
print(peak() - before)"""
    assert int(python(code)) < 1.3 * weight.nbytes
