"""Runs a node that is kept as ONNX: by our own NumPy function or generated code, or else with onnx.reference."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensmith.errors import quoted
from tensmith.graph.dtypes import SMALL_INTEGERS, Array, DType
from tensmith.runtime.numpy_ops import NUMPY_OPS, RANDOM, is_ours
from tensmith.runtime.numpy_ops.strings import cast_text
from tensmith.runtime.program import HostCall
from tensmith.runtime.seeds import shared_seed
from tensmith.runtime.specialized import specializing
from tensmith.runtime.trust import is_trusted

_CASTS = ("Cast", "CastLike")


class EvaluationError(Exception):
    """The node cannot be computed on these arguments. The caller knows whether the model or its input is at fault."""


class Evaluator:
    """Computes the one node of a serialized model. A random node draws from a stream of its own.

    `by_reference` says that compiling the node would not help, and that any warning about that has been seen to.
    """

    def __init__(self, model: bytes, seed: int | None = None, by_reference: bool = False) -> None:
        proto = onnx.ModelProto.FromString(model)
        self._dtypes = [_element_dtype(output.type) for output in proto.graph.output]
        by_reference = by_reference or is_trusted(proto.graph.node[0])
        try:
            own = _in_numpy(proto, seed)
            self._compute = own or (_reference(proto) if by_reference else specializing(proto, seed))
        except Exception as error:
            raise EvaluationError(error_text(error)) from error

    @np.errstate(all="ignore")
    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            made = self._compute(*arguments)
            results = made if isinstance(made, tuple) else (made,)
            return [_conformed(results[place], dtype) for place, dtype in enumerate(self._dtypes)]
        except MemoryError:
            raise
        except Exception as error:  # onnx.reference has no class of errors of its own.
            raise EvaluationError(error_text(error)) from error


_evaluators: dict[int, Evaluator] = {}


def evaluator_of(call: HostCall) -> Evaluator:
    """Made on first use, and kept as long as the program is."""
    key = id(call)
    if key not in _evaluators:
        _evaluators[key] = Evaluator(call.attrs["model"], call.attrs.get("seed"), call.attrs.get("by_reference", False))
        weakref.finalize(call, _evaluators.pop, key, None)
    return _evaluators[key]


def knows(domain: str, op: str, version: int) -> bool:
    """Whether a standard operator can be evaluated."""
    if op in NUMPY_OPS:
        return True
    from onnx.reference import ReferenceEvaluator

    node = onnx.helper.make_node(op, [], [], domain=domain)
    try:
        # Only this looks an operator up without also building a node, which needs valid attributes.
        ReferenceEvaluator(onnx.GraphProto(), opsets={domain: version})._load_impl(node)
    except (NotImplementedError, RuntimeError):
        return False
    return True


def error_text(error: BaseException) -> str:
    """Another library's exception on one printable line."""
    return quoted(" ".join(str(error.__cause__ or error).split()) or type(error).__name__, limit=300)[1:-1]


def _element_dtype(kind: onnx.TypeProto) -> DType | None:
    element = kind.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(element) if element else None


def _conformed(result: Any, dtype: DType | None) -> Any:
    # onnx.reference often widens to float64, and gives strings in NumPy's fixed-width type.
    return result if dtype is None else np.asarray(result, dtype, order="C")


def _rounded(x: Array, *, dtype: DType) -> Array:
    """ONNX rounds on the way to integers of 2 and 4 bits, unlike to any other. onnx.reference does not."""
    return (x if x.dtype.kind in "iub" else np.rint(x.astype(np.float64))).astype(np.int64).astype(dtype)


def _own_cast(graph: onnx.GraphProto) -> Callable[..., Any] | None:
    if any(port.type.tensor_type.elem_type == onnx.TensorProto.STRING for port in (*graph.input[:1], *graph.output)):
        return cast_text
    return _rounded if _element_dtype(graph.output[0].type) in SMALL_INTEGERS else None


def runs_in_numpy(model: onnx.ModelProto) -> bool:
    (node,) = model.graph.node
    if node.op_type in _CASTS:
        return _own_cast(model.graph) is not None
    return is_ours(node.op_type, next(opset.version for opset in model.opset_import if opset.domain == node.domain))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.TENSOR:
        return onnx.numpy_helper.to_array(attribute.t)
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    found = onnx.helper.get_attribute_value(attribute)
    return found.decode(errors="replace") if isinstance(found, bytes) else found


def _in_numpy(model: onnx.ModelProto, given: int | None) -> Callable[..., Any] | None:
    if not runs_in_numpy(model):
        return None
    (node,), dtype = model.graph.node, _element_dtype(model.graph.output[0].type)
    if node.op_type in _CASTS and (convert := _own_cast(model.graph)):
        return lambda x, *like: convert(x, dtype=np.dtype(dtype))
    attrs = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attrs.setdefault("num_outputs", len(node.output))
    if node.op_type in (*RANDOM, "DictVectorizer"):
        attrs["dtype"] = dtype
    if node.op_type in RANDOM:
        own = attrs.pop("seed", None)
        shared = shared_seed() if given is None else given
        seed = shared if own is None else int(np.float32(own).view(np.uint32))
        draw = NUMPY_OPS[node.op_type](**attrs)
        if seed is None:  # With no state to inherit, forked workers cannot repeat each other.
            return lambda *arguments: draw(*arguments, generator=np.random.default_rng())
        return partial(draw, generator=np.random.default_rng(seed))
    return NUMPY_OPS[node.op_type](**attrs)


def _reference(model: onnx.ModelProto) -> Callable[..., Any]:
    from onnx.reference import ReferenceEvaluator

    run, names = ReferenceEvaluator(model).run, list(model.graph.node[0].input)
    return lambda *arguments: tuple(run(None, {n: x for n, x in zip(names, arguments, strict=False) if n}))
