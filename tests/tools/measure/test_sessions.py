import gc
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.frontend.source import Source
from tensmith.tools.measure import sessions
from tensmith.tools.measure.oracle import Oracle, open_session
from tests.support import not_on_windows
from tests.tools.measure import crashes
from tests.tools.measure.models import WEIGHT, dense, parse

X = np.ones((2, 7), np.float32)
ENDLESS = """g (float[1] x) => (float[1] y) {
    y = Loop(many, yes, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) {
        d = Identity(c)
        e = Neg(a)
    }>
}"""


def endless():
    return parse(ENDLESS, many=np.array(2**62), yes=np.array(True))


def opened(offset=0.5):
    return open_session(Source(dense(offset)), optimizing=False)


def is_right(session, offset=0.5):
    return np.allclose(session.run({"x": X})[0], np.maximum(X @ WEIGHT + offset, 0), atol=1e-6)


def census(session):
    """The process that holds the session, and how many it holds."""
    return sessions._host.call(session, crashes.census)


def test_one_other_process_serves_all_models_and_frees_those_that_are_done_with():
    gc.collect()
    first, second = opened(), opened()
    process, count = census(first)
    assert process != os.getpid() and census(second) == (process, count)
    del second
    assert census(first) == (process, count - 1)


def test_a_death_between_calls_is_not_blamed_on_the_next_model():
    session = opened()
    process, _ = census(session)
    os.kill(process, crashes.KILL)
    assert is_right(session) and census(session)[0] != process


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda offset: is_right(opened(offset), offset), range(40)))


@not_on_windows("fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_a_process_of_its_own():
    session = opened()
    process, _ = census(session)
    if not (fork := os.fork()):
        try:
            os._exit(0 if is_right(session) and census(session)[0] != process else 1)
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0 and census(session)[0] == process


@not_on_windows("signal that interrupts the reading of a pipe")
def test_an_interrupted_run_does_not_hold_up_the_next():
    session, stuck = opened(), open_session(Source(endless()), optimizing=False)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            stuck.run({"x": X[0, :1]})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert is_right(session)


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux")
def test_a_busy_process_ends_when_its_parent_is_killed(tmp_path):
    onnx.save(endless(), tmp_path / "m.onnx")
    program = """if True:
        import sys, time, threading, numpy
        from tensmith.tools.measure import sessions
        session = sessions.Session(lambda: sessions.Recipe(sys.argv[1], None, False))
        threading.Timer(0.1, print, (sessions._host._child._process.pid,)).start()
        session.run({"x": numpy.ones(1, "f")})"""
    with subprocess.Popen([sys.executable, "-uc", program, tmp_path / "m.onnx"], stdout=subprocess.PIPE) as parent:
        child = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
    has_ended = select.select([child], [], [], 60)[0]
    if not has_ended:
        signal.pidfd_send_signal(child, signal.SIGKILL)
    os.close(child)
    assert has_ended


@pytest.mark.parametrize("method", ["load", "run"])
def test_after_a_crash_the_reference_answers_for_a_small_model(monkeypatch, method):
    monkeypatch.setattr(sessions.Sessions, method, crashes.die)
    answer = Oracle(Source(dense())).ask({"x": X})
    assert answer.engine == "onnx.reference" and crashes.KILLED in answer.crash
    np.testing.assert_allclose(answer.outputs["y"], np.maximum(X @ WEIGHT + 0.5, 0), atol=1e-6)


def test_after_a_crash_a_large_model_is_unchecked(monkeypatch):
    monkeypatch.setattr(sessions.Sessions, "run", crashes.die)
    result = tensmith.verify(dense(), batch=20_000)
    assert result.status == "unchecked" and crashes.KILLED in result.note and "made up" not in result.note
