import filecmp
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensmith
from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.compiler.entry import programs_for_file
from tensmith.frontend.source import load_source
from tensmith.options import Options
from tensmith.runtime import built, container
from tensmith.runtime.memory import aligned_copy
from tensmith.runtime.system import host_architecture
from tests.runtime.models import WEIGHT, broadcasting, dense, eventful, eventful_feeds, python, squeezing
from tests.support import assert_same, onnxruntime_outputs, parse, random, reads_proc


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a 模型.tsm"


def saved(model, path):
    tensmith.compile(model).save(path)
    return tensmith.load(path)


def assert_eventful(model):
    for feeds in eventful_feeds(3, 3), eventful_feeds(1, 13):
        *numbers, words = model.run(feeds).values()
        for found, expected in zip(numbers, onnxruntime_outputs(eventful(), feeds), strict=False):
            assert_same(found, expected)
        assert words.tolist() == ["one", "二"]


def test_a_loaded_model_runs_every_kind_of_step_and_saves_again_unchanged(path):
    compiled, loaded = tensmith.compile(eventful()), saved(eventful(), path)
    assert (loaded.inputs, loaded.outputs, loaded.fallbacks) == (compiled.inputs, compiled.outputs, compiled.fallbacks)
    assert_eventful(loaded)
    loaded.save(again := path.with_name("again"))
    assert filecmp.cmp(path, again, shallow=False)


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_files_of_format_1_still_work(architecture):
    """They were built from `eventful` by the first release. Never build them again: users have files like them."""
    path = Path(__file__).parent / "data" / f"format-1-{architecture}.tsm"
    if (host_architecture(), sys.platform) != (architecture, "linux"):
        with pytest.raises(tensmith.UnsupportedError, match=f'is for "{architecture} linux"'):
            tensmith.load(path)
        return
    model = tensmith.load(path, threads=2)
    assert_eventful(model)
    many = eventful_feeds(3, 1) | {"x": random(100_003, 7)}  # Enough for the file's own thread pool to share.
    assert_same(model.run(many)["y"], onnxruntime_outputs(eventful(), many)[0])
    with pytest.raises(tensmith.InputError, match="index 9 is out of range"):
        model.run(many | {"rows": np.array([9, 0])})


@pytest.mark.skipif(
    (host_architecture(), sys.platform) != ("x86_64", "linux"), reason="they hold code for x86-64 Linux"
)
def test_models_pickled_by_the_first_release_still_get_further_programs(tmp_path, monkeypatch):
    """Of `broadcasting`: one holds its source, and two its path. Never pickle them again."""
    source, models = pickle.loads((Path(__file__).parent / "data" / "pickled-x86_64.pickle").read_bytes())
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(source)
    os.utime("m.onnx", ns=(0, 0))
    x = random(3, 7)
    for model in models:
        assert_same(model(x, x[:1]), (x + x[:1]) @ WEIGHT)


def test_narrow_floats_keep_their_type(path):
    model = saved(parse("g (bfloat16[n] x) => (bfloat16[n] y) { y = Neg(x) }"), path)
    x = random(5).astype(ml_dtypes.bfloat16)
    assert_same(model(x), -x)


def test_the_general_program_shares_the_weights(path):
    weight = random(300, 200)
    model = saved(broadcasting(weight), path)
    assert len(built.read(path)) == 2 and path.stat().st_size < 1.6 * weight.nbytes
    for x, z in (random(3, 300), random(3, 300, seed=1)), (random(1, 300), random(4, 300)):
        assert_same(model(x, z), (x + z) @ weight, atol=1e-4)
    with pytest.raises(tensmith.InputError, match="do not fit"):
        model(random(2, 300), random(3, 300))


def test_a_rank_that_was_not_built_is_refused_and_one_that_was_run_is_kept(path):
    compiled, inputs = tensmith.compile(squeezing()), (random(1, 3), random(2, 3))
    compiled.save(path)
    with pytest.raises(tensmith.UnsupportedError, match=r"Squeeze.*--shape"):
        list(map(tensmith.load(path), inputs))
    list(map(compiled, inputs))
    compiled.save(path)
    for x in inputs:
        assert_same(tensmith.load(path)(x), -x.squeeze())


def test_a_folded_default_cannot_be_supplied(path):
    model = saved(parse("g (float[n, 7] x, float[7, 5] w) => (float[n, 5] y) { y = MatMul(x, w) }", w=WEIGHT), path)
    assert_same(model(random(2, 7)), random(2, 7) @ WEIGHT)
    with pytest.raises(tensmith.UnsupportedError, match='"w" has a default'):
        model.run({"x": random(2, 7), "w": WEIGHT})


@pytest.mark.parametrize("cpu", INSTRUCTION_SETS)
def test_a_file_runs_or_is_refused_as_its_instruction_set_says(path, cpu):
    isa = INSTRUCTION_SETS[cpu]
    built.write(path, programs_for_file(load_source(dense()), Options(1, isa=isa)))
    if isa.runs_here():
        assert_same(tensmith.load(path)(random(9, 7)), np.maximum(random(9, 7) @ WEIGHT, 0))
    else:
        with pytest.raises(tensmith.UnsupportedError, match=r"lacks|is for"):
            tensmith.load(path)


def test_a_missing_feature_is_named(path):
    saved(dense(), path)
    (program,) = built.read(path)
    built.write(path, [replace(program, processor=replace(program.processor, features=("time-travel",)))])
    with pytest.raises(tensmith.UnsupportedError, match='lacks "time-travel"'):
        tensmith.load(path)


def test_damage_anywhere_is_noticed(path):
    saved(dense(random(64, 40)), path)
    data = path.read_bytes()
    for place in [*range(32), *range(32, len(data), 29), len(data) - 1]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        for spoiled in damaged, data[:place]:
            with pytest.raises(tensmith.ModelError, match=r"damaged|truncated|empty"):
                built.programs_in(aligned_copy(spoiled), "it")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (dense().SerializeToString(), "not a built file"),
        (pickle.dumps(print), "not a built file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\x89TSM\r\n\x1a\n\x02" + bytes(40), "format 2, which needs a newer release"),
        (b"".join(container.encoded([1])), "holds no program"),
    ],
    ids=range(5),
)
def test_another_kind_of_file_is_named(path, contents, cause):
    path.write_bytes(contents)
    with pytest.raises(tensmith.ModelError, match=cause):
        tensmith.load(path)


def test_compile_sends_a_built_file_to_load(path):
    saved(dense(), path)
    with pytest.raises(tensmith.ModelError, match=r"tensmith\.load"):
        tensmith.compile(path)


def test_a_file_is_saved_over_while_it_is_loaded(path):
    weight, x = random(600, 500), random(2, 600)
    models = [saved(dense(weight * sign), path) for sign in (1, -1)]
    models[0].save(path)
    for sign, model in zip((1, -1, 1), [*models, tensmith.load(path)], strict=True):
        assert_same(model(x), np.maximum(x @ weight * sign, 0), atol=1e-4)
    del models, model
    assert os.listdir(path.parent) == [path.name]


@reads_proc
def test_large_weights_are_mapped_until_the_model_is_dropped(path):
    model = saved(dense(random(600, 500)), path)
    assert str(path) in Path("/proc/self/maps").read_text()
    del model
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_running_a_file_imports_neither_onnx_nor_the_compiler(path):
    saved(broadcasting(), path)
    code = """import sys, numpy, tensmith
tensmith.load(sys.argv[1])(numpy.ones((1, 7), "f"), numpy.ones((2, 7), "f"))
print([name for name in ("onnx", "ml_dtypes", "tensmith.compiler.stages", "tensmith.ops") if name in sys.modules])"""
    assert python(code, path) == "[]"


def test_every_process_builds_the_same_bytes(path, tmp_path):
    onnx.save(eventful(), tmp_path / "m.onnx")
    saved(eventful(), path)
    code = "import tensmith; tensmith.compile('m.onnx').save('m.tsm')"
    python(code, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert filecmp.cmp(path, tmp_path / "m.tsm", shallow=False)
