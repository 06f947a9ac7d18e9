"""How a caller ends its own run early, at the places where Python would also see Ctrl-C."""

from collections.abc import Callable
from contextvars import ContextVar

# Called between the steps of a program, and between the pieces of a long segment. It raises to end the run.
checkpoint: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint", default=None)
