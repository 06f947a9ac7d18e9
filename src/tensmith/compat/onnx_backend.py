"""Tensmith as an `onnx.backend`: what ONNX's own test suite drives. The module itself can stand for the class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

import tensmith
from tensmith.errors import InputError, UnsupportedError, quoted

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    def __init__(self, model: tensmith.Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only input. Outputs go by position or by name."""
        results = self.model.run(_named(inputs, [port.name for port in self.model.inputs]))
        return self._outputs(*(results[port.name] for port in self.model.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`kwargs` are `tensmith.compile`'s options. ONNX's test runner adds its tolerances, which are ignored."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the ONNX backend runs on the CPU, not on {quoted(device)}")
        return BackendRep(tensmith.compile(model, **{k: v for k, v in kwargs.items() if k not in ("rtol", "atol")}))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        version = kwargs.pop("opset_version", None) or defs.get_schema(node.op_type, node.domain).since_version
        feeds = {name: np.asarray(x) for name, x in _named(inputs, list(filter(None, node.input))).items()}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        graph = helper.make_graph([node], "node", ports, [ValueInfoProto(name=name) for name in node.output if name])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, feeds, device, **kwargs)


def _named(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes {len(names)} inputs, but {len(values)} were given")
    return dict(zip(names, values, strict=True))


supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
