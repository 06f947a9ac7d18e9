"""A decoder's prompt, the steps after it and steps with a long cache, in each engine."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx

from benchmarks.decoding.engines import Binding, ByHand, Contender, GenAI, Network, PlainRun, Runner, Stream, last_row
from benchmarks.decoding.llama_cpp import LlamaCpp
from benchmarks.decoding.turns import error, medians, mismatches
from benchmarks.published.__main__ import ERROR_ALLOWED
from tensmith.tools.measure.compare import FLOAT32_TOLERANCE

OURS, LAST, RUN, BINDING, GENAI = "Tensmith", "Tensmith, last position", "run", "I/O binding", "onnxruntime-genai"
PROMPT, STEP, LONG = range(3)  # The places of an engine's times.
LONG_STEPS = 8  # In each round, each one token further on.
PIECE = 256  # The long cache is filled by prompts of this many tokens.


@dataclass(frozen=True)
class Plan:
    prompt: int
    steps: int
    long: int
    rounds: int
    threads: int

    @property
    def tokens(self) -> int:
        return max(self.prompt + self.steps, self.long + (self.rounds + 1) * LONG_STEPS)


class Decoder:
    """What the benchmark must know of a file with the usual names."""

    def __init__(self, path: Path, plan: Plan) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self.inputs = {port.name: [d.dim_value for d in port.type.tensor_type.shape.dim] for port in graph.input}
        past = [name for name in self.inputs if name.startswith("past_key_values.")]
        grouped = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
        rotary = {name for node in grouped for name in node.input[7:9]}
        # The builder leaves a head's width open. Its rotary tables are half as wide.
        width = self.inputs[past[0]][3] or next(2 * t.dims[1] for t in graph.initializer if t.name in rotary)
        empty = {name: np.zeros((1, self.inputs[name][1], 0, width), np.float32) for name in past}
        carry = {name.replace("past_key_values", "present"): name for name in past}
        self.network = Network(path, "logits", carry, empty, plan.tokens + 1 if grouped else None)
        self.position_bytes = sum(x.shape[1] * width * x.itemsize for x in empty.values())
        sizes = {tensor.name: len(tensor.raw_data) for tensor in graph.initializer}
        self.rotary_bytes = sum(sizes.get(name, 0) for name in rotary)  # A step reads only one row of these.
        self.weight_bytes = sum(sizes.values()) - self.rotary_bytes

    def feeds(self, tokens: list[int], cuts: list[int]) -> list[dict]:
        """A step for the tokens between each two cuts."""
        steps = [
            {"input_ids": tokens[start:end], "attention_mask": [1] * end, "position_ids": range(start, end)}
            for start, end in pairwise(cuts)
        ]
        return [{name: np.array([x], np.int64) for name, x in step.items() if name in self.inputs} for step in steps]


def greedy(path: Path, prompt: list[int], plan: Plan) -> tuple[list[int], np.ndarray]:
    """The prompt with ONNX Runtime's greedy tokens, and the logits after the prompt and after each of those.

    Every engine is then fed these tokens. Where its best token is the next one each time, it would have written them.
    """
    decoder, tokens, rows = Decoder(path, plan), list(prompt), []
    engine = PlainRun(decoder.network, plan.threads)
    engine.reset()
    for cuts in pairwise([0, *range(plan.prompt, plan.prompt + plan.steps + 1)]):
        engine.step(*decoder.feeds(tokens, cuts))
        rows.append(last_row(engine.output()))
        tokens.append(int(rows[-1].argmax()))
    return tokens, np.array(rows)


@dataclass
class Result:
    seconds: dict[str, list[float]] = field(default_factory=dict)  # By engine, at PROMPT, STEP and LONG.
    errors: dict[str, float] = field(default_factory=dict)  # Against the float model in ONNX Runtime.
    same_tokens: dict[str, int] = field(default_factory=dict)
    step_bytes: dict[str, float] = field(default_factory=dict)
    by_hand: float = 0  # A stream's difference from it.
    outside: float = 0
    growth: tuple[int, int] = (0, 0)  # Of our process and of the cache.
    problems: list[str] = field(default_factory=list)


def judge(result: Result, outputs: dict[str, np.ndarray], expected: np.ndarray, is_float: bool) -> None:
    for name, rows in outputs.items():
        result.errors[name] = error(rows, expected)
        result.same_tokens[name] = int((rows.argmax(1) == expected.argmax(1))[:-1].sum())
    if is_float:
        result.problems += mismatches(outputs, expected)
        if result.same_tokens[OURS] < len(expected) - 1:
            result.problems.append("the greedy tokens are not ONNX Runtime's")
    else:
        worse = [name for name, off in result.errors.items() if not off <= ERROR_ALLOWED * result.errors[RUN]]
        result.problems += [f"{name} is too far from the float model" for name in worse]


def llama_cpp_turn(llama: LlamaCpp, plan: Plan) -> list[float]:
    return llama.seconds(prompt=plan.prompt) + llama.seconds(past=plan.prompt, steps=plan.steps)


def measure(
    path: Path,
    text: list[int],
    reference: tuple[list[int], np.ndarray],
    is_float: bool,
    plan: Plan,
    llamas: dict[str, LlamaCpp],
) -> Result:
    """`reference` is what `greedy` gives for the float model."""
    decoder, result, (tokens, expected) = Decoder(path, plan), Result(), reference
    short = decoder.feeds(tokens, [0, *range(plan.prompt, plan.prompt + plan.steps + 1)])
    filling = decoder.feeds(text, [*range(0, plan.long, PIECE), plan.long])
    further = decoder.feeds(text, range(plan.long, plan.long + (plan.rounds + 1) * LONG_STEPS + 1))
    ways = {OURS: Stream, RUN: PlainRun, BINDING: Binding}
    ways |= {GENAI: GenAI} if path.with_name("genai_config.json").exists() else {}

    # This process also compiles the model, so that the compiler's memory is not in the one whose growth is measured.
    with Contender("Tensmith, by hand", ByHand, decoder.network, plan.threads) as engine:
        by_hand = engine.outputs(short)

    with ExitStack() as stack:

        def start(name: str, way: type, **options) -> Contender:
            return stack.enter_context(Contender(name, way, decoder.network, plan.threads, **options))

        engines = {name: start(name, way) for name, way in ways.items()}
        ours = engines[OURS]

        # This comes first, while the heap has no freed cache in which a new one could hide.
        ours.seconds(filling[:1])
        before = ours.call(Runner.resident_bytes)
        ours.seconds(filling[1:], afresh=False)
        added = sum(feeds["input_ids"].size for feeds in filling[1:])
        result.growth = ours.call(Runner.resident_bytes) - before, added * decoder.position_bytes
        for peer in engines.values():
            if peer is not ours:
                peer.seconds(filling)
        far = {name: engine.outputs(further[:LONG_STEPS], afresh=False) for name, engine in engines.items()}

        def long_turn(engine: Contender, firsts) -> float:
            first = next(firsts)
            return np.median(engine.seconds(further[first : first + LONG_STEPS], afresh=False))

        firsts = range(LONG_STEPS, len(further), LONG_STEPS)
        long = medians(
            {name: partial(long_turn, engine, iter(firsts)) for name, engine in engines.items()}, plan.rounds
        )
        # Its process would have to fill the cache again for each turn, so it has all of its turns at once.
        for name, llama in llamas.items():
            long[name] = np.median(llama.seconds(past=plan.long, steps=LONG_STEPS, repeats=plan.rounds))

        engines[LAST] = start(LAST, Stream, last_position="logits")
        outputs = {name: engine.outputs(short) for name, engine in engines.items()}
        judge(result, outputs, expected, is_float)
        # Engines that round differently must still be nearer to each other than to the float model.
        allowed = FLOAT32_TOLERANCE if is_float else result.errors[RUN]
        result.problems += [f"with the long cache, {problem}" for problem in mismatches(far, far[RUN], allowed)]
        result.by_hand = error(outputs[OURS], by_hand)
        result.problems += mismatches({"the stream, against feeding back by hand,": outputs[OURS]}, by_hand)

        def turn(name: str) -> list[float]:
            prompt, *steps = engines[name].seconds(short[:1] if name == LAST else short)
            return [prompt, np.mean(steps)] if steps else [prompt]

        timers = {name: partial(turn, name) for name in engines}
        timers |= {name: partial(llama_cpp_turn, llama, plan) for name, llama in llamas.items()}
        for name, times in medians(timers, plan.rounds).items():
            result.seconds[name] = [*times, long[name]] if name in long else list(times)
        result.outside = ours.call(Runner.share_outside, short)

        cache = (plan.prompt + (plan.steps + 1) / 2) * decoder.position_bytes
        result.step_bytes = dict.fromkeys(ways, decoder.weight_bytes + cache)
        result.step_bytes[OURS] = ours.call(Runner.weight_bytes) - decoder.rotary_bytes + cache
        result.step_bytes |= {name: llama.weight_bytes + cache / 2 for name, llama in llamas.items()}  # In float16.
    return result
