import numpy as np
import onnx
import pytest
import torch
import transformers

import tensmith
from benchmarks import models
from benchmarks.gpu_check.checks import relative_error
from tensmith.tools.measure.resnet import resnet50
from tests.support import onnxruntime_outputs, random


def exported(module, feeds, tmp_path):
    axes = {name: {0: "batch"} for name in feeds}
    path = tmp_path / "model.onnx"
    examples = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        module.eval(), examples, path, input_names=list(feeds), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    return onnx.load(path), feeds


def small_resnet(tmp_path):
    model = resnet50()
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 33
    return model, {"input": random(1, 3, 33, 33)}


def small_mobilenet(tmp_path):
    return exported(models.mobilenet()[0], {"input": random(1, 3, 33, 33)}, tmp_path)


def seeded_minilm(tmp_path):
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=100, **shape))
    feeds = {
        "input_ids": random(1, 11, dtype=np.uint8).astype(np.int64),
        "attention_mask": 1 * (np.arange(11) < 9)[None],
    }
    return exported(models.First(encoder, *feeds), feeds, tmp_path)


def small_unet(tmp_path):
    feeds = {"input": random(1, 4, 8, 12), "timestep": np.array([500]), "context": random(1, 5, 768)}
    return exported(models.UNet(), feeds, tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("network", [small_resnet, small_mobilenet, seeded_minilm, small_unet])
def test_a_whole_network_runs_in_the_interpreter(network, tmp_path):
    torch.manual_seed(0)
    model, feeds = network(tmp_path)
    (found,) = tensmith.compile(model, "triton-interpreter", strict=True).run(feeds).values()
    relative_error(found, onnxruntime_outputs(model, feeds)[0], 1e-4)
