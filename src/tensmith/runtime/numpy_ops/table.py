"""The table of operators in NumPy, and the decorators that fill it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Each takes a node's attributes, and gives the function of its inputs.
NUMPY_OPS: dict[str, Callable[..., Callable[..., Any]]] = {}
# These also get a `generator`, and their result's type as `dtype`.
RANDOM = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)
_BEFORE_OPSET_13 = frozenset(["Softmax", "LogSoftmax", "Hardmax"])


def is_ours(op: str, opset: int) -> bool:
    return op in NUMPY_OPS and not (op in _BEFORE_OPSET_13 and opset >= 13)


def prepares(*ops: str) -> Callable[[F], F]:
    """For an operator with work to do once, such as building a vocabulary. Bad attributes raise a ValueError."""

    def register(function: F) -> F:
        NUMPY_OPS.update(dict.fromkeys(ops, function))
        return function

    return register


def implements(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        prepares(*ops)(partial(partial, function))
        return function

    return register
