"""Builds a graph that is valid at several input shapes at once, by inferring each node's shape at every one of them."""

from dataclasses import dataclass
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

RUNS = 3  # How many sets of inputs a graph gets.
FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)


class Unfit(Exception):
    """This step does not apply to this tensor, or not in this opset."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shapes: tuple  # One for each run.

    @property
    def rank(self):
        return len(self.shapes[0])

    def sizes(self, axis):
        return tuple(shape[axis] for shape in self.shapes)

    def least(self, axis):
        return min(self.sizes(axis))

    def fixed(self, axis):
        """The size of an axis that must not vary."""
        need(-self.rank <= axis < self.rank and len(set(self.sizes(axis))) == 1)
        return self.shapes[0][axis]


class Builder:
    largest = 20_000  # Elements in one tensor.

    def __init__(self, seed):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice([10, 11, 12, 13, 14, 17, 17, 18, 20, 21])
        self.nodes, self.weights, self.inputs = [], {}, []
        self.feeds = [{} for _ in range(RUNS)]
        self.axes = {}  # The name of each dynamic axis, by its sizes.
        self._count = 0

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def axis(self, x):
        """Counted from either end, where the opset allows that."""
        need(x.rank > 0)
        return self.random.randrange(-x.rank if self.opset >= 11 else 0, x.rank)

    def dynamic_sizes(self, *options):
        sizes = tuple(self.random.sample(options, RUNS))
        self.axes.setdefault(sizes, f"n{len(self.axes)}")
        return sizes

    def input(self, dimensions, dtype=FLOAT, low=0, high=2):
        """Each dimension is a number, or a number for each run."""
        shapes = tuple(tuple(d if isinstance(d, int) else d[run] for d in dimensions) for run in range(RUNS))
        x = Tensor(self._name("x"), dtype, shapes)
        for feeds, shape in zip(self.feeds, shapes, strict=True):
            drawn = (
                self.numbers.standard_normal(shape) if dtype.kind == "f" else self.numbers.integers(low, high, shape)
            )
            feeds[x.name] = np.asarray(drawn, dtype)
        declared = [x.sizes(a)[0] if len(set(x.sizes(a))) == 1 else self.axes.get(x.sizes(a)) for a in range(x.rank)]
        self.inputs.append(helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(dtype), declared))
        return x

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        array = array.astype(FLOAT) if dtype is None and array.dtype.kind == "f" else array
        name = self._name("w")
        self.weights[name] = numpy_helper.from_array(array, name)
        return Tensor(name, array.dtype, (array.shape,) * RUNS)

    def weight(self, *shape, fan_in=1):
        return self.constant(self.numbers.standard_normal(shape) / np.sqrt(max(fan_in, 1)))

    def op(self, op, *operands, outputs=1, shapes=None, **attributes):
        """Adds a node. A keyword that this opset takes as an input becomes one. `shapes` replaces inference."""
        need(onnx.defs.has(op, self.opset))
        schema = onnx.defs.get_schema(op, self.opset)
        like = next((x.dtype for x in reversed(operands) if isinstance(x, Tensor)), None)
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x, like) for x in operands]
        for place, formal in enumerate(schema.inputs):
            if formal.name in attributes:
                given = attributes.pop(formal.name)
                inputs += [None] * (place + 1 - len(inputs))
                inputs[place] = given if isinstance(given, Tensor) else self.constant(given)
        need(attributes.keys() <= schema.attributes.keys())
        names = [self._name("v") for _ in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, f"{op}_{names[0]}", **attributes)
        inferred = [self._infer(schema, node, inputs, run) for run in range(RUNS)]
        results = []
        for name in names:
            types = [found[name].tensor_type for found in inferred]
            need(
                shapes or all(t.HasField("shape") and all(d.HasField("dim_value") for d in t.shape.dim) for t in types)
            )
            own = shapes or [[d.dim_value for d in t.shape.dim] for t in types]
            need(all(0 < np.prod(s) <= self.largest and min(s, default=1) > 0 and len(s) <= 5 for s in own))
            results.append(Tensor(name, helper.tensor_dtype_to_np_dtype(types[0].elem_type), tuple(map(tuple, own))))
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def attempt(self, step, x):
        """What a step makes of `x`. If it does not fit, None, and nothing has changed."""
        nodes, inputs = len(self.nodes), len(self.inputs)
        try:
            return step(self, x)
        except Unfit:
            del self.nodes[nodes:], self.inputs[inputs:]
            return None

    def finish(self, outputs):
        """The model, and the inputs for each run."""
        read = {name for node in self.nodes for name in node.input}
        declared = [
            helper.make_tensor_value_info(y.name, helper.np_dtype_to_tensor_dtype(y.dtype), [None] * y.rank)
            for y in outputs
        ]
        weights = [tensor for name, tensor in self.weights.items() if name in read]
        graph = helper.make_graph(self.nodes, "random", self.inputs, declared, weights)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        return model, [{port.name: feeds[port.name] for port in self.inputs} for feeds in self.feeds]

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _infer(self, schema, node, inputs, run):
        present = [x for x in inputs if x]
        types = {
            x.name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shapes[run])
            for x in present
        }
        known = {x.name: self.weights[x.name] for x in present if x.name in self.weights}
        try:
            return onnx.shape_inference.infer_node_outputs(schema, node, types, known)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            raise Unfit from None
