"""Ray is too large to be among the tests' dependencies. Install "ray[data]" and the example runs whole."""

import pickle
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import tensmith
from examples import batch_ray
from tests.runtime.models import python
from tests.support import assert_same, onnxruntime_outputs, random


def test_a_worker_predicts_with_the_shipped_model_and_keeps_other_columns(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=pickle.loads))
    worker = batch_ray.Predictor(pickle.dumps(tensmith.compile(batch_ray.small_model())))
    found = worker({"id": np.arange(5), "features": random(5, 64).astype(float)})
    assert list(found) == ["id", "scores"]
    assert_same(found["scores"], onnxruntime_outputs(batch_ray.small_model(), {"features": random(5, 64)})[0])


@pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")
def test_the_example_runs_on_a_local_ray():
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')"
    assert "20,000 rows" in python(code, batch_ray.__file__)
