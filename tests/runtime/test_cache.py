import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.compiler import stages as compiler
from tensmith.frontend.snapshot import Snapshot
from tensmith.runtime import cache
from tests.runtime.models import WEIGHT, broadcasting, dense, python
from tests.support import assert_same, not_on_windows, random

X = random(3, 7)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path / "缓 存"))
    monkeypatch.delenv("TENSMITH_CACHE_MB")
    onnx.save(dense(), "m.onnx")
    return tmp_path / "缓 存" / "programs"


@pytest.fixture
def builds(monkeypatch):
    """Gains an item each time that the compiler runs."""
    calls, build = [], compiler.build_program
    monkeypatch.setattr(compiler, "build_program", lambda *given, **more: calls.append(1) or build(*given, **more))
    return calls


def assert_works(source="m.onnx", weight=WEIGHT, **options):
    assert_same(tensmith.compile(source, **options)(X), np.maximum(X @ weight, 0))


def test_the_same_content_is_compiled_once_wherever_it_comes_from(builds):
    onnx.save(dense(), "other.onnx")
    for source in "m.onnx", "m.onnx", "other.onnx", dense(), dense().SerializeToString():
        assert_works(source)
    assert len(builds) == 1


def test_a_hit_imports_neither_onnx_nor_the_compiler():
    assert_works()
    code = "import sys, tensmith; tensmith.compile('m.onnx'); print({'onnx', 'tensmith.ops'} & set(sys.modules))"
    assert python(code) == "set()"


def test_options_the_processor_and_the_compiler_are_in_the_key(builds, monkeypatch):
    for options in {}, {"threads": 77}, {"shapes": {"x": [9, 7]}}, {"strict": True}:
        assert_works(**options)
    for name in "host_features", "_compiler":
        monkeypatch.setattr(cache, name, lambda: ("another",))
        assert_works()
    assert len(builds) == 6


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_are_noticed_though_size_and_time_are_the_same(builds, external, tmp_path):
    onnx.save(dense(), "m.onnx", save_as_external_data=external, location="w.data", size_threshold=0)
    file = tmp_path / ("w.data" if external else "m.onnx")
    original, status = file.read_bytes(), file.stat()
    for weight in WEIGHT, -WEIGHT, WEIGHT, -WEIGHT:
        file.write_bytes(original.replace(WEIGHT.tobytes(), weight.tobytes()))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert_works(weight=weight)
    assert len(builds) == 2
    file.unlink()
    with pytest.raises(tensmith.ModelError, match="does not exist"):
        assert_works()


@pytest.mark.parametrize("columns", [9, 50_000])
def test_a_file_replaced_during_the_compile_poisons_nothing(monkeypatch, columns):
    old, new = (random(7, columns, seed=seed) for seed in (1, 2))
    onnx.save(dense(old), "m.onnx")
    with monkeypatch.context() as patch, suppress(tensmith.ModelError):
        patch.setattr(cache, "has_keys_like", lambda prefix: not onnx.save(dense(new), "m.onnx"))
        assert_works(weight=old)
    assert_works(weight=new)
    assert_works(dense(old), weight=old)


def test_every_chunk_of_a_large_file_counts(tmp_path):
    digests = set()
    for place in 0, 5 << 20, -1:
        data = bytearray(9 << 20)
        data[place] = 1
        (tmp_path / "large").write_bytes(data)
        digests.add(Snapshot.of_file(tmp_path / "large").model.digest)
    assert len(digests) == 3


def test_a_model_from_the_cache_can_get_further_programs_and_be_saved_and_pickled(builds):
    onnx.save(broadcasting(), "m.onnx")
    for _ in range(2):
        model = tensmith.compile("m.onnx")
        assert_same(model(X, X[:1]), (X + X[:1]) @ WEIGHT)
    assert len(builds) == 2
    model.save("m.tsm")
    for other in tensmith.load("m.tsm"), pickle.loads(pickle.dumps(model)):
        assert_same(other(X[:1], X), (X + X[:1]) @ WEIGHT)


@pytest.mark.parametrize("spoil", [lambda d: b"", lambda d: d[:-99], lambda d: d[:-99] + b"\xff" * 99])
def test_a_damaged_entry_is_replaced(builds, entries, spoil):
    assert_works()
    (entry,) = entries.iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert_works()
    assert_works()
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path / "m.onnx" / "cache"))  # Not even root can make this.
    assert_works()


@not_on_windows("numbers for users: there the folder's own permissions protect it")
def test_another_users_entry_is_not_run(monkeypatch, entries):
    cache.store("key", "code")
    if os.geteuid() == 0:
        os.chown(entries / "key.entry", 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.fetch("key") is None


def test_the_entries_used_last_are_kept_within_the_bound(monkeypatch, entries):
    monkeypatch.setenv("TENSMITH_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.store(key, bytes(300_000))
        os.utime(entries / f"{key}.entry", (age, age))
    (entries / "notes.txt").touch()
    assert cache.fetch("a")
    cache.store("d", bytes(300_000))
    cache.store("too large", bytes(2_000_000))
    assert sorted(path.stem for path in entries.iterdir()) == ["a", "c", "d", "notes"]


def test_zero_turns_it_off_and_nonsense_is_refused(monkeypatch, entries):
    monkeypatch.setenv("TENSMITH_CACHE_MB", "0")
    assert_works()
    assert not entries.exists()
    monkeypatch.setenv("TENSMITH_CACHE_MB", "lots")
    with pytest.raises(tensmith.InputError, match="TENSMITH_CACHE_MB"):
        assert_works()


def test_readers_among_writers_see_only_whole_entries(entries):
    def write_and_read(n):
        cache.store("key", np.full(300_000, n, np.int32))
        found = cache.fetch("key")
        return None if found is None else len(np.unique(found[::1000]))

    with ThreadPoolExecutor(6) as writers:
        seen = set(writers.map(write_and_read, range(36)))
    # Windows moves an entry that is in use aside, and a reader may miss it in that instant.
    assert seen == {1} or (sys.platform == "win32" and seen == {1, None})
    assert [path.name for path in entries.iterdir()] == ["key.entry"]


def test_an_entry_is_replaced_and_evicted_while_it_is_read(monkeypatch):
    held = []
    for n in range(3):
        cache.store("key", np.full(300_000, n, np.int32))
        held.append(cache.fetch("key"))
    monkeypatch.setenv("TENSMITH_CACHE_MB", "1")
    cache.store("other", "small")
    assert cache.fetch("key") is None and [np.unique(each).tolist() for each in held] == [[0], [1], [2]]


def test_a_writer_that_is_killed_leaves_no_entry_and_is_cleaned_up_after(entries):
    code = """import os
from tensmith.runtime import cache
os.replace = lambda *_: os._exit(9)
cache.store("key", bytes(100_000))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    (partial,) = entries.iterdir()
    assert cache.fetch("key") is None
    os.utime(partial, (0, 0))
    cache.store("key", "whole")
    assert cache.fetch("key") == "whole" and not partial.exists()
