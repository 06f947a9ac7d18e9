"""Runs a `transformers` model's own `generate`, with each step in a stream."""

from __future__ import annotations

import copy
import ctypes
import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import cache_utils, modeling_outputs

from tensmith.compiler.entry import compile_export
from tensmith.errors import InputError, quoted
from tensmith.frontend.calls import example_call, to_numpy
from tensmith.frontend.exports import exported
from tensmith.options import Options
from tensmith.runtime.model import Model
from tensmith.torch import decoders
from tensmith.torch.decoders import TIME, Decoder, cannot_generate
from tensmith.torch.module import CompiledForward
from tensmith.torch.sharing import sharing
from tensmith.torch.stream_cache import Held, as_tensor, contents_of, held_by

# What a step may be given for each new token, with its rank.
_PER_TOKEN = {"input_ids": 2, "inputs_embeds": 3, "position_ids": 2, "token_type_ids": 2}
_EXTRAS = ("output_attentions", "output_hidden_states")
_KEEP = "logits_to_keep"
# The sizes that costs are compared at: one new token, after a paragraph.
_TYPICAL = {"batch_size": 1, "sequence_length": 1, "past_sequence_length": 63}
_TYPICAL_LENGTH = 64
# PyTorch's exporter is for one thread at a time.
_compiling = threading.RLock()


class Generator:
    """The compiled parts of one module. Each is made when it is first needed."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self.module, self._model = module, decoders.for_export(module)
        self._given = {name: value for name, value in options.items() if name not in ("shapes", "dynamic_axes")}
        self._options = replace(Options.of(**self._given), last_position=())
        self._parts: dict[tuple[Any, ...], Model] = {}
        self.is_pair, self.keyword = module.config.is_encoder_decoder, decoders.cache_keyword(module)
        self.signature = inspect.signature(module.forward)
        self.encoder = CompiledForward(self._model.get_encoder(), self._given) if self.is_pair else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session = _Session(self)
        try:
            with _without_openmp():
                return type(self.module).generate(session.stand_in(), *args, **kwargs)
        finally:
            for held in list(session.held):
                held.release()

    def step(self, feeds: Mapping[str, Any], only_last: bool) -> Model:
        return self._part("step", feeds, ("logits",) * only_last)

    def cross_attention(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Its keys and values. They come from a first step, of which the compiler keeps only what they need."""
        encoded = feeds["encoder_hidden_states"]
        feeds = {"input_ids": np.zeros((len(encoded), 1), np.int64), "encoder_hidden_states": encoded}
        results = self._part("cross", feeds, ()).run(feeds)
        return {name.replace("present", "past_key_values"): x for name, x in results.items()}

    def _part(self, kind: str, feeds: Mapping[str, Any], last_position: tuple[str, ...]) -> Model:
        key = kind, last_position, *((name, x.dtype) for name, x in feeds.items())
        if key not in self._parts:
            with _compiling, torch.inference_mode(False), torch.no_grad():
                if key not in self._parts:
                    self._parts[key] = self._compiled(kind, feeds, last_position)
        return self._parts[key]

    def _compiled(self, kind: str, feeds: Mapping[str, Any], last_position: tuple[str, ...]) -> Model:
        like, is_step = {name: as_tensor(x) for name, x in feeds.items()}, kind == "step"
        examples = (decoders.step_examples if is_step else decoders.first_examples)(self._model, like)
        part, axes = Decoder(self._model, "" if is_step else ".encoder."), decoders.dynamic_axes(list(examples))
        shapes = {
            name: tuple(
                _TYPICAL.get(axes[name][n], _TYPICAL_LENGTH) if n in axes[name] else size
                for n, size in enumerate(x.shape)
            )
            for name, x in examples.items()
        }
        call = example_call(part, examples)
        snapshot = exported(part, call, axes).snapshot
        options = replace(self._options, shapes=shapes, last_position=last_position)
        relatives = [model for key, model in self._parts.items() if key[0] == kind]
        return sharing(relatives, lambda earlier: compile_export(snapshot, call, options, earlier))


class _Session:
    """One call of `generate`."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self._is_pair, self._keyword = generator, generator.is_pair, generator.keyword
        self._prefix = "decoder_" * self._is_pair
        self.held: weakref.WeakSet[Held] = weakref.WeakSet()

    def stand_in(self) -> Any:
        generator, signature = self._generator, self._generator.signature
        # `generate` says how many positions it wants only to a `forward` that asks.
        if _KEEP not in signature.parameters:
            keep = inspect.Parameter(_KEEP, inspect.Parameter.KEYWORD_ONLY, default=0)
            signature = signature.replace(
                parameters=sorted([*signature.parameters.values(), keep], key=lambda p: p.kind)
            )
        module = _with_forward(generator.module, self._forward, signature)
        if self._is_pair:
            encoder = generator.module.get_encoder()
            encoder = _with_forward(encoder, self._encode, inspect.signature(encoder.forward))
            vars(module)["get_encoder"] = lambda: encoder
        return module

    def _encode(self, **given: Any) -> Any:
        assert self._generator.encoder
        given = _without_defaults(given)
        if "input_ids" in given:  # One compilation then serves calls with a mask and without.
            given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
        return self._generator.encoder(**dict(sorted(given.items())), return_dict=True)

    def _forward(self, *args: Any, **given: Any) -> Any:
        given = _without_defaults(dict(zip(self._generator.signature.parameters, args, strict=False)) | given)
        cache, keep = given.pop(self._keyword, None), given.pop(_KEEP, 0)
        is_kept = given.pop("use_cache", True) or cache is not None
        if cache is None:
            cache = cache_utils.DynamicCache()
            cache = cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache()) if self._is_pair else cache
        feeds = self._feeds(given, cache)
        count = next(iter(feeds.values())).shape[1]
        held = self._held(cache, feeds, only_last=count == 1 or (isinstance(keep, int) and keep == 1))
        logits = as_tensor(held.stream.run(feeds)["logits"])
        held.length += count
        if logits.shape[1] > 1 or not isinstance(keep, int):
            logits = logits[:, -keep:] if isinstance(keep, int) else logits[:, keep]
        kind = modeling_outputs.Seq2SeqLMOutput if self._is_pair else modeling_outputs.CausalLMOutputWithPast
        return kind(logits=logits, **{self._keyword: cache if is_kept else None})

    def _feeds(self, given: dict[str, Any], cache: Any) -> dict[str, Any]:
        """All of a step's inputs but the cache. The tokens come first."""
        prefix = self._prefix
        feeds = {name: to_numpy(given.pop(prefix + name)) for name in _PER_TOKEN if prefix + name in given}
        if not feeds.keys() & {"input_ids", "inputs_embeds"}:
            raise InputError(f"a step of generation needs {quoted(prefix + 'input_ids')}")
        batch, count = next(iter(feeds.values())).shape[:2]
        for name, x in feeds.items():
            if x.ndim != _PER_TOKEN[name] or x.shape[1] != count:
                raise cannot_generate(f"{quoted(prefix + name)} of shape {x.shape} is not one for each new token")
            feeds[name] = x if len(x) == batch else np.broadcast_to(x, (batch, *x.shape[1:]))
        whole = batch, cache.get_seq_length() + count
        if (mask := given.pop(prefix + "attention_mask", None)) is not None:
            if getattr(mask, "shape", None) != whole:
                contents_of(cache)  # Another kind of cache is the likely cause.
                raise cannot_generate(f"its attention mask is not of shape {whole}")
            feeds["attention_mask"] = to_numpy(mask).astype(np.int64, copy=False)
        elif not self._is_pair and "attention_mask" in self._generator.signature.parameters:
            feeds["attention_mask"] = np.ones(whole, np.int64)
        if self._is_pair:
            feeds |= self._encoded(given)
        for name in given:
            raise cannot_generate(f"its steps do not take {quoted(name)}")
        return feeds

    def _encoded(self, given: dict[str, Any]) -> dict[str, Any]:
        source = self._generator.module.main_input_name
        mask, encoded, inputs = (given.pop(name, None) for name in ("attention_mask", "encoder_outputs", source))
        if encoded is None:
            encoded = self._encode(**{source: inputs, "attention_mask": mask})
        states = to_numpy(decoders.states_in(encoded))
        if mask is None and source != "input_ids":
            return {"encoder_hidden_states": states}
        mask = np.ones(states.shape[:2], np.int64) if mask is None else to_numpy(mask).astype(np.int64, copy=False)
        # An encoder of sound shortens its input.
        name = "encoder_attention_mask" if mask.shape == states.shape[:2] else "source_attention_mask"
        return {"encoder_hidden_states": states, name: mask}

    def _held(self, cache: Any, feeds: Mapping[str, Any], only_last: bool) -> Held:
        """The stream behind a cache. An ordinary cache gets one, which begins with what it holds."""
        held, names = held_by(cache), list(feeds)
        if held and held.fed == names and (only_last or not held.only_last):
            return held
        if held:
            held.release()
        initial = {name: to_numpy(x) for name, x in contents_of(cache).items()}
        model, length = self._generator.step(feeds, only_last), cache.get_seq_length()
        if self._is_pair and not any(".encoder." in name for name in initial):
            initial |= self._generator.cross_attention(feeds)
        for port in model.inputs if not length else ():
            if port.name not in feeds and port.name not in initial and port.shape:
                shape: Any = len(feeds[names[0]]), *port.shape[1:TIME], 0, *port.shape[TIME + 1 :]
                initial[port.name] = np.zeros(shape, port.dtype)
        self.held.add(held := Held(cache, model, initial, feeds, only_last))
        return held


def _without_defaults(given: dict[str, Any]) -> dict[str, Any]:
    given.pop("return_dict", None)
    for name in _EXTRAS:
        if given.pop(name, None):
            raise cannot_generate(f"it gives only logits, and {name} is set")
    return {name: value for name, value in given.items() if value is not None}


def _with_forward(module: Any, forward: Callable[..., Any], signature: inspect.Signature) -> Any:
    """A shallow copy. The module's own hooks are compiled in, and must not run twice."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    vars(function)["__signature__"] = signature
    other = copy.copy(module)
    vars(other).update(forward=function, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(other).pop("_compiled_call_impl", None)
    return other


@cache
def _openmp_setter() -> Callable[[int], None] | None:
    """Unlike `torch.set_num_threads`, it affects only the thread that calls it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)


@contextmanager
def _without_openmp() -> Iterator[None]:
    """PyTorch would share even an argmax among its threads, which then spin on the cores that the next step needs."""
    before, setter = torch.get_num_threads(), _openmp_setter() or torch.set_num_threads
    setter(1)
    try:
        yield
    finally:
        setter(before)
