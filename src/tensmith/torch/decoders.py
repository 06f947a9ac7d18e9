"""The parts of a `transformers` model that generates, as modules of plain tensors under the names that Optimum uses."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from tensmith.errors import UnsupportedError, quoted

TIME = 2  # The axis of a cache along which it grows.
# Of the examples. They differ, so that the exporter takes none for another.
_BATCH, _NEW, _PAST, _ENCODED, _SOURCE = 2, 3, 4, 5, 20
# The others are as long as the new tokens.
_LENGTHS = {
    "attention_mask": "past_sequence_length + sequence_length",
    "encoder_attention_mask": "encoder_sequence_length",
    "encoder_hidden_states": "encoder_sequence_length",
    "source_attention_mask": "source_length",
}
# A window is in the mask too, so a cache that forgets nothing gives the same answers.
PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def cannot_generate(why: str) -> UnsupportedError:
    return UnsupportedError(f"a compiled module cannot generate here: {why}. The original module's generate() can.")


def cache_names(prefix: str, layers: int, part: str) -> list[str]:
    """`part` is "decoder" or "encoder", or nothing for a causal model."""
    return [".".join(filter(None, (prefix, str(n), part, kind))) for n in range(layers) for kind in ("key", "value")]


def plain_layer(keys: Any, values: Any, kind: Any = cache_utils.DynamicLayer) -> Any:
    layer = kind()
    layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    return layer


class _TracedLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    def get_seq_length(self) -> Any:
        """Without the usual test for an empty one, which would fix the length."""
        return self.keys.shape[TIME]


def _cache_of(tensors: Sequence[Any]) -> Any:
    cache = cache_utils.DynamicCache()
    cache.layers = [plain_layer(tensors[n], tensors[n + 1], _TracedLayer) for n in range(0, len(tensors), 2)]
    return cache


def _tensors_of(cache: Any) -> list[Any]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """One step. Without a past it is the first one. It gives only the `outputs` whose names contain that text."""

    def __init__(self, model: Any, outputs: str = "") -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, **feeds: Any) -> dict[str, Any]:
        model, is_pair = self.model, self.model.config.is_encoder_decoder
        past = {name: feeds.pop(name) for name in list(feeds) if name.startswith("past_key_values.")}
        own = [x for name, x in past.items() if ".encoder." not in name]
        cache = mine = _cache_of(own)
        batch, new = feeds["input_ids" if "input_ids" in feeds else "inputs_embeds"].shape[:2]
        # A mask is given the very sizes that the model will compare it with, since a comparison would fix them.
        if "attention_mask" in feeds:
            feeds["attention_mask"] = feeds["attention_mask"].reshape(batch, mine.get_seq_length() + new)
        if is_pair:
            cross = _cache_of([x for name, x in past.items() if ".encoder." in name])
            cache = cache_utils.EncoderDecoderCache(mine, cache_utils.DynamicCache())
            cache.cross_attention_cache, cache.is_updated = cross, dict.fromkeys(range(len(cross.layers)), True)
            encoded, mask = feeds.pop("encoder_hidden_states"), feeds.pop("encoder_attention_mask", None)
            if cross.layers:
                encoded = encoded.reshape(batch, cross.get_seq_length(), encoded.shape[2])
            if mask is not None:
                mask = mask.reshape(batch, encoded.shape[1])
            mask = feeds.pop("source_attention_mask", mask)
            feeds = {f"decoder_{name}": x for name, x in feeds.items()}
            feeds["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded)
            feeds |= {} if mask is None else {"attention_mask": mask}
        result = model(**feeds, **{cache_keyword(model): cache}, use_cache=True, return_dict=True)
        if result.get(cache_keyword(model)) is not cache or not mine.layers:
            raise cannot_generate("it does not keep its past as keys and values")
        named = {"logits": result.logits} | _named("present", mine, "decoder" * is_pair)
        if is_pair and not past:
            named |= _named("present", cross, "encoder")
        return {name: x for name, x in named.items() if self.outputs in name}


def _named(prefix: str, cache: Any, part: str) -> dict[str, Any]:
    return dict(zip(cache_names(prefix, len(cache.layers), part), _tensors_of(cache), strict=True))


def states_in(encoded: Any) -> Any:
    """All that a decoder gets of its encoder's result."""
    usual = {"last_hidden_state", "pooler_output", "hidden_states", "attentions"}
    for name in encoded.keys() - usual if isinstance(encoded, Mapping) else ():
        raise cannot_generate(f"its encoder also gives {quoted(name)}")
    return encoded[0]


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def for_export(module: Any) -> Any:
    """A copy that shares the weights. Its attention is spelt out, since the usual kind branches on the length."""
    keywords = inspect.signature(module.forward).parameters
    if not hasattr(module, "generate") or cache_keyword(module) not in keywords:
        raise cannot_generate("it is not a transformers model with a cache of keys and values")
    for layer in cache_utils.DynamicCache(config=module.config.get_text_config(decoder=True)).layers:
        if type(layer) not in PLAIN_LAYERS:
            raise cannot_generate(f"its cache has a {quoted(type(layer).__name__)}, and not only keys and values")
    model = copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())}).eval()
    model.set_attn_implementation("eager")
    return model


def first_examples(model: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs of a first step with the names, types and widths of `like`."""

    def example(name: str, x: Any) -> Any:
        shape = (_BATCH, {"encoder": _ENCODED, "source": _SOURCE}.get(name.split("_")[0], _NEW), *x.shape[2:])
        return torch.full(shape, name.endswith("mask"), dtype=x.dtype, device=model.device)

    return {name: example(name, x) for name, x in like.items()}


def step_examples(model: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """And of a later one. The model shows what its cache is like by making one."""
    examples = first_examples(model, like)
    with torch.no_grad():
        results = Decoder(model, "present.")(**examples)
    if "attention_mask" in examples:
        examples["attention_mask"] = examples["attention_mask"].new_ones(_BATCH, _PAST + _NEW)
    for name, x in results.items():
        expected, length = (_ENCODED, _ENCODED) if ".encoder." in name else (_NEW, _PAST)
        if x is None or x.ndim != 4 or (x.shape[0], x.shape[TIME]) != (_BATCH, expected):
            raise cannot_generate("its cache does not hold one key and value for each layer and position")
        examples[name.replace("present", "past_key_values")] = x.new_zeros(_BATCH, x.shape[1], length, x.shape[3])
    return examples


def dynamic_axes(names: Sequence[str]) -> dict[str, dict[int, str]]:
    def length(name: str) -> dict[int, str]:
        if not name.startswith(("past_key_values.", "present.")):
            return {1: _LENGTHS.get(name, "sequence_length")}
        own = "past_sequence_length" if name.startswith("past") else _LENGTHS["attention_mask"]
        return {TIME: "encoder_sequence_length" if ".encoder." in name else own}

    return {name: {0: "batch_size", **length(name)} for name in names}
