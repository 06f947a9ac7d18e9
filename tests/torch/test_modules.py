"""Modules as sources, and `tensmith.export`."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import tensmith
from examples import resnet
from tensmith.tools.measure.sessions import Sessions
from tests.support import assert_same, onnxruntime_outputs
from tests.tools.measure import crashes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 5))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 6)

    def forward(self, ids, scale=1.0, mask=None):
        states = self.table(ids) * mask[..., None] * scale
        return {"states": states, "pooled": states.sum(1)}


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] > 4 else -x


def test_a_module_is_compiled_for_any_size_and_left_as_it_was():
    module, x = small_network().train(), torch.randn(1, 3, 9, 8)
    before, random_state = copy.deepcopy(module), torch.get_rng_state()
    model = tensmith.compile(module, example_inputs=(x,), strict=True)
    assert all(part.training for part in module.modules()) and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    for given in (x, torch.randn(3, 3, 5, 11)):
        torch.testing.assert_close(model(given), before.eval()(given))
    with pytest.raises(tensmith.InputError, match="gradients"):
        model(x.requires_grad_())


def test_keyword_inputs_and_named_outputs():
    module, ids = Masked(), torch.randint(0, 20, (2, 7))
    result = tensmith.optimize(module, example_inputs={"ids": ids, "scale": 0.5, "mask": ids > 5}, seconds=0)
    assert [port.name for port in (*result.model.graph.input, *result.model.graph.output)] == [
        *("ids", "mask"),
        *("states", "pooled"),
    ]
    ids = torch.randint(0, 20, (3, 2))
    found = onnxruntime_outputs(result.model, {"ids": ids.numpy(), "mask": ids.numpy() > 5})
    assert_same(found[1], module(ids, 0.5, ids > 5)["pooled"].detach())


def test_an_axis_that_the_module_branches_on_is_fixed():
    model = tensmith.compile(Branching(), example_inputs=torch.randn(2, 7))
    assert_same(model(np.ones((5, 7), np.float32)), np.full((5, 7), 2, np.float32))
    with pytest.raises(tensmith.InputError, match="shape"):
        model(torch.randn(2, 3))


def test_a_branch_on_values_is_refused():
    class OnValues(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(tensmith.UnsupportedError, match="cannot export"):
        tensmith.compile(OnValues(), example_inputs=torch.randn(3))


def test_verify_takes_a_module():
    assert tensmith.verify(nn.Linear(3, 2), example_inputs=torch.randn(4, 3)).shapes == {"input": (4, 3)}


@pytest.mark.parametrize("opset", [13, 20])
def test_export_with_names_axes_and_opset(tmp_path, opset):
    module, axes = small_network().eval(), {"image": {0: "batch", 3: "width"}, "scores": {0: "batch"}}
    options = {"dynamic_axes": axes, "opset": opset, "input_names": ["image"], "output_names": ["scores"]}
    tensmith.export(module, (torch.randn(1, 3, 8, 8),), tmp_path / "m.onnx", **options)
    model, x = onnx.load(tmp_path / "m.onnx"), torch.randn(4, 3, 8, 5)
    assert [d.dim_param or d.dim_value for d in model.graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        3,
        8,
        "width",
    ]
    assert (model.opset_import[0].version, model.graph.output[0].name) == (opset, "scores")
    assert_same(onnxruntime_outputs(model, {"image": x.numpy()})[0], module(x).detach())


@pytest.mark.parametrize(("opset", "error"), [(13, tensmith.CheckError), (None, tensmith.ModelError)])
def test_an_export_that_holds_only_at_the_example_is_not_written(tmp_path, opset, error):
    with pytest.raises(error):
        tensmith.export(Branching(), torch.randn(2, 7), tmp_path / "m.onnx", dynamic_axes={"x": [1]}, opset=opset)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("example", "options", "words"),
    [
        (None, {}, "needs example_inputs"),
        (torch.ones(2, 4), {}, r"fails on inputs of shape \(2, 4\)"),
        (torch.ones(2, 3), {"dynamic_axes": {"x": [0]}}, 'the model has "input", "output"'),
        (torch.ones(2, 3), {"dynamic_axes": {"input": [2]}}, "no axis"),
        (torch.ones(2, 3), {"input_names": ["a", "b"]}, "1 input tensor"),
        (torch.ones(2, 3), {"opset": 99}, "opset must be"),
    ],
)
def test_bad_arguments(example, options, words):
    with pytest.raises(tensmith.InputError, match=words):
        tensmith.export(nn.Linear(3, 2), example, **options)


def test_the_resnet_example(capsys):
    assert resnet.main(["--depth", "26", "--width", "2", "--size", "32"]) == 0
    assert "the check passed" in capsys.readouterr().out


def test_an_export_that_crashes_onnxruntime_is_written_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(Sessions, "run", crashes.die)
    with pytest.warns(UserWarning, match=crashes.KILLED):
        tensmith.export(torch.nn.Linear(3, 2), torch.randn(2, 3), tmp_path / "m.onnx", opset=13)
    assert (tmp_path / "m.onnx").exists()
