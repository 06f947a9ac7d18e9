"""Small models and oracles for tests."""

import _thread
import cProfile
import pstats
import signal
import sys
import threading
import time
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tensmith

# The newest that ONNX Runtime reads.
IR_VERSION = 10
# That of the onnx in requirements-dev.txt. `make test-lowest` has an older one.
_NEWEST_OPSET, _KNOWN_OPSET = 29, onnx.defs.onnx_opset_version()

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed: it is made for Linux only")
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
needs_new_onnx = pytest.mark.skipif(
    _KNOWN_OPSET < _NEWEST_OPSET, reason="an older onnx lacks a type or errs as an oracle"
)


def _known(opset):
    if _KNOWN_OPSET < opset <= _NEWEST_OPSET:
        pytest.skip(f"this onnx does not know opset {opset}")
    return opset


def not_on_windows(lacking):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {lacking}")


def random(*shape, dtype=np.float32, seed=0):
    """Normal floats, small integers or bools. The shape is part of the seed, so unlike shapes give unlike data."""
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iub":
        return generator.integers(-9 if np.dtype(dtype).kind == "i" else 0, 2 if dtype is bool else 10, shape).astype(
            dtype
        )
    return generator.standard_normal(shape).astype(dtype)


def parse(text, opset=17, **weights):
    """A model from a graph in ONNX's text syntax, with the keyword arrays as initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {_known(opset)}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def one_node(op, inputs, *, fed=1, dynamic=True, outputs=1, opset=21, **attributes):
    """A model of one node called "node", and its feeds.

    The first `fed` of `inputs` are fed as x0, x1..., the rest are constants, and None leaves one out. With `dynamic`,
    every axis of a fed input is symbolic; a tuple names the inputs for which that is so.
    """
    arrays = {f"x{place}": np.asarray(a) for place, a in enumerate(inputs) if a is not None}
    feeds = {name: a for name, a in arrays.items() if int(name[1:]) < fed}

    def declared(name, array):
        symbolic = dynamic if isinstance(dynamic, bool) else int(name[1:]) in dynamic
        shape = [None] * array.ndim if symbolic else array.shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    names = [f"y{place}" for place in range(outputs)]
    operands = ["" if a is None else f"x{place}" for place, a in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op, operands, names, "node", **attributes)],
        op,
        [declared(name, a) for name, a in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in names],
        [numpy_helper.from_array(a, name) for name, a in arrays.items() if name not in feeds],
    )
    return helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", _known(opset))]
    ), feeds


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def reference_outputs(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Types and shapes are equal; floats are close and everything else is exact."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "iubO":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=atol)


def check(model, *feed_sets, oracle=onnxruntime_outputs, rtol=1e-4, atol=1e-5, **options):
    """Compiles once, with no fallback, and compares with the oracle on each set of feeds. Gives the compiled model."""
    compiled = tensmith.compile(model, **{"strict": True, **options})
    for feeds in feed_sets:
        for actual, expected in zip(compiled.run(feeds).values(), oracle(model, feeds), strict=True):
            assert_same(actual, expected, rtol, atol)
    return compiled


def calls_made(function, *arguments):
    """A measure of work that does not depend on the machine's load."""
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return pstats.Stats(profile).total_calls


@contextmanager
def stopped_by_ctrl_c(seconds):
    """It is pressed after that much processor time, so that a busy machine changes nothing."""
    end, left = time.process_time() + seconds, threading.Event()

    def press():
        while not left.wait(0.005):
            if time.process_time() > end:
                return _thread.interrupt_main()
        return None

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts out ignoring it.
    (thread := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        left.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)
