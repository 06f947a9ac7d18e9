"""Stand-ins for methods of the child process that holds ONNX Runtime's sessions."""

import os
import signal

from tensmith.tools.measure.sessions import Sessions


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_loading_sinh(sessions, key, recipe):
    return die() if b"Sinh" in recipe.model else Sessions.load(sessions, key, recipe)


def census(sessions, key):
    return os.getpid(), len(sessions._sessions)
