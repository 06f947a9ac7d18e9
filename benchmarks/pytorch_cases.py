"""The Hugging Face models that `pytorch_models` times, and their inputs.

As a program, it prints the seconds from having a module to having the compiled one. Those include importing Tensmith,
so nothing here may import it sooner.
"""

import sys
import time

import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def tokens(batch, length, answer=None):
    """Every row but the first is padded."""
    mask = torch.arange(length) < torch.tensor([length - row * length // (2 * batch) for row in range(batch)])[:, None]
    inputs = {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask.long()}
    return inputs | ({"decoder_input_ids": torch.randint(1000, 20000, (batch, answer))} if answer else {})


def images(batch, height=224, width=224):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def speech(batch):
    return {"input_features": torch.randn(batch, 80, 3000)}


_TEXTS = [(1, 12), (1, 1), (4, 33), (1, 128)]
# The class, the checkpoint, what makes inputs, and its arguments: first for the example, then for the other shapes.
MODELS = {
    "minilm": ("AutoModel", MINILM, tokens, _TEXTS),
    "bert-ner": ("AutoModelForTokenClassification", "dslim/bert-base-NER", tokens, _TEXTS),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224", images, [(1,), (2,), (3,), (4,)]),
    "resnet-50": (
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        images,
        [(1,), (4,), (1, 320, 256), (2, 161, 193)],
    ),
    "whisper-encoder": ("AutoModel", "openai/whisper-tiny", speech, [(1,), (2,), (3,), (4,)]),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", tokens, _TEXTS),
    "flan-t5-small": (
        "AutoModelForSeq2SeqLM",
        "google/flan-t5-small",
        tokens,
        [(1, 12, 5), (1, 7, 1), (4, 33, 9), (1, 128, 32)],
    ),
}


def loaded(name):
    """The module, and its inputs at each shape."""
    kind, checkpoint, make, sizes = MODELS[name]
    module = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32).eval()
    torch.manual_seed(0)
    return module.encoder if make is speech else module, [make(*each) for each in sizes]


def main(name, threads):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module, inputs = loaded(name)
    start = time.perf_counter()
    from tensmith.torch import compile_module

    compile_module(module, inputs[0], threads=int(threads))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
