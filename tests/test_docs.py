"""The manual's snippets run, on a tiny model. A fragment that is not meant to run is fenced as `py`, not `python`."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer

from docs.small_model import small_model
from tensmith.cli.main import app, main
from tensmith.tools.measure.listings import STAGES
from tests.runtime.models import python
from tests.support import parse, random

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}

# What a snippet may take for granted.
_GIVEN = """
import numpy as np, onnx, tensmith
x = images = image = np.load("x.npz")["input"]
feeds = {"input": x}
path, labels = "model.onnx", np.zeros(len(x))
calibration = samples = [{"input": x + n / 8} for n in range(4)]
"""
_GIVEN_WITH_TORCH = """
import torch
images = image = torch.from_numpy(x)
module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
"""
# The rest take long, or need files that only a user has. Their options are still checked.
_QUICK_COMMANDS = ("build", "inspect", "profile", "run", "verify")


def blocks(text, *languages):
    return [code for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S) if language in languages]


def programs(text):
    """A block that starts with a decorator quotes the source, and would declare its operator or rule twice."""
    return [code for code in blocks(text, "python") if not code.startswith("@")]


def commands(text):
    lines = (
        line.removeprefix("$ ")
        for code in blocks(text, "sh", "console")
        for line in code.replace("\\\n", "").splitlines()
    )
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tensmith ")]


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """Makes a folder in which every ONNX file that a text names is a small image classifier, except "style.onnx"."""
    monkeypatch.chdir(tmp_path)
    text = """g (float[batch, 3, height, width] input) => (float[batch, 8] output) {
        c = Conv(input, w) r = Relu(c) p = GlobalAveragePool(r) output = Flatten(p) }"""

    def files(page):
        np.savez("x.npz", input=random(8, 3, 224, 224))
        for name in set(re.findall(r"[\w.-]+\.onnx\b", page)):
            onnx.save(parse(text, w=random(8, 3, 1, 1)), name)
        np.save("scan.npy", random(1, 3, 50, 60))
        style = "g (float[n, 3, h, w] image) => (float[] styled) { styled = Conv<pads=[1, 1, 1, 1]>(image, k) }"
        onnx.save(parse(style, k=random(3, 3, 3, 3)), "style.onnx")

    return files


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if programs(text)))
def test_the_python_on_a_page_runs(page, provide):
    provide(PAGES[page])
    code = "\n".join(programs(PAGES[page]))
    if '"cuda' in code:
        compile(code, page, "exec")
        pytest.skip("it needs a GPU, so only its syntax was checked")
    given = _GIVEN + _GIVEN_WITH_TORCH * bool(re.search(r"\b(torch|module)\b", code))
    assert python(f"{given}\n{code}\nprint('the end')").endswith("the end")


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if commands(text)))
def test_the_commands_on_a_page_run(page, provide):
    provide(PAGES[page])
    for name, *arguments in commands(PAGES[page]):
        typer.main.get_command(app).commands[name].make_context(name, list(arguments))
        if name in _QUICK_COMMANDS and arguments[0].startswith("model.") and "--device" not in arguments:
            with pytest.raises(SystemExit) as stop:
                main([name, *arguments])
            assert stop.value.code == 0, arguments


def test_the_stages_shown_are_the_real_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_model(), "small.onnx")
    shown = blocks(PAGES["architecture.md"], "console")
    assert len(shown) == len(STAGES)
    for command, output in (block.split("\n", 1) for block in shown):
        with pytest.raises(SystemExit):
            main(command.split()[2:])
        printed = capsys.readouterr().out
        assert printed.startswith(output.removesuffix("...\n")) if output.endswith("...\n") else printed == output


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_to_files(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", re.sub(r"^```.*?^```", "", PAGES[page], flags=re.M | re.S))
    assert [target for target in targets if not (folder / target).exists()] == []
