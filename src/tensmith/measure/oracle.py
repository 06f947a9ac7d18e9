"""An independent answer for a model: from ONNX Runtime if it is installed and can load it, else onnx.reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tensmith.errors import TensmithError
from tensmith.frontend.external_data import external_tensors
from tensmith.frontend.source import Source
from tensmith.measure.engines import failure_text, import_peer
from tensmith.measure.feeds import Feeds

# ONNX Runtime's Python interface passes only NumPy's own types, and these end where bfloat16 begins.
_FIRST_EXOTIC_TYPE = onnx.TensorProto.BFLOAT16


class RejectedError(TensmithError):
    """The oracle gives no answer for this model and these inputs."""


@dataclass(frozen=True)
class Answer:
    engine: str
    outputs: dict[str, Any]


class Oracle:
    """A model that is loaded once and asked many times. `optimizing` lets ONNX Runtime rewrite it, as by default."""

    def __init__(self, source: Source, reference: bool = False, optimizing: bool = False) -> None:
        self._source = source
        self._run = None if reference else _onnxruntime(source, optimizing)
        self.engine = "onnxruntime" if self._run else "onnx.reference"

    def ask(self, feeds: Feeds) -> Answer:
        try:
            self._run = self._run or _reference(self._source)
            with np.errstate(all="ignore"):
                outputs = self._run(None, dict(feeds))
        except Exception as error:  # neither engine has a base class for its errors
            raise RejectedError(f"{self.engine} gives no answer: {failure_text(error)}") from error
        names = (output.name for output in self._source.proto.graph.output)
        return Answer(self.engine, dict(zip(names, outputs, strict=True)))


def with_outputs(source: Source, names: Sequence[str]) -> Source:
    """A copy of the model that also gives the named intermediate values."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    present = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return Source(proto, source.path)


def ask_oracle(source: Source, feeds: Feeds, also: Sequence[str] = ()) -> Answer:
    """The model's outputs, and the intermediate values that `also` names."""
    return Oracle(with_outputs(source, also) if also else source).ask(feeds)


def _onnxruntime(source: Source, optimizing: bool) -> Callable[..., Any] | None:
    graph = source.proto.graph
    if any(port.type.tensor_type.elem_type >= _FIRST_EXOTIC_TYPE for port in (*graph.input, *graph.output)):
        return None
    try:
        ort = import_peer("onnxruntime")
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if not optimizing:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # the model as it is written
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if source.path:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(source.path.parent)
            )
        model = str(source.file) if source.file else source.proto.SerializeToString()
        run: Callable[..., Any] = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run
    except Exception:  # not installed, or it lacks an operator or the opset
        return None
    return run


def _reference(source: Source) -> Callable[..., Any]:
    from onnx.reference import ReferenceEvaluator

    proto = with_outputs(source, ()).proto
    for tensor in external_tensors(proto):
        tensor.CopyFrom(onnx.numpy_helper.from_array(source.array(tensor), tensor.name))
    return ReferenceEvaluator(proto).run
