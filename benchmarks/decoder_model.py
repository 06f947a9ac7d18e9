"""distilgpt2 with a key/value cache: `python -m benchmarks.decoder_model DIR` writes distilgpt2.onnx."""

import os
import sys
import warnings
from pathlib import Path

import torch
import transformers as tf
from torch import nn

NAME = "distilbert/distilgpt2"


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = tf.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        # With a mask of rank 4, transformers takes none of the shortcuts that tracing would freeze.
        keys = torch.arange(attention_mask.shape[1])
        queries = torch.arange(input_ids.shape[1]) + past[0].shape[2]
        visible = (keys <= queries[:, None]) & attention_mask[:, None, None].bool()
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        result = self.model(input_ids, past_key_values=cache, attention_mask=mask, position_ids=position_ids)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export(path: Path) -> None:
    model = tf.AutoModelForCausalLM.from_pretrained(NAME).eval()
    config = model.config
    parts = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    past = [torch.randn(2, config.n_head, 5, config.n_embd // config.n_head) for _ in parts]
    example = (torch.ones(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1), *past)
    inputs = {"input_ids": {1: "sequence"}, "attention_mask": {1: "total"}, "position_ids": {1: "sequence"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "sequence"}} | {f"present.{part}": {2: "total"} for part in parts}
    partial = path.with_suffix(".partial")
    torch.onnx.export(
        Step(model),
        example,
        partial,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: "batch"} | axes for name, axes in (inputs | outputs).items()},
        opset_version=17,
        dynamo=False,
    )
    os.replace(partial, path)


if __name__ == "__main__":
    warnings.filterwarnings("ignore")  # the tracer warns of every Python condition in transformers
    export(Path(sys.argv[1]) / "distilgpt2.onnx")
