"""The cache of exports, whose key must change with anything that changes a module's answers."""

import functools
import importlib
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import tensmith
from tensmith.frontend import pytorch
from tensmith.frontend.fingerprint import fingerprint

HELPERS = """
import torch
SCALE = 2
TABLE = {"shift": 1}
def scaled(x, by=1):
    return x * SCALE * by + TABLE["shift"]
class Offset:
    def __init__(self):
        self.amount = 5
class Half(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.share = 0.5
    def forward(self, x):
        return x * self.share
def unused():
    return open("file")
"""
NETWORK = """
import torch, cached_helpers
class Block(torch.nn.Linear):
    power = 1
    def __init__(self, *sizes):
        super().__init__(*sizes)
        open(__file__).close()
    def forward(self, x):
        x = cached_helpers.Half()(x) + cached_helpers.Offset().amount
        return torch.nn.functional.relu(cached_helpers.scaled(super().forward(x))) ** self.power
def make():
    torch.manual_seed(0)
    network = torch.nn.Sequential(Block(3, 3), torch.nn.Dropout(), cached_helpers.Half()).eval()
    network.register_buffer("hidden", torch.ones(3), persistent=False)
    network[0].config = Settings()
    return network
class Settings:
    def __init__(self):
        self.flags = {"a": [True]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the two files afresh, as another process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def loaded(old="", new=""):
        for name, text in (("cached_helpers", HELPERS), ("cached_network", NETWORK)):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("cached_network").make()

    yield loaded
    del sys.modules["cached_helpers"], sys.modules["cached_network"]


@pytest.mark.parametrize(
    "edit",
    [
        ("SCALE = 2", "SCALE = 2.0"),
        ('": 1', '": 2'),
        ("by=1", "by=2"),
        ("x * S", "x / S"),
        ("relu", "gelu"),
        ("r = 1", "r = 2"),
        ("amount = 5", "amount = 6"),
        ("self.share = 0.5", "self.share = 0.5 if self.training else 1"),
    ],
)
def test_an_edit_to_the_code_changes_the_key(load, edit):
    key = fingerprint(load())
    assert key and fingerprint(load()) == key != fingerprint(load(*edit)) is not None


@pytest.mark.parametrize(
    "change",
    [
        lambda m, _: m[0].weight.data[2, 1].add_(1e-6),
        lambda m, _: m.hidden.zero_(),
        lambda m, _: m[0].config.flags["a"].append(1),
        lambda m, _: m[1].train(),
        lambda m, _: m[0].register_forward_hook(lambda _, x, y: -y),
        lambda m, _: setattr(m[1], "forward", functools.partial(torch.mul, other=2)),
        lambda _, patch: patch.setattr(nn.functional, "relu", nn.functional.gelu),
        lambda _, patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
        lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda _, x, y: -y),
        lambda _, patch: patch.setattr(torch, "__version__", "1.0"),
    ],
)
def test_a_change_in_memory_changes_the_key(load, change, monkeypatch):
    key = fingerprint(module := load())
    change(module, monkeypatch)
    assert key != fingerprint(module) is not None


@pytest.mark.parametrize(
    "body",
    [
        "return unused()",
        "import os; return x * int(os.environ['N'])",
        "import time; return x * time.time()",
        "import not_imported_yet; return x",
        "import numpy; return x * numpy.random.rand()",
    ],
)
def test_code_that_looks_outside_has_no_key(load, body):
    assert fingerprint(load('return x * SCALE * by + TABLE["shift"]', body)) is None


def test_a_patch_to_a_library_changes_the_key(monkeypatch):
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    module = transformers.GPT2Model(config)
    keys, library = [fingerprint(module)], sys.modules[type(module).__module__]
    monkeypatch.setattr(library, "eager_attention_forward", lambda *_: None)
    keys.append(fingerprint(module))
    monkeypatch.setitem(library.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda *_: None)
    keys.append(fingerprint(module))
    config.scale_attn_weights = False
    assert len({None, *keys, fingerprint(module)}) == 5


def test_a_hit_exports_nothing_and_damage_is_a_miss(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSMITH_CACHE_MB", "100")
    exports, written = [], pytorch.written
    monkeypatch.setattr(pytorch, "written", lambda *arguments: exports.append(None) or written(*arguments))

    def count(module, rows):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(tensmith.torch.compile_module(module)(x), module(x))
        return len(exports)

    assert [count(load(), 2), count(load(), 5), count(load("x * S", "x / S"), 2)] == [1, 1, 2]
    for entry in (tmp_path / "cache").rglob("*.entry"):
        os.truncate(entry, entry.stat().st_size // 2)
    assert count(load(), 2) == 3


def test_a_generative_model_has_the_same_key_in_every_process():
    script = """import torch, transformers
from tensmith.frontend.fingerprint import fingerprint
torch.manual_seed(0)
config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
print(fingerprint(transformers.GPT2LMHeadModel(config)))"""
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second and len(first) > 64
