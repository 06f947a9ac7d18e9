"""The ways to run a model step by step, each in a process of its own."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import tensmith
from tensmith.timing import Stopwatch
from tensmith.tools.measure.child import Child
from tensmith.tools.measure.engines import import_peer, onnxruntime_session
from tensmith.tools.measure.worker import _wait_until_idle


@dataclass(frozen=True)
class Network:
    """`initial` holds what is carried at first, and the inputs that never change."""

    path: Path
    output: str
    carry: dict[str, str]
    initial: dict[str, np.ndarray] = field(repr=False)
    # If its operators can append to a cache in place, the positions that a peer should reserve.
    room: int | None = None


class Stream:
    def __init__(self, network: Network, threads: int, **options) -> None:
        self.network, self.model = network, tensmith.compile(network.path, threads=threads, strict=True, **options)
        self.stream = self.model.stream(network.carry, network.initial)

    def reset(self) -> None:
        self.stream.reset()

    def step(self, feeds: dict) -> None:
        self.outputs = self.stream.run(feeds)

    def output(self) -> np.ndarray:
        return self.outputs[self.network.output]


class ByHand(Stream):
    def reset(self) -> None:
        self.state = dict(self.network.initial)

    def step(self, feeds: dict) -> None:
        self.outputs = self.model.run(feeds | self.state)
        self.state |= {name: self.outputs[output] for output, name in self.network.carry.items()}


class PlainRun:
    def __init__(self, network: Network, threads: int) -> None:
        self.network, self.session = network, onnxruntime_session(str(network.path), {}, threads)
        self.names = [network.output, *network.carry]

    def reset(self) -> None:
        self.state = dict(self.network.initial)

    def step(self, feeds: dict) -> None:
        self.result, *carried = self.session.run(self.names, feeds | self.state)
        self.state.update(zip(self.network.carry.values(), carried, strict=True))

    def output(self) -> np.ndarray:
        return self.result


class Binding(PlainRun):
    """A cache with room is one buffer for an input and its output. Any other output is bound as the next input."""

    def reset(self) -> None:
        network, self.binding = self.network, self.session.io_binding()
        value_of = import_peer("onnxruntime").OrtValue.ortvalue_from_numpy
        self.values = {name: value_of(x) for name, x in network.initial.items()}
        self.binding.bind_output(network.output)
        for output, name in network.carry.items() if network.room else ():
            batch, heads, _, width = (empty := network.initial[name]).shape
            self.values[name] = value_of(np.full((batch, heads, network.room, width), 0, empty.dtype))
            self.binding.bind_ortvalue_output(output, self.values[name])
        for name, value in self.values.items():
            self.binding.bind_ortvalue_input(name, value)

    def step(self, feeds: dict) -> None:
        binding, moves = self.binding, not self.network.room
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        for name in self.names if moves else self.names[:1]:
            binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        if moves:
            for name, value in zip(self.network.carry.values(), binding.get_outputs()[1:], strict=True):
                binding.bind_ortvalue_input(name, value)

    def output(self) -> np.ndarray:
        return self.binding.get_outputs()[0].numpy()


class GenAI:
    """It reads the builder's folder. Appending a token runs the model, and samples nothing."""

    def __init__(self, network: Network, threads: int) -> None:
        self.genai = import_peer("onnxruntime_genai")
        config = self.genai.Config(str(network.path.parent))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = self.genai.Model(config)
        self.parameters = self.genai.GeneratorParams(self.model)
        self.parameters.set_search_options(max_length=network.room)

    def reset(self) -> None:
        self.generator = self.genai.Generator(self.model, self.parameters)

    def step(self, feeds: dict) -> None:
        self.generator.append_tokens(feeds["input_ids"][0].astype(np.int32))

    def output(self) -> np.ndarray:
        return self.generator.get_logits()


def last_row(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1])[-1].copy()


class Runner:
    """The child's end."""

    def open(self, way: type, network: Network, threads: int, options: dict) -> None:
        self.engine = way(network, threads, **options)

    def run(self, steps: list[dict], afresh: bool, keep: bool) -> tuple[list[float], list[np.ndarray]]:
        """Each step's seconds and, with `keep`, the last row of its output. Returns once the threads are idle."""
        times, rows = [], []
        if afresh:
            self.engine.reset()
        for feeds in steps:
            with Stopwatch() as watch:
                self.engine.step(feeds)
            times.append(watch.seconds)
            if keep:
                rows.append(last_row(self.engine.output()))
        _wait_until_idle()
        return times, rows

    def share_outside(self, steps: list[dict]) -> float:
        """Of all but the first step's time, what passes outside Tensmith's calls into generated code."""
        (pool,) = {loaded.engine.pool for each in self.engine.model._executors for loaded in each.segments.values()}
        inside, run = Stopwatch(), pool.run

        def timed(*arguments):
            with inside:
                return run(*arguments)

        self.run(steps[:1], True, False)
        with mock.patch.object(pool, "run", timed):
            times, _ = self.run(steps[1:], False, False)
        return 1 - inside.seconds / sum(times)

    def weight_bytes(self) -> int:
        return self.engine.model._executors[0].program.weights.nbytes

    def resident_bytes(self) -> int:
        self.engine.outputs = None  # A prompt's logits are larger than its cache.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


class Contender:
    """The parent's end. Use it in a `with` block, which ends the process."""

    def __init__(self, name: str, way: type, network: Network, threads: int, **options) -> None:
        self._child = Child(name, Runner)
        self.call = self._child.call
        try:
            self.call(Runner.open, way, network, threads, options)
        except BaseException:
            self._child.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._child.close()

    def outputs(self, steps: list[dict], afresh: bool = True) -> np.ndarray:
        return np.array(self.call(Runner.run, steps, afresh, True)[1])

    def seconds(self, steps: list[dict], afresh: bool = True) -> list[float]:
        return self.call(Runner.run, steps, afresh, False)[0]
