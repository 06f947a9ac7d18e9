"""An independent answer for a model: from ONNX Runtime if it is installed and can run it, else onnx.reference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from tensmith.errors import TensmithError
from tensmith.frontend.external_data import external_tensors
from tensmith.frontend.source import Source
from tensmith.frontend.write.saving import size_on_disk
from tensmith.tools.measure.child import DiedError, EngineError
from tensmith.tools.measure.engines import failure_text
from tensmith.tools.measure.feeds import Feeds
from tensmith.tools.measure.sessions import Recipe, Session

ONNXRUNTIME, REFERENCE = "onnxruntime", "onnx.reference"
# ONNX Runtime's Python interface passes only NumPy's own types, and these end where bfloat16 begins.
_FIRST_EXOTIC_TYPE = onnx.TensorProto.BFLOAT16
# onnx.reference takes minutes over a model and inputs that are much larger.
_REFERENCE_BYTES = 1 << 18


class RejectedError(TensmithError):
    """The oracle gives no answer for this model and these inputs."""


class CrashedError(RejectedError):
    """ONNX Runtime died on them, which does not show that anything is wrong with either."""


@dataclass(frozen=True)
class Answer:
    """`crash` says how ONNX Runtime died, if that is why onnx.reference answers."""

    engine: str
    outputs: dict[str, Any]
    crash: str | None = None


class Oracle:
    """A model that is loaded once and asked many times. `optimizing` lets ONNX Runtime rewrite it, as by default."""

    def __init__(self, source: Source, optimizing: bool = False) -> None:
        self._source, self._optimizing = source, optimizing

    def ask(self, feeds: Feeds) -> Answer:
        try:
            if session := self._session:
                return Answer(ONNXRUNTIME, self._named(session.run(feeds)))
        except DiedError as error:
            if not self.is_small(feeds):
                raise CrashedError(f"{error}, and this is too much work for {REFERENCE}") from error
            try:
                return Answer(REFERENCE, self.ask_reference(feeds).outputs, str(error))
            except RejectedError as second:
                raise CrashedError(f"{error}, and {second}") from error
        except EngineError as error:
            raise RejectedError(str(error)) from error
        return self.ask_reference(feeds)

    def ask_reference(self, feeds: Feeds) -> Answer:
        try:
            with np.errstate(all="ignore"):
                return Answer(REFERENCE, self._named(self._reference.run(None, dict(feeds))))
        except Exception as error:  # it has no base class for its errors
            raise RejectedError(f"{REFERENCE} failed: {failure_text(error)}") from error

    def is_small(self, feeds: Feeds) -> bool:
        """Whether onnx.reference is quick enough for a second opinion."""
        given: int = sum(getattr(x, "nbytes", 0) for x in feeds.values())
        return size_on_disk(self._source.proto) + given <= _REFERENCE_BYTES

    def loads_in_onnxruntime(self) -> bool:
        with suppress(DiedError):
            return self._session is not None
        return False

    @cached_property
    def _session(self) -> Session | None:
        return open_session(self._source, self._optimizing)

    @cached_property
    def _reference(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        proto = with_outputs(self._source, ()).proto
        for tensor in external_tensors(proto):
            tensor.CopyFrom(onnx.numpy_helper.from_array(self._source.array(tensor), tensor.name))
        return ReferenceEvaluator(proto)

    def _named(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip((output.name for output in self._source.proto.graph.output), outputs, strict=True))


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


def open_session(source: Source, optimizing: bool) -> Session | None:
    """None if ONNX Runtime is not installed, or lacks a type, an operator or the opset. DiedError if it crashes."""
    graph = source.proto.graph
    if any(port.type.tensor_type.elem_type >= _FIRST_EXOTIC_TYPE for port in (*graph.input, *graph.output)):
        return None
    try:
        return Session(partial(_recipe, source, optimizing)) if find_spec(ONNXRUNTIME) else None
    except DiedError:
        raise
    except TensmithError:
        return None


def _recipe(source: Source, optimizing: bool) -> Recipe:
    model = str(source.file) if source.file else source.serialized()
    return Recipe(model, str(source.path.parent) if source.path else None, optimizing)
