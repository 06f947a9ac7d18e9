"""`compile_module`, and calling a compiled model as its module is called."""

import copy
import pickle
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensmith
from examples import pytorch_int8
from tensmith.frontend import pytorch
from tensmith.torch import compile_module
from tensmith.torch.watching import Contents


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def exports(monkeypatch):
    made, written = [], pytorch.written
    monkeypatch.setattr(pytorch, "written", lambda *arguments: made.append(None) or written(*arguments))
    return made


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, shift=None, scale=1.0, as_tuple=False):
        y = self.layer(x if shift is None else x + shift) * scale
        return (y, None) if as_tuple else {"y": y, "kind": "scaled"}

    def twice(self, x):
        return self(self(x)["y"])["y"]


def same(found, expected):
    assert type(found) is type(expected) and found.keys() == expected.keys() and found["kind"] == expected["kind"]
    torch.testing.assert_close(found["y"], expected["y"])


def test_a_model_takes_the_arguments_of_its_module():
    module, x, shift = Scaled(), torch.randn(3, 16), torch.randn(3, 16)
    model = pickle.loads(pickle.dumps(tensmith.compile(module, example_inputs={"shift": shift, "x": x, "scale": 2})))
    expected = module(x, shift, 2)["y"]
    for found in (model(x, shift, 2), model(x, scale=2, shift=shift, as_tuple=False), model(shift, x)):
        torch.testing.assert_close(found, expected)
    for given, words in [
        ({"shfit": shift, "scale": 2}, 'no argument "shfit"; it takes "shift", "x", "scale"'),
        ({"shift": shift}, '"scale" is missing; the model takes "shift", "x", "scale"'),
        ({"shift": shift, "scale": 3}, '"scale" is 3, but the model was compiled for 2'),
        ({"x": x}, "both by position and by keyword"),
    ]:
        with pytest.raises(tensmith.InputError, match=words):
            model(x, **given)


def test_each_form_of_call_is_compiled_once_and_changes_are_noticed(exports):
    module, seen = Scaled().eval(), []
    module.register_forward_hook(lambda _, __, result: result | {"y": result["y"] + 1})
    compiled = compile_module(module)
    compiled.register_forward_hook(lambda *_: seen.append(None))
    assert isinstance(compiled, Scaled) and compiled.state_dict().keys() == module.state_dict().keys() and not exports
    for rows in (1, 5):
        x = torch.randn(rows, 16)
        same(compiled(x), module(x))
        same(compiled(scale=0.5, x=x, shift=x), module(x, x, 0.5))
    torch.testing.assert_close(compiled.twice(x), module.twice(x))
    assert (len(exports), len(seen)) == (2, 6)
    compiled.layer.weight[3, 5] += 1
    same(compiled(x), module(x))
    with pytest.raises(tensmith.InputError, match='no argument "scal"; it takes "x", "shift", "scale", "as_tuple"'):
        compiled(x, scal=2)
    with pytest.raises(tensmith.InputError, match='"x" is missing'):
        compiled(scale=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m[0], "negative_slope", 0.5),
        lambda m: setattr(m.config, "scale", 3),
        lambda m: setattr(m, "table", torch.ones(3)),
        lambda m: m.table.add_(1),
        lambda m: m[0].register_forward_hook(lambda _, x, y: -y),
        lambda m: setattr(m[1], "bias", nn.Parameter(m[1].bias.clone())),
        lambda m: m.append(nn.ReLU()),
    ],
)
def test_changed_settings_are_noticed_but_not_the_mode(change):
    module = nn.Sequential(nn.LeakyReLU(), nn.Linear(3, 3))
    module.config, module.table = SimpleNamespace(scale=2), torch.zeros(3)
    contents = Contents(module)
    module.eval()
    assert contents.hold()
    change(module)
    assert not contents.hold()


@dataclass
class Found:
    rows: int
    inner: object


def test_any_class_of_result_and_of_mapping():
    class Local:
        def __init__(self, total):
            self.total = total

    class Module(nn.Module):
        def forward(self, features, note=None):
            return Found(features["x"].shape[0], [Local(features["x"].sum(1)), features["name"]])

    compiled = compile_module(Module().eval(), (UserDict(x=torch.randn(2, 3), name="a"),))
    found = compiled({"x": (x := torch.randn(5, 7)), "name": "a"})
    assert (found.rows, type(found.inner[0]), found.inner[1]) == (5, Local, "a")
    torch.testing.assert_close(found.inner[0].total, x.sum(1))
    with pytest.warns(UserWarning, match="leaves this call of the module to PyTorch"):
        assert compiled({"x": x, "name": "b"}, note=object()).inner[1] == "b"


def test_a_module_with_state_is_refused():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            return x + self.count.add_(1)

    with pytest.raises(tensmith.UnsupportedError, match="writes into its buffers"):
        compile_module(Counter(), torch.ones(2))


def test_it_drops_into_a_pipeline(exports):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=8, initializer_range=0.5, **sizes)
    module = transformers.BertForSequenceClassification(config).eval()
    compiled = compile_module(module)
    texts = ["good film", "bad bad bad film good", "", "film good bad"]
    for batch_size in (1, 3):
        found, expected = (
            transformers.pipeline("text-classification", model=each, tokenizer=tokenizer)(texts, batch_size=batch_size)
            for each in (compiled, module)
        )
        assert [row["label"] for row in found] == [row["label"] for row in expected]
        np.testing.assert_allclose([row["score"] for row in found], [row["score"] for row in expected], rtol=1e-5)
    assert len(exports) == 1 and compiled.config is module.config
    with pytest.raises(tensmith.InputError, match='no argument "attention_masks"'):
        compiled(input_ids=torch.ones(1, 2).long(), attention_masks=torch.ones(1, 2))


def test_a_quantized_module_stands_in_too():
    module, x = Scaled().eval(), torch.randn(5, 16)
    loader = DataLoader(TensorDataset(torch.randn(32, 16), torch.zeros(32)), batch_size=8)
    result = tensmith.quantize(module, "weights", loader, aim="size", seconds=0)
    expected = tensmith.compile(result)(x=x)
    assert 1e-4 < (expected - module(x)["y"]).abs().max() < 0.05
    compiled = copy.deepcopy(compile_module(result))
    same(compiled(x), {"y": expected, "kind": "scaled"})
    torch.testing.assert_close(compiled(x, as_tuple=True), (expected, None))
    with pytest.warns(UserWarning, match="original weights"):
        same(compiled(x, scale=3.0), module(x, scale=3.0))
    assert pickle.loads(pickle.dumps(result)) == result


def test_the_int8_example(capsys):
    with torch.enable_grad():
        assert pytorch_int8.main(["--width", "8", "--samples", "256", "--seconds", "0.01"]) == 0
    assert "int8" in capsys.readouterr().out
