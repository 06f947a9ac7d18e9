"""`python -m benchmarks.decoding.files DIR NAME` builds Whisper-tiny's decoder, or a form of SmolLM2."""

import logging
import os
import sys
import warnings
from pathlib import Path

import numpy as np

from benchmarks.published import language_models
from tensmith.files import atomic_write
from tensmith.tools.measure.engines import NO_TELEMETRY

WHISPER = "openai/whisper-tiny"


def export_whisper(path: Path) -> dict[str, np.ndarray]:
    """One token's step, named as Optimum's decoder_with_past_model.onnx. Returns the caches before the first step."""
    import torch
    import transformers as tf

    model = tf.WhisperForConditionalGeneration.from_pretrained(WHISPER, attn_implementation="eager").eval()
    config, layers = model.config, range(model.config.decoder_layers)
    torch.manual_seed(0)
    with torch.no_grad():
        sound = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions) / 2
        heard = model.model.encoder(sound).last_hidden_state

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.head = model.model.decoder, model.proj_out

        def forward(self, ids, *past):
            own, cross = tf.DynamicCache(), tf.DynamicCache()
            for n in layers:
                own.update(*past[4 * n : 4 * n + 2], n)
                cross.update(*past[4 * n + 2 : 4 * n + 4], n)
            cache = tf.EncoderDecoderCache(own, cross)
            # The layers take the encoder's output only as a sign that they have cross-attention.
            x = self.decoder.embed_tokens(ids) + self.decoder.embed_positions.weight[past[0].shape[2]]
            for layer in self.decoder.layers:
                x = layer(x, None, heard, past_key_values=cache)
            return self.head(self.decoder.layer_norm(x)), *(t for each in own.layers for t in (each.keys, each.values))

    past, heads = {}, config.decoder_attention_heads
    for n in layers:
        cross = model.model.decoder.layers[n].encoder_attn
        parts = {"key": cross.k_proj(heard), "value": cross.v_proj(heard)}
        parts = {kind: x.detach().unflatten(2, (heads, -1)).transpose(1, 2).contiguous() for kind, x in parts.items()}
        past |= {f"past_key_values.{n}.decoder.{kind}": x[:, :, :5].clone() for kind, x in parts.items()}
        past |= {f"past_key_values.{n}.encoder.{kind}": x for kind, x in parts.items()}
    present = [name.replace("past_key_values", "present") for name in past if ".decoder." in name]
    lengths = {
        name: "past_decoder_sequence_length" if ".decoder." in name else "encoder_sequence_length" for name in past
    }
    lengths |= dict.fromkeys(present, "past_decoder_sequence_length + 1")
    axes = {name: {0: "batch_size", 2: length} for name, length in lengths.items()}
    torch.onnx.export(
        Step().eval(),
        (torch.ones(1, 1).long(), *past.values()),
        path,
        input_names=["input_ids", *past],
        output_names=["logits", *present],
        dynamic_axes=axes | {name: {0: "batch_size"} for name in ("input_ids", "logits")},
        opset_version=17,
        dynamo=False,
    )
    return {name: (x[:, :, :0] if ".decoder." in name else x).numpy() for name, x in past.items()}


def main(folder: Path, name: str) -> None:
    os.environ.update(NO_TELEMETRY)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore")
    if name in language_models.FORMS:
        language_models.model_file(folder, name)
        return
    caches = export_whisper(folder / f"{name}.onnx")
    with atomic_write(folder / f"{name}.npz") as file:
        np.savez(file, **caches)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
