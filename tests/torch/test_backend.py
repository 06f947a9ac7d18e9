import copy

import pytest
import torch
from torch import nn

import tensmith

pytestmark = pytest.mark.filterwarnings("error:Tensmith leaves")


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    models, compile = [], tensmith.compile

    def counted(*args, **options):
        models.append(compile(*args, **options))
        return models[-1]

    monkeypatch.setattr(tensmith, "compile", counted)
    return models


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.GELU(), nn.Linear(7, 3)).eval()


@torch.no_grad()
def test_one_compilation_serves_every_batch_size(compilations):
    module = network()
    compiled = torch.compile(module, backend="tensmith", dynamic=True)
    for batch in (4, 9, 2):
        x = torch.randn(batch, 5)
        torch.testing.assert_close(compiled(x), module(x))
    assert len(compilations) == 1


@torch.inference_mode()
def test_changed_weights_are_noticed(compilations):
    with torch.inference_mode(False):
        module = network()
    compiled, x = torch.compile(module, backend="tensmith"), torch.randn(4, 5)
    changes = (lambda: None, lambda: module[0].weight[3, 2].add_(1), lambda: module[3].bias.data.mul_(2), lambda: None)
    for change in changes:
        change()
        torch.testing.assert_close(compiled(x), module(x))
    assert len(compilations) == 3


def test_a_call_that_needs_gradients_gets_them(compilations):
    module, x = network(), torch.randn(4, 5)
    twin = copy.deepcopy(module)
    with pytest.warns(UserWarning, match="needs gradients"):
        torch.compile(module, backend="tensmith")(x).sum().backward()
    twin(x).sum().backward()
    torch.testing.assert_close(module[0].weight.grad, twin[0].weight.grad)
    assert not compilations
    torch.compiler.reset()
    with pytest.raises(tensmith.UnsupportedError, match="needs gradients"):
        torch.compile(module, backend="tensmith", options={"strict": True})(x)


@torch.no_grad()
def test_running_statistics_are_updated_once():
    module, x = network().train(), torch.randn(4, 5)
    twin = copy.deepcopy(module)
    with pytest.warns(UserWarning, match="writes into"):
        torch.testing.assert_close(torch.compile(module, backend="tensmith")(x), twin(x))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: nn.functional.dropout(x + 1), "random"),
        (lambda x: (x + 1, x[0]), "view"),
        (lambda x: x.add_(1) * 2, "writes"),
    ],
)
def test_a_graph_with_effects_is_left_to_pytorch(function, why):
    with pytest.warns(UserWarning, match=why):
        torch.compile(function, backend="tensmith")(torch.ones(3, 2))
