"""Models of many separate nodes, so that one compilation checks them all against ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tensmith
from tests.support import IR_VERSION, assert_same, onnxruntime_outputs

DOMAINS = ("com.microsoft", "com.microsoft.nchwc")


class Fed:
    """An array that is an input of the model. The `dynamic` axes are symbolic."""

    def __init__(self, array, *dynamic):
        self.array, self.dynamic = np.asarray(array), dynamic


class Nodes:
    def __init__(self, opset=21):
        self.graph, self.feeds, self.opset = onnx.GraphProto(name="nodes"), {}, opset

    def name(self, given):
        """None leaves an input out, a text is an earlier output, and a plain array is a constant."""
        if given is None or isinstance(given, str):
            return given or ""
        name = f"x{len(self.graph.input) + len(self.graph.initializer)}"
        if isinstance(given, Fed):
            self.feeds[name] = array = given.array
            shape = [None if axis in given.dynamic else n for axis, n in enumerate(array.shape)]
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        else:
            self.graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
        return name

    def add(self, op, *inputs, outputs=1, domain=DOMAINS[0], shown=True, **attributes):
        """`outputs` is a count, or says of each output whether it is there. Gives the name of the first."""
        node = f"{op}{len(self.graph.node)}"
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [f"{node}_{place}" if there else "" for place, there in enumerate(wanted)]
        self.graph.node.append(
            helper.make_node(op, list(map(self.name, inputs)), names, node, None, domain, **attributes)
        )
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name and shown)
        if op.endswith("MultiHeadAttention") and len(names) == 4:  # ONNX Runtime infers no type for the scores.
            self.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return names[0]

    @property
    def model(self):
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in DOMAINS)]
        return helper.make_model(self.graph, ir_version=IR_VERSION, opset_imports=opsets)

    def check(self, *changes, expected=None, rtol=1e-4, atol=2e-5, **options):
        """Compares with ONNX Runtime, or with the `expected` arrays, on the feeds and on each change to them."""
        compiled = tensmith.compile(self.model, strict=True, **options)
        for feeds in (self.feeds | change for change in ({}, *changes)):
            wanted = onnxruntime_outputs(self.model, feeds) if expected is None else expected
            for (name, actual), right in zip(compiled.run(feeds).items(), wanted, strict=True):
                try:
                    assert_same(actual, right, rtol, atol)
                except AssertionError as error:
                    raise AssertionError(f"{name}: {error}") from None
        return compiled
