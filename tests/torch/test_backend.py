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


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(11, 64), nn.Linear(64, 64)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.layer(self.table(ids)).view(batch, length, 2, -1)
        return x.softmax(1) if length < 10 else x.mean(1)


@torch.no_grad()
def test_a_graph_is_compiled_once_and_its_branches_share_weights(compilations):
    module = Tagger()
    compiled = torch.compile(module, backend="tensmith")
    for shape, count in [((3, 3), 1), ((3, 7), 1), ((5, 2), 1), ((1, 4), 1), ((1, 1), 1), ((2, 13), 2), ((4, 5), 2)]:
        ids = torch.randint(11, shape)
        torch.testing.assert_close(compiled(ids), module(ids))
        assert len(compilations) == count
    first, second = (model._executors[0].program.weights for model in compilations)
    assert first is second
    assert first.nbytes < 1.2 * sum(weight.nbytes for weight in module.parameters())


@torch.no_grad()
def test_a_size_of_one_that_changes_the_meaning_gets_its_own_compilation():
    def function(x):
        return x.squeeze().softmax(0)

    compiled = torch.compile(function, backend="tensmith")
    for x in (torch.randn(3, 4), torch.randn(1, 4)):
        torch.testing.assert_close(compiled(x), function(x))


@torch.no_grad()
def test_sizes_cross_a_graph_break(compilations):
    def function(x):
        y, count = x.relu(), x.shape[0] * x.shape[1]
        torch._dynamo.graph_break()
        return y, count

    compiled = torch.compile(function, backend="tensmith")
    for x in (torch.randn(3, 4), torch.randn(5, 2)):
        torch.testing.assert_close(compiled(x), function(x))
    assert len(compilations) == 1
