from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import tensmith
from tensmith.torch import compile_module, stream_cache

TOKENS = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(scope="module")
def causal():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        num_hidden_layers=1, sliding_window=20, initializer_range=0.4, **sizes, **TOKENS
    )
    module = transformers.MistralForCausalLM(config).eval()
    return module, compile_module(module)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(d_model=32, init_std=0.4, decoder_start_token_id=1, **sizes, **TOKENS)
    module = transformers.BartForConditionalGeneration(config).eval()
    return module, compile_module(module)


@pytest.fixture(params=["causal", "pair"])
def both(request):
    return request.getfixturevalue(request.param)


def prompts(batch, length):
    """All but the first are padded."""
    ids = torch.randint(3, 97, (batch, length), generator=torch.Generator().manual_seed(length))
    ids[1:, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def generated(model, inputs, **settings):
    torch.manual_seed(1)
    return model.generate(
        **inputs, **{"max_new_tokens": 9, **settings}, return_dict_in_generate=True, output_logits=True
    )


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 1), {"max_new_tokens": 70, "min_new_tokens": 70}),  # Past the window, and the cache's first room.
        ((3, 7), {}),
        ((2, 5), {"do_sample": True, "num_return_sequences": 2}),
        ((2, 5), {"num_beams": 3}),
        ((2, 4), {"use_cache": False}),
        ((1, 3), {"stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] > 5])]}),
    ],
)
def test_generation_is_the_modules_own(both, shape, settings):
    expected, found = (generated(model, prompts(*shape), **settings) for model in both)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=1e-4)


def test_two_threads_generate_at_once(both):
    module, compiled = both
    inputs, threads = [prompts(2, length) for length in range(3, 9)], torch.get_num_threads()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda each: compiled.generate(**each, max_new_tokens=9, num_beams=2), inputs))
    for each, ids in zip(inputs, found, strict=True):
        assert torch.equal(ids, module.generate(**each, max_new_tokens=9, num_beams=2))
    assert torch.get_num_threads() == threads


def test_no_cache_is_moved_even_by_beams(both, monkeypatch):
    addresses, reorder = [], stream_cache.Held.reorder

    def watched(held, rows):
        names = [port.name for port in held.model.inputs if port.name.startswith("past")]
        addresses.append(tuple(held.tensor(name).data_ptr() for name in names))
        assert held.model.outputs[0].shape[1] == 1
        return reorder(held, rows)

    monkeypatch.setattr(stream_cache.Held, "reorder", watched)
    both[1].generate(**prompts(2, 5), min_new_tokens=6, max_new_tokens=6, num_beams=3)
    assert len(addresses) == 6
    assert len(set(addresses)) == 1


def test_a_cache_goes_on_from_either_model_in_the_other(causal):
    ids = prompts(1, 5)["input_ids"]
    expected = causal[0].generate(ids, max_new_tokens=8)
    for first, second in (causal, causal[::-1]):
        half = first.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        assert torch.equal(second.generate(half.sequences, max_new_tokens=4, cache=half.cache), expected)


def test_a_streamer_gets_each_token(causal):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(None)

    ids = causal[1].generate(**prompts(1, 4), max_new_tokens=5, streamer=(pieces := Collector()))
    assert pieces.pop() is None
    assert torch.equal(torch.cat([piece.flatten() for piece in pieces]), ids[0])


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"output_hidden_states": True}, "output_hidden_states"), ({"cache_implementation": "static"}, "Static")],
)
def test_what_a_stream_cannot_do_is_refused(both, settings, why):
    with pytest.raises(tensmith.UnsupportedError, match=why):
        generated(both[1], prompts(1, 4), **settings)


def test_a_model_with_another_kind_of_state_is_refused():
    module = transformers.MambaForCausalLM(transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, **TOKENS))
    with pytest.raises(tensmith.UnsupportedError, match="keys and values"):
        compile_module(module).generate(**prompts(1, 4), max_new_tokens=2)


def test_an_export_with_its_cache_runs_in_a_stream_and_in_onnxruntime(causal, tmp_path):
    module, inputs = causal[0], prompts(1, 6)
    tensmith.export(module, inputs, tmp_path / "model.onnx", cache=True)
    stream, session = (
        tensmith.compile(tmp_path / "model.onnx").stream(),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    assert [port.name for port in session.get_outputs()] == ["logits", "present.0.key", "present.0.value"]
    with torch.no_grad():
        expected = module(**inputs).logits.numpy()
    key = value = np.zeros((1, 2, 0, 8), np.float32)
    for start, end in ((0, 4), (4, 5), (5, 6)):
        feeds = {"input_ids": inputs["input_ids"][:, start:end].numpy(), "position_ids": np.arange(start, end)[None]}
        feeds["attention_mask"] = np.ones((1, end), np.int64)
        logits, key, value = session.run(None, feeds | {"past_key_values.0.key": key, "past_key_values.0.value": value})
        for found in (logits, stream.run(feeds)["logits"]):
            np.testing.assert_allclose(found, expected[:, start:end], atol=2e-4)


def test_an_encoder_decoder_is_exported_to_a_folder_only(pair, tmp_path):
    with pytest.raises(tensmith.InputError, match="folder"):
        tensmith.export(pair[0], prompts(1, 4), tmp_path / "model.onnx", cache=True)
