"""An object in a process of its own, whose threads, heap and crashes are not the caller's."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tensmith.errors import TensmithError, quoted
from tensmith.tools.measure.engines import failure_text

Server = TypeVar("Server")
Reply = TypeVar("Reply")
Arguments = ParamSpec("Arguments")


class EngineError(TensmithError):
    """An engine refused the model or its inputs, or died."""


class DiedError(EngineError):
    """An engine's process ended in the middle of its work."""


class Child(Generic[Server]):
    """The parent's end, for one thread at a time. The process ends with `close`, or with the parent."""

    def __init__(self, name: str, server: type[Server]) -> None:
        self.name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        # Not multiprocessing: it would import the caller's main script again.
        program = f"import {__name__} as c, {server.__module__} as s; c.serve({name!r}, s.{server.__name__}())"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path for path in sys.path if path)},
        )
        _children.add(self)

    @property
    def is_closed(self) -> bool:
        return self._log.closed

    def call(
        self, method: Callable[Concatenate[Server, Arguments], Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Reply:
        """Runs a method of the server. Its errors arrive as they are if they are ours, else as EngineError."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, args, kwargs), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            reply: Reply = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):  # On Windows a broken pipe is a plain OSError.
            cause = self._cause_of_death()
            self.close()
            raise DiedError(f"{self.name}'s process ended with {cause}") from None
        except BaseException:  # After an interruption, the next call would get this one's reply.
            self.close()
            raise
        if isinstance(reply, TensmithError):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_files()

    def _close_files(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            pipe.raw.close()  # type: ignore[union-attr]  # Past the buffer, which may hold half a request.
        self._log.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        return f"{cause}: {quoted(last_words, limit=300)}" if last_words else cause


_children: weakref.WeakSet[Child[Any]] = weakref.WeakSet()


def _disown_children() -> None:
    """A fork's copies of the pipes would keep the children alive after their parent."""
    for child in list(_children):
        child._process.poll()  # This finds that it is no child of the fork, so that `close` will not kill it.
        child._close_files()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_children)


def serve(name: str, server: object) -> None:
    """The child's end."""
    # Ctrl-C is for the parent, which ends this process. On Windows the parent sees it only once the pipe has closed.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints stays out of the replies
    incoming = os.dup(0)
    # On Windows a library that is being loaded inspects stdin, and would wait for ever behind the listener's read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    while True:
        replies.write(_reply(name, server, *requests.get()))
        replies.flush()


def _listen(incoming: int, requests: queue.SimpleQueue[Any]) -> None:
    """In a thread of its own, so that the parent's end is noticed even during a call that never returns."""
    try:
        with open(incoming, "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _reply(
    name: str, server: object, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bytes:
    try:
        return pickle.dumps(method(server, *args, **kwargs), pickle.HIGHEST_PROTOCOL)
    except TensmithError as error:
        return pickle.dumps(error)
    except Exception as error:  # no engine has a base class for its errors
        return pickle.dumps(EngineError(f"{name} failed: {failure_text(error)}"))
