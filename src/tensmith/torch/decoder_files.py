"""`tensmith.export(..., cache=True)`: a `transformers` model that generates, in the files that Optimum would write."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from tensmith.errors import InputError
from tensmith.files import quoted_path
from tensmith.frontend.calls import example_call, unwrapped
from tensmith.frontend.write.saving import save_model
from tensmith.torch import decoders
from tensmith.torch.exporting import export


def export_with_cache(
    module: Any, example_inputs: Any, path: str | os.PathLike[str] | None, dynamic_axes: Any, **settings: Any
) -> onnx.ModelProto:
    """The model that takes a past. The examples and `dynamic_axes` are those of an encoder, if there is one."""
    model = decoders.for_export(unwrapped(module))
    ids = torch.zeros((1, 1), dtype=torch.int64, device=model.device)

    def decoder(examples: Mapping[str, Any]) -> onnx.ModelProto:
        with torch.no_grad():
            axes = decoders.dynamic_axes([*examples, *(part := decoders.Decoder(model))(**examples)])
        return export(part, examples, dynamic_axes=axes, **settings)

    if not model.config.is_encoder_decoder:
        if dynamic_axes:
            raise InputError("with cache=True, a causal model's batch and lengths are dynamic; leave out dynamic_axes")
        taken = inspect.signature(model.forward).parameters
        like = {name: ids for name in ("input_ids", "attention_mask", "position_ids") if name in taken}
        proto = decoder(decoders.step_examples(model, like))
        if path is not None:
            save_model(proto, path)
        return proto

    if path is None or Path(path).suffix == ".onnx" or Path(path).is_file():
        raise InputError("with cache=True, an encoder-decoder is three files, so the path must name a folder")
    encoder, is_text = model.get_encoder(), model.main_input_name == "input_ids"
    given = example_call(model, example_inputs).feeds
    if model.main_input_name not in given:
        raise InputError(f'the example inputs need "{model.main_input_name}", for the encoder')
    inputs = {model.main_input_name: torch.as_tensor(given[model.main_input_name])}
    inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"])} if is_text else {}
    axes = {name: {0: "batch_size", **({1: "encoder_sequence_length"} if is_text else {})} for name in inputs}
    files = {"encoder_model": export(encoder, inputs, dynamic_axes=dynamic_axes or axes, **settings)}
    with torch.no_grad():
        like = {"input_ids": ids, "encoder_hidden_states": decoders.states_in(encoder(**inputs, return_dict=True))}
    like |= {"encoder_attention_mask": ids} if is_text else {}
    files["decoder_model"] = decoder(decoders.first_examples(model, like))
    files["decoder_with_past_model"] = proto = decoder(decoders.step_examples(model, like))
    try:
        Path(path).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {quoted_path(path)}: {error.strerror}") from error
    for name, each in files.items():
        save_model(each, Path(path, f"{name}.onnx"))
    return proto
