"""Stand-ins for methods of the child process that holds ONNX Runtime's sessions."""

import os
import sys

from tensmith.tools.measure.sessions import Sessions

# Windows has no signals. Its `kill` ends a process with that status.
KILL, KILLED = 9, "status 9" if sys.platform == "win32" else "signal 9"


def die(*_):
    os.kill(os.getpid(), KILL)


def die_loading_sinh(sessions, key, recipe):
    return die() if b"Sinh" in recipe.model else Sessions.load(sessions, key, recipe)


def census(sessions, key):
    return os.getpid(), len(sessions._sessions)
