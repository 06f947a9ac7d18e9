"""Lets a `transformers` cache stand for what a stream holds, by taking the place of its layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from tensmith.errors import quoted
from tensmith.graph.arrays import Array
from tensmith.runtime.model import Model
from tensmith.torch.decoders import PLAIN_LAYERS, TIME, cache_names, cannot_generate, plain_layer


def as_tensor(array: Any) -> Any:
    """It shares the memory."""
    if torch.is_tensor(array):
        return array
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def parts_of(cache: Any) -> dict[str, Any]:
    """By the word in their tensors' names."""
    is_pair = isinstance(cache, cache_utils.EncoderDecoderCache)
    return {"decoder": cache.self_attention_cache, "encoder": cache.cross_attention_cache} if is_pair else {"": cache}


def contents_of(cache: Any) -> dict[str, Any]:
    """By the name of a step's input. Empty layers are left out."""
    found: dict[str, Any] = {}
    for word, part in parts_of(cache).items():
        kinds = {type(layer) for layer in getattr(part, "layers", ())} - {*PLAIN_LAYERS, _Layer}
        if type(part) is not cache_utils.DynamicCache or kinds:
            name = quoted((kinds.pop() if kinds else type(part)).__name__)
            raise cannot_generate(f'its stream takes the place of the "dynamic" cache, and not of a {name}')
        names = iter(cache_names("past_key_values", len(part.layers), word))
        for layer in part.layers:
            pair = {next(names): layer.keys, next(names): layer.values}
            if length := layer.get_seq_length():
                if layer.keys.shape[TIME] != length:
                    raise cannot_generate("the cache that it is given has dropped what lies outside its window")
                found |= pair
    return found


class Held:
    """A stream, and the cache whose layers now stand for it. What a stream cannot do to them turns them back."""

    def __init__(
        self, cache: Any, model: Model, initial: dict[str, Any], feeds: Mapping[str, Any], only_last: bool
    ) -> None:
        """`feeds` are those of its first step."""
        self.model = model
        self.fed, self.only_last, self._batch = list(feeds), only_last, len(next(iter(feeds.values())))
        self.length, self._encoded = cache.get_seq_length(), feeds.get("encoder_hidden_states")
        self.stream = model.stream(_carry(model))
        self.stream._adopt(initial)
        self._parts = parts_of(cache)
        self._sources: Array | None = None  # For each row, the input that it belongs to.
        for word, part in self._parts.items():
            count = sum(name.endswith(f"{word}.key") for name in initial)
            names = cache_names("past_key_values", count, word)
            part.layers = [_Layer(self, part, n, names[2 * n : 2 * n + 2]) for n in range(count)]
        if "encoder" in self._parts:
            cache.is_updated = dict.fromkeys(range(len(self._parts["encoder"].layers)), True)
        self.is_released = False

    def tensor(self, name: str) -> Any:
        return as_tensor(self.stream._fixed[name] if ".encoder." in name else self.stream._contents()[name])

    def release(self) -> None:
        """The cache is an ordinary one again. It keeps the stream's arrays, so nothing is copied."""
        if not self.is_released:
            self.is_released, contents = True, self.stream._fixed | self.stream._contents()
            for part in self._parts.values():
                # Into the same list, which the cache may be in the middle of.
                part.layers[:] = [plain_layer(*(as_tensor(contents[name]) for name in x.names)) for x in part.layers]

    def reorder(self, rows: Array) -> bool:
        """Beams of one input share its cross-attention cache, which can then stay as it is. False if it cannot."""
        if len(rows) != self._batch:
            return False
        if self._encoded is not None:
            if self._sources is None:
                pairs = zip(self._encoded, self._encoded[1:], strict=False)
                self._sources = np.cumsum([0, *(not np.array_equal(a, b) for a, b in pairs)])
            if not np.array_equal(self._sources[rows], self._sources):
                return False
        self.stream._reorder(rows)
        return True


def _carry(model: Model) -> dict[str, str]:
    return {port.name: port.name.replace("present", "past_key_values") for port in model.outputs[1:]}


def held_by(cache: Any) -> Held | None:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    return layers[0].held if layers and type(layers[0]) is _Layer else None


class _Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """The first layer acts for all."""

    is_initialized = True

    def __init__(self, held: Held, part: Any, place: int, names: Sequence[str]) -> None:
        self.held, self.names, self._part, self._place = held, names, part, place
        self._is_cross = ".encoder." in names[0]
        self._leads = not place and not self._is_cross

    @property
    def keys(self) -> Any:
        return self.held.tensor(self.names[0])

    @property
    def values(self) -> Any:
        return self.held.tensor(self.names[1])

    def get_seq_length(self) -> int:
        return int(self.keys.shape[TIME]) if self._is_cross else self.held.length

    def reorder_cache(self, beam_idx: Any) -> None:
        if self._leads and not self.held.reorder(beam_idx.cpu().numpy()):
            self._released().reorder_cache(beam_idx)

    def crop(self, count: int) -> None:
        if count > 0 or self._is_cross:
            self._released().crop(count)
        elif self._leads:
            self.held.length = max(self.held.length + int(count), 0)
            self.held.stream._shorten(TIME, self.held.length)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._released().update(*args, **kwargs)

    def reset(self) -> None:
        self._released().reset()

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._released().batch_repeat_interleave(repeats)

    def batch_select_indices(self, indices: Any) -> None:
        self._released().batch_select_indices(indices)

    def __deepcopy__(self, memo: Any) -> Any:
        return plain_layer(self.keys.clone(), self.values.clone())

    def _released(self) -> Any:
        self.held.release()
        return self._part.layers[self._place]
