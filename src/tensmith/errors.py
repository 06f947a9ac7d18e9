"""The errors that Tensmith raises on purpose. Each message names the thing, the cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class TensmithError(Exception):
    """Base of every error that is about the user's model, input or options."""


class ModelError(TensmithError, ValueError):
    """The model is missing, unreadable or invalid."""


class UnsupportedError(TensmithError, NotImplementedError):
    """The model is valid but needs something that Tensmith, or strict mode, does not offer."""


class InputError(TensmithError, ValueError):
    """An array or an option does not fit the model."""


class CheckError(TensmithError):
    """A model that Tensmith made does not give the answers of the one it was made from. Nothing was written."""


class OutOfMemoryError(TensmithError, MemoryError):
    """The machine, or a limit on the process, leaves too little memory."""


@contextmanager
def needing_memory(to: str) -> Iterator[None]:
    """For a block or a function. `to` says what it does, as in "compile this model"."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        cause = f" ({error})" if str(error) else ""
        raise OutOfMemoryError(f"there is not enough memory to {to}{cause}; free some, or raise the limit") from None


def quoted(text: str | bytes, limit: int = 120) -> str:
    """A name from a model or a user, safe to print: in quotes, on one line, with no control characters."""
    if isinstance(text, bytes):  # As protobuf gives a name that is not UTF-8.
        text = text.decode(errors="replace")
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return f'"{shown}{"..." if len(text) > limit else ""}"'
