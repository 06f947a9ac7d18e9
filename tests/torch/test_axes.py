"""Which axes of a module stay dynamic. The exports run in ONNX Runtime, which is quicker than compiling each."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensmith
from tensmith.frontend.axes import input_axes
from tensmith.frontend.source import load_source
from tests.support import assert_same, onnxruntime_outputs


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def exported(module, example):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        proto = load_source(module, example).proto
    axes = {name: list(own.values()) for name, own in input_axes(proto).items()}
    return proto, axes, "".join(str(each.message) for each in caught if "fixed" in str(each.message))


def shortcuts(x):
    assert x.shape[0] < 100
    if x.shape[1] > 50:
        raise ValueError("too long")
    return x.cumsum(1) if x.shape[1] > 1 and x.shape[0] > 0 else x


def padded(x, y):
    return x * (y if x.shape[1] == y.shape[1] else nn.functional.pad(y, (0, x.shape[1] - y.shape[1])))


@pytest.mark.parametrize(
    ("function", "example", "others"),
    [(shortcuts, [(1, 1)], [[(3, 7)], [(1, 1)]]), (padded, [(2, 5), (2, 5)], [[(3, 7), (3, 2)], [(1, 4), (1, 4)]])],
)
def test_checks_shortcuts_and_chance_fix_no_axis(function, example, others):
    proto, _, said = exported(Calling(function), tuple(map(torch.zeros, example)))
    assert not said
    for shapes in others:
        tensors = list(map(torch.randn, shapes))
        assert_same(
            onnxruntime_outputs(proto, dict(zip("xy", map(np.asarray, tensors), strict=False)))[0], function(*tensors)
        )


@pytest.mark.parametrize(
    ("function", "dynamic", "words"),
    [
        (lambda x: x * 2 if x.shape[1] > 1 else -x, ["batch"], "x.shape[1] > 1"),
        (lambda x: x[:, :9] if x.shape[1] > 9 else x + 0, ["batch"], "x.shape[1] > 9"),
        (lambda x: x.view(1, 6) + 1, [], "x.view(1, 6)"),
    ],
)
def test_a_fixed_axis_is_reported_with_its_line(function, dynamic, words):
    _, axes, said = exported(Calling(function), torch.zeros(1, 6))
    assert axes == {"x": dynamic}
    assert 'axis 1 of "x"' in said and "6 by " in said and words in said
    assert f"test_axes.py:{function.__code__.co_firstlineno}" in said


def test_dynamic_axes_makes_it_an_error():
    module = Calling(lambda x: x + torch.ones(6))
    with pytest.raises(tensmith.ModelError, match=r'axis 1 of "x" is fixed at 6 by .*torch\.ones\(6\)'):
        tensmith.compile(module, example_inputs=torch.zeros(1, 6), dynamic_axes={"x": [0, 1]})
    with warnings.catch_warnings(action="error"):
        model = tensmith.compile(module, example_inputs=torch.zeros(1, 6), dynamic_axes={"x": {0: "rows"}})
    assert model.inputs[0].shape == ("rows", 6)


def test_axes_that_the_module_compares_must_stay_equal():
    module = Calling(lambda x, y: x.sum(0) + y.sum(0) if x.shape[0] == y.shape[0] else x.sum(0))
    model = tensmith.compile(module, example_inputs=(torch.ones(2), torch.ones(2)))
    assert model(torch.ones(5), torch.ones(5)) == 10
    with pytest.raises(tensmith.InputError, match="must equal"):
        model(torch.ones(5), torch.ones(4))


def test_a_language_model_from_one_sentence():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=30, bos_token_id=0, eos_token_id=0)
    module, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(30, (1, 6))
    proto, axes, said = exported(module, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    assert not said and axes == {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}
    for shape in [(3, 11), (1, 1)]:
        feeds = {"input_ids": torch.randint(30, shape), "attention_mask": torch.ones(shape).long()}
        feeds["attention_mask"][1:, 7:] = 0
        found = onnxruntime_outputs(proto, {name: x.numpy() for name, x in feeds.items()})[0]
        assert_same(found, module(**feeds).logits.detach())


def test_a_module_that_cannot_be_exported_gets_two_lines():
    with pytest.raises(tensmith.UnsupportedError) as caught:
        tensmith.compile(Calling(lambda x: x if x.sum() > 0 else -x), example_inputs=torch.randn(3))
    where, why = str(caught.value).splitlines()
    assert "x.sum() > 0" in where and "values of a tensor" in why and "torch.compile" in why
