import math

import numpy as np

from tensmith.frontend.source import load_source
from tensmith.tools.measure.oracle import ask_oracle
from tensmith.tools.measure.resnet import resnet50


def test_it_is_resnet50_and_its_activations_stay_in_range():
    model = resnet50()
    trained = [tensor for tensor in model.graph.initializer if not tensor.name.endswith((".mean", ".variance"))]
    assert sum(math.prod(tensor.dims) for tensor in trained) == 25_557_032
    relus = [node.output[0] for node in model.graph.node if node.op_type == "Relu"]
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), dtype=np.float32)
    values = ask_oracle(load_source(model), {"input": images}, also=relus).outputs
    assert values["output"].shape == (2, 1000) and len(relus) == 49
    assert all(0.1 < value.std() < 20 for value in values.values())
    # The images must matter, or a check of the output to 1e-4 would say little.
    assert np.linalg.norm(values["output"][0] - values["output"][1]) > 3e-3 * np.linalg.norm(values["output"][0])
