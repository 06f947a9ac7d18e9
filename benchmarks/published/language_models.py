"""SmolLM2-135M with a key/value cache, in five forms. Each has two sets of inputs: a prompt, and the step after it."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.published.common import TEXT, eight_bits, four_bits
from tensmith.tools.measure.engines import onnxruntime_session

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, CACHED_HEADS, HEAD_SIZE = 30, 3, 64
PROMPT_TOKENS = 128
PAST, PRESENT = (
    [f"{prefix}.{n}.{kind}" for n in range(LAYERS) for kind in ("key", "value")]
    for prefix in ("past_key_values", "present")
)


def export(path: Path) -> None:
    """In standard operators."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache()
            for n in range(LAYERS):
                cache.update(past[2 * n], past[2 * n + 1], n)
            seen = (torch.arange(mask.shape[1]) <= positions[:, None, :, None]) & (mask[:, None, None] > 0)
            bias = torch.where(seen, 0.0, -1e30)
            out = self.model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache)
            return out.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in PAST} | {name: {0: "batch", 2: "total"} for name in PRESENT}
    tokens = torch.ones(2, 4).long(), torch.ones(2, 9).long(), torch.arange(5, 9).repeat(2, 1)
    torch.onnx.export(
        Step().eval(),
        (*tokens, *(torch.zeros(2, CACHED_HEADS, 5, HEAD_SIZE) for _ in PAST)),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *PAST],
        output_names=["logits", *PRESENT],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def from_model_builder(path: Path, precision: str) -> None:
    """By onnxruntime-genai's builder: GroupQueryAttention, and MatMulNBits for 4 bits. Its own files stay beside it."""
    from huggingface_hub.constants import HF_HUB_CACHE

    options = ["-m", SMOL, "-o", str(path.parent), "-p", precision, "-e", "cpu", "-c", HF_HUB_CACHE]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\nThe builder failed. Install benchmarks/published/requirements.txt.")
    onnx.save(onnx.load(path.with_name("model.onnx")), path)  # In one file, since a link cannot reach external data.


def plain_beside(path: Path) -> Path:
    return model_file(path.parent.parent, "smol")


# Where each form lies in the folder, and what makes it.
FORMS = {
    "smol": ("smol/model.onnx", export),
    "smol-int8": ("smol/model_int8.onnx", lambda path: eight_bits(plain_beside(path), True, path)),
    "smol-q4": ("smol/model_q4.onnx", lambda path: onnx.save(four_bits(plain_beside(path)), path)),
    "smol-genai": ("smol-genai/whole.onnx", partial(from_model_builder, precision="fp32")),
    "smol-genai-q4": ("smol-genai-q4/whole.onnx", partial(from_model_builder, precision="int4")),
}


def model_file(folder: Path, form: str) -> Path:
    """It is made first, in this process, if the folder lacks it."""
    place, make = FORMS[form]
    if not (path := folder / place).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished := path.with_suffix(".part.onnx"))
        unfinished.replace(path)
    return path


def step_feeds(input_names: list[str], ids: np.ndarray, past: list[np.ndarray] | None = None) -> dict:
    """The inputs for the tokens `ids` of one sequence. `past` is the last step's outputs, in the order of PRESENT."""
    past = past or [np.zeros((1, CACHED_HEADS, 0, HEAD_SIZE), "f")] * len(PAST)
    positions = past[0].shape[2] + np.arange(ids.shape[1])
    feeds = {"input_ids": ids, "attention_mask": np.ones((1, positions[-1] + 1), "i8"), "position_ids": positions[None]}
    return {name: x for name, x in feeds.items() if name in input_names} | dict(zip(PAST, past, strict=True))


def step(path: Path, form: str, is_prompt: bool) -> dict:
    from transformers import AutoTokenizer

    model = model_file(path.parent, form)
    path.unlink(missing_ok=True)
    path.symlink_to(FORMS[form][0])
    session = onnxruntime_session(str(model), {})
    names = [arg.name for arg in session.get_inputs()]
    ids = AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="np").input_ids[:, :PROMPT_TOKENS]
    if is_prompt:
        return step_feeds(names, ids)
    logits, *past = session.run(["logits", *PRESENT], step_feeds(names, ids))
    return step_feeds(names, logits[:, -1:].argmax(-1), past)


BUILDERS = {
    f"{form}-{stage}": partial(step, form=form, is_prompt=stage == "prompt")
    for form in FORMS
    for stage in ("prompt", "decode")
}
