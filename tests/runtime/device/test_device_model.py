import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensmith
from benchmarks.gpu_check import checks
from benchmarks.gpu_check.kernels import CASES, Case, normal
from benchmarks.gpu_check.recorder import Recorder
from tensmith.runtime.device import graphs
from tensmith.runtime.device.device import open_device
from tensmith.runtime.device.vendors import INTERPRETER
from tensmith.tools.measure.profile import profile
from tensmith.torch import InstanceNormDropout, norm_dropout
from tests.backends.triton.harness import compiled, guarded_device
from tests.support import assert_same, onnxruntime_outputs, parse

TWO_KERNELS = Case("s = Softmax(x)  y = Softmax <axis = 0> (s)", {"x": normal(3, 20)}).model()


def expected(x):
    return torch.as_tensor(x).softmax(1).softmax(0).numpy()


def recorded(monkeypatch, **settings):
    api = Recorder.of_interpreter(monkeypatch)
    return compiled(TWO_KERNELS, guarded_device(api=api, graph="CUDAGraph", **settings)[0]), api


def test_a_replay_reads_new_inputs_and_overwrites_no_output(monkeypatch):
    model, api = recorded(monkeypatch)
    given = [torch.from_numpy(normal(3, 20, seed=n)) for n in range(4)]
    results = [model(x) for x in given]
    assert (len(api.captured), api.replays) == (1, 3)
    for x, y in zip(given, results, strict=True):
        assert_same(y.numpy(), expected(x))


def test_graphs_can_be_turned_off(monkeypatch):
    model, api = recorded(monkeypatch, graphs=False)
    for n in range(3):
        assert_same(model(x := normal(3, 20, seed=n)), expected(x))
    assert not api.captured


def captures_after_each(monkeypatch, batches):
    """And the grid of each graph's first kernel, which has a task for each row."""
    api = Recorder.of_interpreter(monkeypatch)
    device, bands = guarded_device(api=api, graph="CUDAGraph")
    case = Case("s = Softmax(x)  y = ReduceMax(s, first)", {"x": normal(1, 600)}, {"first": [0]})
    model, counts = compiled(case.model(), device), []
    for rows in batches:
        x = normal(rows, 600, seed=len(counts))
        assert_same(model(x), torch.from_numpy(x).softmax(1).amax(0, True).numpy())
        counts.append(len(api.captured))
    bands.assert_intact()
    return counts, [graph.calls[0][1] for graph in api.captured]


def test_a_graph_serves_a_range_of_sizes_and_outlives_the_arena(monkeypatch):
    counts, grids = captures_after_each(monkeypatch, [2, 3, 4, 6, 2, 7, 14, 5, 1])
    assert (counts, grids) == ([0, 1, 1, 1, 1, 2, 2, 2, 3], [6, 14, 4])


def test_a_size_that_stays_gets_a_graph_with_no_spare_blocks(monkeypatch):
    monkeypatch.setattr(graphs, "SETTLED", 2)
    assert captures_after_each(monkeypatch, [1, 1, 1, 1, 2, 2, 2, 2]) == ([0, 1, 1, 1, 2, 2, 3, 3], [1, 4, 2])


def test_only_so_many_graphs_are_kept(monkeypatch):
    monkeypatch.setattr(graphs, "KEPT_GRAPHS", 1)
    assert captures_after_each(monkeypatch, [1, 1, 5, 1])[0] == [0, 1, 2, 3]


def test_another_stream_waits_for_the_arena(monkeypatch):
    model, api = recorded(monkeypatch)
    kept = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: kept.append(tensor.data_ptr()))
    model(normal(3, 20))
    with api.stream(api.Stream()):
        model(normal(3, 20))
    (loaded,) = model._executors[0].segments.values()
    assert api.waits == [api.current] and loaded.engine.arena.data_ptr() in kept


def test_running_out_of_memory_leaves_the_model_usable(monkeypatch):
    device, _ = guarded_device()
    model = compiled(TWO_KERNELS, device)

    def scarce(self, count):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of...")

    model(normal(3, 20))
    with monkeypatch.context() as patch:
        plenty = type(device).bytes
        patch.setattr(
            type(device), "bytes", lambda self, count: (scarce if count == 20 * 4 * 8 + 64 else plenty)(self, count)
        )
        with pytest.raises(tensmith.InputError, match=r"out of memory.*2\.00 GiB.*smaller batch"):
            model(normal(8, 20))
    for rows in (3, 8):
        assert_same(model(x := normal(rows, 20)), expected(x))


@pytest.fixture(scope="module")
def model():
    return tensmith.compile(TWO_KERNELS, INTERPRETER)


def test_tensors_on_the_device_are_read_where_they_are(model):
    x = torch.from_numpy(normal(3, 20)).clone()
    y = model.run({"x": x})["y"]
    (loaded,) = model._executors[0].segments.values()
    assert loaded._filled_for[2] == [x.data_ptr(), y.data_ptr()]
    for awkward in (x.T.contiguous().T, torch.cat([x[0, :1], x.ravel()])[1:].view(3, 20)):
        assert_same(model(awkward).numpy(), expected(x))


def test_another_librarys_tensor_comes_through_dlpack(model, monkeypatch):
    x = torch.from_numpy(normal(3, 20))
    foreign = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    monkeypatch.setattr(torch, "from_dlpack", lambda value: x if value is foreign else None)
    assert_same(model(foreign).numpy(), expected(x))


def test_outputs_go_into_the_callers_arrays_and_tensors(model):
    x = normal(3, 20)
    for destination in (
        np.empty((3, 20), np.float32),
        torch.empty(20, 3).T,
        torch.inference_mode()(torch.empty)(3, 20),
    ):
        with torch.inference_mode():
            assert model.run({"x": x}, out={"y": destination})["y"] is destination
        assert_same(np.asarray(destination), expected(x))
    with pytest.raises(tensmith.InputError, match=r'out\["y"\] is float32 \(2, 20\); the output is float32 \(3, 20\)'):
        model.run({"x": x}, out={"y": torch.empty(2, 20)})


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.zeros(3, 21), r"has shape \(3, 21\)"),
        (torch.zeros(1, 2, 3, 4), r"has shape \(1, 2, 3, 4\)"),
        (torch.zeros(3, 20).double(), "is float64"),
        (torch.zeros(3, 20, device="meta"), "is on meta"),
        (torch.zeros(3, 20, dtype=torch.complex64), "cannot read"),
    ],
)
def test_a_wrong_tensor_is_named(model, x, words):
    with pytest.raises(tensmith.InputError, match=words):
        model(x)


def test_a_device_model_is_not_saved_or_pickled(model, tmp_path):
    for attempt in (lambda: model.save(tmp_path / "model.tsm"), lambda: copy.deepcopy(model)):
        with pytest.raises(tensmith.UnsupportedError, match="only a model for the CPU"):
            attempt()


def test_the_profiler_sees_each_kernel(model):
    assert [row.kind for row in profile(model, {"x": normal(3, 20)}, 1).kernels] == ["Softmax", "Softmax"]


@pytest.mark.parametrize("check", [checks.bad_index, checks.replays])
def test_the_checks_of_the_runtime_pass_in_the_interpreter(check):
    assert check(INTERPRETER, small=True)


def test_control_flow_fallbacks_and_sizes_from_data():
    source = parse(
        """g (float[n] x, int64 turns) => (float[n] y, float[t, n] all, int64[1, m] found, float[n] same) {
            y, all = Loop(turns, "", x) <body = b (int64 i, bool go, float[n] v) => (bool on, float[n] w, float[n] s) {
                on = Identity(go)  w = Add(v, x)  s = Neg(w) }>
            r = Relu(y)  found = NonZero(r)  same = Identity(x) }"""
    )
    feeds = {"x": normal(7), "turns": np.array(3)}
    tensors = {name: torch.from_numpy(x) for name, x in feeds.items()}
    found = list(tensmith.compile(source, INTERPRETER).run(tensors).values())
    for y, wanted in zip(found, onnxruntime_outputs(source, feeds), strict=True):
        assert_same(y.numpy(), wanted)
    assert found[-1].data_ptr() != tensors["x"].data_ptr()


@pytest.mark.parametrize("given", [np.asarray, torch.from_numpy])
def test_a_memory_limit_tiles_on_the_device(given):
    nodes = """a = Conv <pads = [1, 1, 1, 1]> (x, w)  n = InstanceNormalization(a, one, one)  r = Relu(n)
               y = Conv <pads = [1, 1, 1, 1]> (r, v)"""
    weights = {"w": normal(16, 2, 3, 3), "v": normal(1, 16, 3, 3), "one": np.ones(16, np.float32)}
    case = Case(nodes, {"x": normal(1, 2, 37, 29)}, weights)
    model = tensmith.compile(case.model(), INTERPRETER, memory_limit=100_000)
    found = model(given(case.feeds["x"]))
    assert model.tiling.tiles > 1
    checks.relative_error(found, onnxruntime_outputs(case.model(), case.feeds)[0], 1e-5)


def test_a_seed_gives_the_same_dropout_as_on_the_cpu():
    source = Case("y = Dropout(x, p, on)", {"x": normal(3, 50)}, {"p": np.float32(0.3), "on": np.True_}).model()
    here, there = (tensmith.compile(source, device, seed=5)(normal(3, 50)) for device in ("cpu", INTERPRETER))
    assert (here == 0).any()
    assert_same(there, here)


def test_instance_norm_dropout_and_its_gradient_run_as_device_kernels(monkeypatch):
    monkeypatch.setattr(norm_dropout, "_device_of", lambda x: INTERPRETER)
    assert checks.norm_with_dropout(INTERPRETER, small=True)
    x = torch.from_numpy(normal(2, 3, 5, 7)).half().contiguous(memory_format=torch.channels_last)
    checks.relative_error(InstanceNormDropout(3).eval()(x), torch.nn.functional.instance_norm(x.float()), 1e-3)


def pretend_cards(monkeypatch, *capabilities):
    cards = [SimpleNamespace(name="Card", major=a, minor=b, multi_processor_count=20) for a, b in capabilities]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)


@pytest.mark.parametrize(
    ("cards", "options", "words"),
    [
        ([], {"device": "cuda"}, r"finds no such device.*NVIDIA's driver.*tensmith\[gpu\]"),
        ([], {"device": "mlu"}, "torch_mlu cannot be imported.*MLU370"),
        ([], {"device": "tpu"}, 'no back end for device "tpu".*"cuda"'),
        ([], {"device": INTERPRETER, "precision": "fp8"}, "one of fp32, tf32, fp16, bf16"),
        ([(9, 0)], {"device": "cuda:1"}, "the last one is cuda:0"),
        ([(6, 1)], {"device": "cuda", "precision": "fp16"}, 'too old for precision "fp16"'),
    ],
)
def test_what_is_missing_is_an_error_that_says_what_to_do(monkeypatch, cards, options, words):
    pretend_cards(monkeypatch, *cards)
    monkeypatch.setitem(sys.modules, "torch_mlu", None)
    with pytest.raises(tensmith.TensmithError, match=words):
        tensmith.compile(TWO_KERNELS, **options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(tensmith.UnsupportedError, match=r"triton cannot be imported.*tensmith\[gpu\]"):
        tensmith.compile(CASES["softmax"].model(), "cuda")


def test_each_card_is_described_by_itself(monkeypatch):
    pretend_cards(monkeypatch, (6, 1), (8, 6))
    found = [open_device(name) for name in ("cuda", "cuda:1")]
    assert [(str(d.place), d.hardware.tensor_cores) for d in found] == [("cuda:0", False), ("cuda:1", True)]
