"""A stand-in for `torch.cuda`."""

from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

from tensmith.runtime.device import segment


class Recorder:
    """As in a real capture, launches do not run, and a replay repeats their arguments. `launch` runs a list of them."""

    def __init__(self, launch):
        self.captured, self.replays, self.recording, self.waits = [], 0, None, []
        self._launch, self._numbers = launch, count(1)
        self.current = self.Stream()
        recorder = self

        class CUDAGraph:
            def capture_begin(self, capture_error_mode):
                recorder.recording = self.calls = []
                recorder.captured.append(self)

            def capture_end(self):
                recorder.recording = None

            def replay(self):
                recorder.replays += 1
                launch(self.calls)

        self.CUDAGraph = CUDAGraph

    @classmethod
    def of_interpreter(cls, monkeypatch, launch=segment._launch):
        recorder = cls(launch)
        monkeypatch.setattr(segment, "_launch", recorder.issue)
        return recorder

    def issue(self, calls):
        self._launch(calls) if self.recording is None else self.recording.extend(calls)

    def Stream(self, priority=0):
        return SimpleNamespace(cuda_stream=next(self._numbers), wait_stream=self.waits.append, synchronize=lambda: None)

    @contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        yield
        self.current = outer

    def current_stream(self, place=None):
        return self.current

    def is_current_stream_capturing(self):
        return self.recording is not None

    def device(self, place):
        return nullcontext()
