"""The made-up model's next token depends on the last one, and its cache holds every token that it has seen."""

import io
import json
import signal
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from examples import chat
from tests.tools.measure.models import parse

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}"
ANSWER = "é\x1b[2J\r€\x9bok"  # No byte comes twice.
SHOWN = "é[2J€ok"


@pytest.fixture
def folder(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}))
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 50}))
    chain, table = tokenizer.encode(f":{ANSWER}<end>").ids, np.zeros((257, 257), np.float32)
    table[chain[:-1], chain[1:]] = 100
    text = """g (int64[1, n] input_ids, int64[1, past] past_ids) => (float[1, n, 257] logits, int64[1, all] present_ids)
        { logits = Gather(table, input_ids) present_ids = Concat<axis = 1>(past_ids, input_ids) }"""
    (tmp_path / "onnx").mkdir()
    onnx.save(parse(text, table=table), tmp_path / "onnx/model.onnx")
    return tmp_path


@pytest.fixture
def talk(folder, monkeypatch, capsys):
    """Returns the output, the notes, and the text in the stream's cache."""

    def run(lines, *options):
        chats, converse = [], chat.converse
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(line + "\n" for line in lines)))
        monkeypatch.setattr(chat, "converse", lambda each: chats.append(each) or converse(each))
        assert chat.main([str(folder), *options]) == 0
        cache = chats[0].stream._state.contents()["past_ids"][0].tolist()
        return *capsys.readouterr(), chats[0].tokenizer.decode(cache, skip_special_tokens=False)

    return run


def test_one_answer_has_whole_characters_and_no_controls(folder, capsys):
    assert chat.main([str(folder / "onnx/model.onnx"), "--prompt", "hi"]) == 0
    out, notes = capsys.readouterr()
    assert out == SHOWN + "\n" and "tokens/s" in notes


def test_a_turn_reads_only_what_is_new(talk, monkeypatch):
    monkeypatch.setattr(chat, "PIECE", 2)
    out, notes, cache = talk(["hi", "", "more"])
    assert out.count(SHOWN) == 2 and "read 3 tokens" in notes and "read 6 tokens" in notes
    assert cache == f"hi:{ANSWER}<end>more:{ANSWER}"


def test_a_template_that_rewrites_the_past_starts_the_cache_again(talk, folder):
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}:")
    assert talk(["hi", "more"])[2] == f"more:{ANSWER}"


def test_ctrl_c_stops_only_the_answer(talk, monkeypatch):
    calls, sample = [], chat.sample

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return sample(*arguments)

    monkeypatch.setattr(chat, "sample", interrupted)
    _, notes, cache = talk(["hi", "more"])
    assert notes.count("stopped") == 1 and cache == f"hi:é<end>more:{ANSWER}"


def test_a_full_context_is_reported_and_can_be_emptied(talk):
    _, notes, cache = talk(["x" * 60, "x" * 45, "hi", "/new", "hi"])
    assert notes.count("The context of 50 tokens is full") == 2 and notes.count("the context is full") == 1
    assert cache == f"hi:{ANSWER}"


def test_what_is_missing_is_named(folder, capsys, monkeypatch):
    assert chat.main([str(folder / "absent.onnx")]) == 1
    monkeypatch.setattr(chat, "find_spec", lambda name: name != "tokenizers")
    assert chat.main([str(folder)]) == 1
    notes = capsys.readouterr().err
    assert "absent.onnx is not an ONNX file" in notes and notes.endswith("pip install tokenizers\n")


def test_a_published_file_is_downloaded_once(tmp_path, monkeypatch):
    asked = []

    def snapshot_download(repository, allow_patterns, local_dir):
        asked.append(allow_patterns[-1])
        (local_dir / "onnx").mkdir()
        (local_dir / asked[-1].rstrip("*")).touch()

    monkeypatch.setattr(chat, "require", lambda *_: None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(snapshot_download=snapshot_download))
    monkeypatch.setattr(chat.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    found = [chat.find_model("owner/model", float32).name for float32 in (False, True, False)]
    assert found == ["model_q4.onnx", "model.onnx", "model_q4.onnx"] and len(asked) == 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [(1, 0, 1, [2, 4, 1, 3]), (0.5, 9, 1, [4, 16, 1, 9]), (1, 3, 1, [2, 4, 0, 3]), (1, 0, 0.6, [0, 4, 0, 3])],
)
def test_sampling_follows_the_probabilities(temperature, top_k, top_p, weights):
    rng, logits = np.random.default_rng(0), np.log(np.float32([2, 4, 1, 3]))
    counts = np.bincount([chat.sample(logits, temperature, top_k, top_p, rng) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.03)
