"""Stands in for `pyinfinitensor.onnx`: `from tensmith.compat.infinitensor import OnnxStub, backend`."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

import tensmith
from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.frontend.read.model import import_graph
from tensmith.frontend.source import SourceLike, load_source
from tensmith.frontend.write.model import self_contained
from tensmith.graph import sizes
from tensmith.graph.dtypes import Array, DType
from tensmith.runtime.program import Port
from tensmith.timing import time_calls
from tensmith.tools.measure.check_inputs import symbol_values
from tensmith.tools.measure.feeds import choose_shapes

__all__ = ["OnnxStub", "Runtime", "Tensor", "backend", "from_onnx"]

_TIMED_RUNS = 5
_PRECISIONS = {"default": "fp32", "tf32": "tf32", "fp16": "fp16", "bf16": "bf16"}


@dataclass(frozen=True)
class Runtime:
    device: str


class Tensor:
    """An input or output. It holds zeros until it is filled, and copies whatever goes in or out."""

    def __init__(self, port: Port, shape: Callable[[], Sequence[int]]) -> None:
        if port.dtype is None:
            raise UnsupportedError(f"{quoted(port.name)} is not a tensor; use tensmith.compile for this model")
        self._name, self._find_shape = port.name, shape
        self._dtype: DType = port.dtype
        self._stored: Array | None = None

    @property
    def _array(self) -> Array:
        if self._stored is None:
            self._stored = np.zeros(self._find_shape(), self._dtype)
        return self._stored

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dtype(self) -> int:
        """As in `onnx.TensorProto`."""
        return int(helper.np_dtype_to_tensor_dtype(self._dtype))

    def copyin_numpy(self, array: ArrayLike) -> None:
        given = np.asarray(array)
        self._expect(given.dtype)
        if given.shape != self._array.shape:
            raise InputError(
                f"{quoted(self._name)} has shape {self._array.shape}, not {given.shape}; set_input changes it"
            )
        self._stored = given.astype(self._dtype)

    def copyout_numpy(self) -> Array:
        return self._array.copy()

    def _copyin(self, dtype: DTypeLike, values: Sequence[float]) -> None:
        self._expect(dtype)
        try:
            given = np.array(values, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{quoted(self._name)} takes a flat list of {np.dtype(dtype)}: {error}") from None
        if given.size != self._array.size:
            raise InputError(
                f"{quoted(self._name)} of shape {self._array.shape} takes {self._array.size} values, "
                f"not {given.size}; set_input changes its shape"
            )
        self._stored = given.astype(self._dtype).reshape(self._array.shape)

    def _copyout(self, dtype: DTypeLike) -> list[Any]:
        self._expect(dtype)
        values: list[Any] = self._array.astype(dtype).ravel().tolist()
        return values

    def _expect(self, dtype: DTypeLike) -> None:
        # Lists of bools go by the name of int8.
        if self._dtype != dtype and not (self._dtype == np.bool_ and dtype == np.int8):
            raise InputError(f"{quoted(self._name)} holds {self._dtype}, not {np.dtype(dtype)}")

    copyin_float, copyout_float = partialmethod(_copyin, np.float32), partialmethod(_copyout, np.float32)
    copyin_int32, copyout_int32 = partialmethod(_copyin, np.int32), partialmethod(_copyout, np.int32)
    copyin_int64, copyout_int64 = partialmethod(_copyin, np.int64), partialmethod(_copyout, np.int64)
    copyin_int8, copyout_int8 = partialmethod(_copyin, np.int8), partialmethod(_copyout, np.int8)
    copyin_uint8, copyout_uint8 = partialmethod(_copyin, np.uint8), partialmethod(_copyout, np.uint8)


class backend:
    """The devices. Asking for one that is absent is an error."""

    Runtime, Tensor = Runtime, Tensor

    @staticmethod
    def cpu_runtime() -> Any:
        return Runtime("cpu")

    @staticmethod
    def cuda_runtime(device: int = 0) -> Any:
        return _present(f"cuda:{device}" if device else "cuda")

    @staticmethod
    def bang_runtime() -> Any:
        return _present("mlu")


def _present(device: str) -> Runtime:
    probe = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
    tensmith.compile(onnx.parser.parse_model(probe), device=device)
    return Runtime(device)


class OnnxStub:
    """A compiled model with its input and output tensors. Unknown dimensions start as 1."""

    def __init__(
        self,
        model: SourceLike,
        runtime: Runtime,
        use_naive_allocator: bool = False,
        matmul_compute_type: str = "default",
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise InputError("the runtime must come from backend.cpu_runtime(), cuda_runtime() or bang_runtime()")
        if matmul_compute_type not in _PRECISIONS:
            raise InputError(f"matmul_compute_type must be one of {', '.join(_PRECISIONS)}")
        self._source, self._is_optimized = load_source(model), False
        self._options: dict[str, Any] = {"device": runtime.device, "precision": _PRECISIONS[matmul_compute_type]}
        self._model = tensmith.compile(self._source, **self._options)
        self._shapes = {
            p.name: tuple(n if isinstance(n, int) else 1 for n in p.shape or ()) for p in self._model.inputs
        }
        self.inputs = {p.name: Tensor(p, partial(self._input_shape, p.name)) for p in self._model.inputs}
        self.outputs = {p.name: Tensor(p, partial(self._output_shape, p.name)) for p in self._model.outputs}
        self.tensors = self.outputs | self.inputs

    def init(self) -> None:
        """Memory is laid out as it is needed, so there is nothing to do and every value stays."""

    def optimize(self) -> None:
        """What runs is always optimized. From now on `to_onnx` gives the optimized graph too."""
        self._is_optimized = True

    def tune(self) -> None:
        """Times the candidates on this machine, at the current input shapes."""
        self._model = tensmith.compile(self._source, shapes=self._shapes, tune=True, **self._options)

    def run(self) -> None:
        for name, array in self._results().items():
            self.outputs[name]._stored = array

    def run_with_cudagraph(self) -> None:
        """The same as `run`: a whole plan is one launch on every device."""
        self.run()

    def set_input(self, inputShapes: Sequence[Sequence[int]]) -> None:
        """A shape for each input, in order. An input whose shape stays keeps its values."""
        if len(inputShapes) > len(self.inputs):
            raise InputError(f"the model has {len(self.inputs)} inputs, but got {len(inputShapes)} shapes")
        given = {name: tuple(map(int, shape)) for name, shape in zip(self.inputs, inputShapes, strict=False)}
        changed = {name: shape for name, shape in given.items() if shape != self._shapes[name]}
        self._shapes = choose_shapes(self._model.inputs, self._shapes | given)
        for tensor in (*map(self.inputs.__getitem__, changed), *(self.outputs.values() if changed else ())):
            tensor._stored = None

    def getShape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise InputError(
                f"{quoted(name)} is no input or output; the model has {', '.join(map(quoted, self.tensors))}"
            )
        return self.tensors[name].shape()

    def get_perf_time(self) -> float:
        """The median milliseconds of a few runs on the current inputs."""
        return 1e3 * statistics.median(time_calls(self._results, 1 + _TIMED_RUNS)[1:])

    def to_onnx(self, name: str) -> onnx.ModelProto:
        if self._is_optimized:
            model = tensmith.optimize(self._source, shapes=self._shapes, seconds=0).model
        else:
            model = self_contained(self._source)
        model.graph.name = name
        return model

    def _results(self) -> dict[str, Any]:
        return self._model.run({name: tensor._array for name, tensor in self.inputs.items()})

    def _input_shape(self, name: str) -> Sequence[int]:
        return self._shapes[name]

    def _output_shape(self, name: str) -> Sequence[int]:
        """Asked only before a run. A shape that depends on values is that for the current ones."""
        known = symbol_values(self._shapes)
        graph = import_graph(self._source, example=known)
        shape = graph.outputs[graph.output_names.index(name)].type.shape
        if shape is None or any(v.label not in known for size in shape for v in sizes.variables(size)):
            return tuple(self._results()[name].shape)
        return [max(sizes.evaluate(size, known.__getitem__), 0) for size in shape]


def from_onnx(model: SourceLike, runtime: Runtime) -> tuple[dict[str, Tensor], dict[str, Tensor], OnnxStub]:
    stub = OnnxStub(model, runtime)
    return stub.inputs, stub.outputs, stub
