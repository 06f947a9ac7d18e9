"""The command, and the four files as a C toolchain sees them."""

import json
import re
import shutil
import subprocess
import sys
from functools import cache

import llvmlite.binding as llvm
import numpy as np
import onnx
import pytest

from tensmith.backends.cpu.isa import INSTRUCTION_SETS
from tensmith.backends.cpu.library import processor
from tensmith.runtime.system import host_architecture
from tests.backends.cpu.library.harness import build, cc, needs_cc
from tests.cli.test_commands import tensmith  # noqa: F401  (a fixture)
from tests.runtime.test_stream import appending, compiled, tokens
from tests.support import assert_same, onnxruntime_outputs, parse, random

# ruff: noqa: F811

STRICT = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"
HOSTILE = 'a*/ #error "x" ??/ \\ /* %s%n $name é'


def layers():
    text = """g (float[n, 16, h, w] x, int64[k] ids) => (y, z) {
        c = Conv<pads=[1, 1, 1, 1]>(x, filters)  r = Relu(c)  y = Softmax<axis=1>(r)  z = Gather(table, ids) }"""
    proto = parse(text, filters=random(32, 16, 3, 3) / 9, table=random(9, 2))
    proto.graph.input[1].name = proto.graph.node[-1].input[1] = proto.graph.node[-1].name = HOSTILE
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    return proto


@cache
def example(make, name):
    folder = build(make(), "--threads", "3", name=name)
    cc(
        folder,
        *STRICT,
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "example.c",
        "model.o",
        "-oexample",
    )
    return folder


def run(folder, *arguments, launcher=(), program="./example"):
    return subprocess.run([*launcher, program, "model.weights", *arguments], cwd=folder, capture_output=True, text=True)


def check_example(folder, x, **how):
    np.save(folder / "x.npy", x)
    np.save(folder / "ids.npy", ids := np.array([8, -2, 0]))
    result = run(folder, "x.npy", "ids.npy", "y.npy", "z.npy", **how)
    assert (result.returncode, result.stderr) == (0, "")
    feeds = {"x": np.ascontiguousarray(x, "f"), HOSTILE: ids}
    for name, expected in zip("yz", onnxruntime_outputs(layers(), feeds), strict=True):
        assert_same(np.load(folder / f"{name}.npy"), expected)


@needs_cc
def test_the_example_is_clean_under_the_sanitizers_on_files_as_people_save_them():
    folder, x = example(layers, "my-net.v2"), random(2, 16, 19, 23)
    for saved in x, np.asfortranarray(x), x.astype(">f4"):
        check_example(folder, saved)
    with (folder / "x.npy").open("wb") as file:
        np.lib.format.write_array(file, x, (2, 0))
    assert run(folder, "x.npy", "ids.npy", "first.npy").returncode == 0
    assert (folder / "first.npy").read_bytes() == (folder / "y.npy").read_bytes()


@needs_cc
def test_the_example_reports_bad_files_and_leaks_nothing():
    folder = example(layers, "my-net.v2")
    np.save(folder / "x.npy", random(1, 16, 3, 3))
    np.save(folder / "far.npy", np.array([9]))
    np.save(folder / "words.npy", np.array(["a"]))
    whole = (folder / "far.npy").read_bytes()
    (folder / "short.npy").write_bytes(whole[:-1])
    (folder / "huge.npy").write_bytes(whole.replace(b"(1,), }" + b" " * 18, b"(4611686018427387904,), }"))
    (folder / "torn.npy").write_bytes(whole.replace(b"(1,), }", b"(1,    "))
    for second, message in {
        "far.npy": f'my_net_v2: node "{HOSTILE}": index 9 is out of range for an axis of size 9',
        "x.npy": f'my_net_v2: input "{HOSTILE}" is float32; the model expects int64',
        "words.npy": "words.npy: its elements are not plain numbers",
        "short.npy": "short.npy: it is truncated",
        "huge.npy": "huge.npy: it is too large",
        "torn.npy": "torn.npy: its header is damaged",
        "model.h": "model.h: it is not a .npy file",
        "none.npy": "none.npy: No such file or directory",
    }.items():
        result = run(folder, "x.npy", second, "out.npy")
        assert (result.returncode, result.stderr) == (1, f"{message}\n")
    assert run(folder, "x.npy").returncode == 2 and not (folder / "out.npy").exists()


@needs_cc
def test_the_example_streams():
    folder, python, files = example(appending, "decoder"), compiled(appending).stream(), []
    for step, count in enumerate([60, 1, 9, 1]):
        np.save(folder / f"ids{step}.npy", tokens(2, count, step)["ids"])
        files += [f"ids{step}.npy", f"logits{step}.npy"]
    result = run(folder, "--stream", *files)
    assert (result.returncode, result.stderr) == (0, "")
    for given, found in zip(files[::2], files[1::2], strict=True):
        expected = python.run({"ids": np.load(folder / given)})["logits"]
        assert_same(np.load(folder / found), expected)


@needs_cc
@pytest.mark.skipif(sys.platform != "linux", reason="the options are those of GNU's linker")
def test_each_allocation_may_fail_and_the_stream_goes_on():
    folder = example(appending, "decoder")
    (folder / "scarce.c").write_text("""
        #include <stdlib.h>
        #include <string.h>
        #include "model.h"
        static int left;
        void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
        void *__wrap_malloc(size_t n) { return left-- ? __real_malloc(n) : NULL; }
        void *__wrap_calloc(size_t n, size_t m) { return left-- ? __real_calloc(n, m) : NULL; }
        #define PERSIST(call) do status = call; while (status == TENSMITH_NO_MEMORY); if (status) return status
        int main(void) {
            int64_t ids[60] = {3, 1, 4};
            float first[60 * 50];
            for (int failing = -1, status; failing < 0 || left < 0; failing++) {
                left = failing < 0 ? -2 : failing;
                decoder_handle *model, *stream, *copy;
                tensmith_tensor in[3] = {{ids, sizeof ids, TENSMITH_INT64, 2, {1, 60}}}, out[3] = {{0}};
                PERSIST(decoder_load("model.weights", 2, &model, NULL));
                PERSIST(decoder_stream(model, &stream, NULL));
                PERSIST(decoder_run(stream, in, out, NULL));
                PERSIST(decoder_stream(stream, &copy, NULL));
                PERSIST(decoder_run(copy, in, out, NULL));
                if (failing < 0) memcpy(first, out->data, sizeof first);
                if (memcmp(first, out->data, sizeof first) || (left >= 0 && failing < 15)) return 99;
                free(out->data), decoder_free(model), decoder_free(stream), decoder_free(copy);
            }
        }""")
    cc(folder, "-fsanitize=address", "-Wl,--wrap=malloc,--wrap=calloc", "scarce.c", "model.o", "-oscarce")
    result = run(folder, program="./scarce")
    assert (result.returncode, result.stderr) == (0, "")


@needs_cc
@pytest.mark.parametrize("language", ["c", "c++"])
def test_two_models_link_into_one_program(tmp_path, language):
    first, second = example(layers, "my-net.v2"), example(appending, "decoder")
    (tmp_path / "two.c").write_text(f"""
        #include "{first}/model.h"
        #include "{second}/model.h"
        int main(void) {{
            my_net_v2_handle *a, *unused;
            decoder_handle *b;
            int status = my_net_v2_load("{first}/model.weights", 2, &a, NULL);
            status += decoder_load("{second}/model.weights", 2, &b, NULL);
            status += my_net_v2_load("{second}/model.weights", 2, &unused, NULL) != TENSMITH_BAD_WEIGHTS;
            my_net_v2_free(a);
            decoder_free(b);
            return status + (decoder_inputs[decoder_input_count].name != NULL);
        }}""")
    objects = first / "model.o", second / "model.o"
    cc(tmp_path, *STRICT[1:], "-x", language, "two.c", "-x", "none", *objects, "-otwo")
    assert subprocess.run(tmp_path / "two").returncode == 0


@needs_cc
@pytest.mark.skipif(sys.platform != "linux", reason="the options are those of GNU's linker")
def test_it_needs_only_the_c_library_and_shows_only_its_own_names(tmp_path):
    text = """g (double[n] x, float16[n] h, int64[n] a) => (y, z, b) {
        s = Sin(x)  p = Pow(s, x)  e = Erf(p)  y = Mod<fmod=1>(e, x)  t = Tan(h)  z = Round(t)  b = Div(a, a) }"""
    folder = build(parse(text), "--cpu", "plain", "--name", "Odd_1")
    cc(folder, "-shared", "-nodefaultlibs", "-Wl,--no-undefined,-z,text,--fatal-warnings", "model.o", "-lc", "-oodd.so")
    shown = subprocess.run(["nm", "-g", "--defined-only", "model.o"], cwd=folder, capture_output=True, text=True).stdout
    assert {line.split()[-1] for line in shown.splitlines()} == {
        f"Odd_1_{name}" for name in ("load", "shapes", "run", "stream", "free", "inputs", "outputs")
    }


@pytest.mark.parametrize(
    ("cpu", "system", "start", "called"),
    [
        ("neondot", "linux", b"\x7fELF", "getauxval"),
        ("neondot", "macos", b"\xcf\xfa\xed\xfe\x0c\0\0\x01", "_sysctlbyname"),
        ("avx2", "macos", b"\xcf\xfa\xed\xfe\x07\0\0\x01", "___error"),
        ("avx2", "windows", b"\x64\x86", "MapViewOfFile"),
    ],
)
def test_objects_for_other_systems(cpu, system, start, called):
    code = (
        build(parse("g (float[n] x) => (y) { y = Relu(x) }"), "--cpu", cpu, "--system", system) / "model.o"
    ).read_bytes()
    assert code.startswith(start) and called.encode() in code and b"model_run" in code
    assert sum(section.size() for section in llvm.ObjectFileRef.from_data(code).sections() if section.is_text()) > 5000


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="it takes qemu-aarch64 and a cross compiler",
)
def test_a_library_for_arm_under_emulation():
    folder = build(layers(), "--cpu", "neondot", "--system", "linux")
    cc(folder, *STRICT, "-static", "example.c", "model.o", "-oexample", compiler="aarch64-linux-gnu-gcc")
    check_example(folder, random(2, 16, 19, 23), launcher=["qemu-aarch64", "-cpu", "neoverse-n1"])
    result = run(folder, "x.npy", "ids.npy", "y.npy", launcher=["qemu-aarch64", "-cpu", "cortex-a72"])
    assert result.returncode == 1 and "the processor lacks dotprod" in result.stderr


@needs_cc
@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or host_architecture() != "x86_64", reason="it takes x86-64 and qemu"
)
def test_an_old_x86_processor_gets_an_error_and_no_illegal_instruction():
    folder = build(layers(), "--cpu", "avx2")
    cc(folder, "example.c", "model.o", "-oexample")
    result = run(folder, "x.npy", "ids.npy", "y.npy", launcher=["qemu-x86_64", "-cpu", "core2duo"])
    assert result.returncode == 1 and "the processor lacks avx2 fma f16c bmi bmi2;" in result.stderr


def test_every_feature_of_an_instruction_set_can_be_checked():
    for row in INSTRUCTION_SETS.values():
        assert set(row.features) <= (processor.CPUID if row.architecture == "x86_64" else processor.ARM_FEATURES).keys()


def test_the_command_reports_what_it_wrote(tensmith, tmp_path):
    onnx.save(appending(), "2-b.onnx")
    summary = json.loads(tensmith("build 2-b.onnx --library out/模型 --json").out)
    assert (summary["name"], summary["carry"]["present.0.key"]) == ("model_2_b", "past_key_values.0.key")
    assert {file.name for file in (tmp_path / "out/模型").iterdir()} == {
        "model.o",
        "model.h",
        "model.weights",
        "example.c",
    }
    header = (tmp_path / "out/模型/model.h").read_text()
    assert re.search(r'1  "past_key_values.0.key": float32 \(batch, 2, past, 12\), carried', header)


def test_a_model_that_needs_python_is_refused_by_its_nodes_and_nothing_is_lost(tensmith, tmp_path):
    assert tensmith("build m.onnx --library out").status == 0
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    text = """g (float[n] x, bool c, string[n] words) => (y, z) { [joining] z = StringConcat(words, words)
        y = If(c) <then_branch = t () => (u) { [sorting] u = Unique(x) }, else_branch = e () => (u) { u = Neg(x) }> }"""
    onnx.save(parse(text, opset=20), "p.onnx")
    result = tensmith("build p.onnx --library out")
    assert result.status == 2 and all(f'"{name}"' in result.err for name in ("joining", "sorting", "words", "z"))
    assert before == {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either -o FILE"),
        ("-o m.tsm --library out", "either -o FILE"),
        ("-o m.tsm --name a", "are for a --library"),
        ("--library m.onnx", "is a file"),
        ("--library m.onnx/deeper", "cannot make the folder"),
        ("--library out --name 2a", "--name must be"),
        ("--library out --system plan9", "--system takes"),
        ("--library out --cpu neon --system windows", "must be for x86-64"),
        ("--library out --carry y", "--carry takes"),
        ("--library out --carry none=x", 'no output "none"'),
        ("--library out --memory-limit 9MB", "needs Python"),
    ],
)
def test_bad_options(tensmith, tmp_path, options, message):
    result = tensmith(f"build m.onnx {options}")
    assert result.status == 2 and message in " ".join(result.err.split()) and not (tmp_path / "out").exists()
