"""Sets a changed model against the original: its outputs, its size and its speed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, TypeAlias, TypedDict, TypeGuard

import numpy as np
import onnx

from tensmith.errors import InputError, ModelError, quoted
from tensmith.frontend.source import Source, SourceLike, is_module, load_source
from tensmith.frontend.write.round_trip import FUSED
from tensmith.frontend.write.saving import size_on_disk
from tensmith.graph.facts import Facts
from tensmith.progress import Progress, silently
from tensmith.runtime.model import Model
from tensmith.timing import median_milliseconds, time_call
from tensmith.tools.compress import tokens
from tensmith.tools.compress.budget import Accuracy, Budget, with_defaults
from tensmith.tools.compress.network import Network, open_network, refuse_quantized
from tensmith.tools.compress.probes import compiled
from tensmith.tools.compress.sample_files import Normalization
from tensmith.tools.compress.samples import Calibration, Samples, Spool, example_among, gather_samples
from tensmith.tools.measure.array_files import flattened
from tensmith.tools.measure.check_inputs import at_several_sizes
from tensmith.tools.measure.compare import drift
from tensmith.tools.measure.feeds import Feeds, given_or_made_up, shapes_of

Metric: TypeAlias = Callable[[Model], float]

# Ranking runs the model for each layer: on this many batches, or for a language model on about this many tokens.
_FEW_BATCHES, _FEW_TOKENS = 4, 128


class CommonArguments(TypedDict, total=False):
    """What `quantize`, `prune` and `fit` all take."""

    max_error: float | None
    max_divergence: float | None
    metric: Metric | None
    max_drop: float | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    tokenizer: Any
    inputs: Feeds | None
    device: str
    seconds: float
    example_inputs: Any
    progress: Progress | None


@dataclass(frozen=True)
class Figures:
    """`milliseconds` is the median of `model.run` in Tensmith."""

    bytes: int
    milliseconds: float | None


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float | np.number)


def check_choice(what: str, given: object, choices: Collection[str]) -> None:
    if given not in list(choices):
        raise InputError(f"there is no {what} {quoted(str(given))}; choose from {', '.join(choices)}")


def _check(options: CommonArguments) -> None:
    for name in options.keys() - CommonArguments.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    for name in ("max_error", "max_drop", "max_divergence"):
        if (limit := options.get(name)) is not None and not (is_number(limit) and limit >= 0):
            raise InputError(f"{name} must be a number of at least 0, not {quoted(str(limit))}")
    metric, seconds = options.get("metric"), options.get("seconds", 0)
    if metric is None and options.get("max_drop") is not None:
        raise InputError("max_drop limits the fall of a metric; give metric too, or use max_error")
    if metric is not None and not callable(metric):
        raise InputError("metric must be a function from a compiled model to a score, where higher is better")
    if not (is_number(seconds) and 0 <= seconds < math.inf):
        raise InputError("seconds must be finite and at least 0")


@dataclass(frozen=True)
class Summary:
    """What the reports of `quantize`, `prune` and `fit` have in common."""

    shapes: dict[str, tuple[int, ...]]
    before: Figures
    after: Figures
    accuracy: Accuracy
    budget: Budget | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    """A changed model, compiled and checked."""

    model: onnx.ModelProto
    runnable: Model
    accuracy: Accuracy


class Baseline:
    """The original model, the data, the original's outputs, and the budget for differing from them.

    Weights are fitted to `calibration`, and errors are measured on `validation`.
    """

    def __init__(
        self, model: SourceLike, calibration: Calibration | None, options: CommonArguments, bits: int = 8
    ) -> None:
        _check(options)
        example = options.get("example_inputs")
        if example is None and is_module(model):
            example, calibration = example_among(calibration, model)
        self.source = source = load_source(model, example)
        self.origin = source.origin
        refuse_quantized(source)
        self.progress: Progress = options.get("progress") or silently
        self.progress("reading", 0, 1)
        self._metric, self._device = options.get("metric"), options.get("device", "cpu")
        self._seconds = options.get("seconds", 0.5)
        self._ports = needed = tokens.settled_ports(source)
        inputs, tokenizer = options.get("inputs"), options.get("tokenizer")
        normalization = Normalization(options.get("mean"), options.get("std"))
        gathered = (
            ((), (), []) if calibration is None else gather_samples(calibration, needed, normalization, tokenizer)
        )
        self.calibration, self.validation, self.notes = gathered
        self._given = inputs is not None
        self._timed: Feeds | None = self.validation[0] if self.validation else None
        if self._given:
            self._timed = given_or_made_up(needed, inputs)
            self.validation = self.validation or [self._timed]
        elif not self.validation:
            with suppress(InputError):
                self._timed = given_or_made_up(needed, source.examples)
        self.shapes = shapes_of(self._timed or {})
        self._original = self._compiled(source)
        if not self.validation and self._timed is not None:
            # Made-up inputs may well be rejected, and are tried at several sizes.
            self.validation = list(filter(self._accepts, at_several_sizes(needed, self._timed, Facts())))
            self._timed = next(iter(self.validation), None)
        self._refuse_unhandled()
        self._expected = Spool()
        for feeds in self.validation:
            self._expected.append(self._original.run(feeds))
        self.logits = tokens.logits_among(self._expected[0], source) if self._expected else None
        limits = Budget(options.get("max_error"), options.get("max_drop"), options.get("max_divergence"))
        self.budget = with_defaults(limits, self._expected, bool(self._metric), bool(self.logits), bits)
        self.has_data = bool(self.calibration or self._given or self._metric)  # Else the error is too vague to act on.

    def _refuse_unhandled(self) -> None:
        """A mask or a missing reading is in order, if the model makes something of it."""
        for feeds in chain(self.calibration, self.validation if self.calibration else ()):
            names = [name for name, x in flattened(feeds) if x.dtype.kind == "f" and not np.isfinite(x).all()]
            outputs = (
                [y for _, y in flattened(self._original.run(feeds)) if y.dtype.kind == "f" and y.size] if names else []
            )
            if outputs and not any(np.isfinite(y).any() for y in outputs):
                raise InputError(
                    f"in a calibration sample, input {quoted(names[0])} has NaN or infinity, and the model then gives "
                    "nothing finite"
                )

    def made_up(self) -> Samples:
        """Inputs to watch the model on, if there are no samples."""
        texts = tokens.made_up_texts(self.source, self._ports, self._timed) if self._timed and not self._given else ()
        return () if self.calibration else list(filter(self._accepts, texts)) or self.validation

    def few_batches(self) -> list[Feeds]:
        if not self.logits:
            return list(islice(self.validation, _FEW_BATCHES))
        batches, wanted = list[Feeds](), _FEW_TOKENS
        for feeds in self.validation:
            short = tokens.first_tokens(feeds, self._ports, _FEW_TOKENS // 2)
            batches.append(short if self._accepts(short) else feeds)
            if (wanted := wanted - math.prod(self._original.run(batches[-1])[self.logits].shape[:-1])) <= 0:
                break
        return batches

    def harm(self, batches: Iterable[tuple[Feeds, Feeds, Feeds]]) -> float:
        """Of found and expected outputs, and their inputs. It is the error, or like that the root of the divergence."""
        if not self.logits:
            return drift((found, expected) for found, expected, _ in batches).error
        divergence = tokens.Divergence()
        for found, expected, feeds in batches:
            divergence.add(found[self.logits], expected[self.logits], feeds)
        return math.sqrt(divergence.mean)

    def _adding_to(
        self, divergence: tokens.Divergence, batches: Iterable[tuple[Feeds, Feeds, Feeds]]
    ) -> Iterator[tuple[Feeds, Feeds]]:
        """A language model's outputs are too large to keep, and too slow to make twice."""
        for found, expected, feeds in batches:
            if self.logits:
                divergence.add(found[self.logits], expected[self.logits], feeds)
            yield found, expected

    def _compiled(self, model: Source | onnx.ModelProto) -> Model:
        """A metric may call it as it would the module."""
        runnable = compiled(model, self.shapes, self._device)
        runnable._convention = self.origin.call.convention if self.origin else None
        return runnable

    def _accepts(self, feeds: Feeds) -> bool:
        with suppress(InputError, ModelError):
            self._original.run(feeds)
            return True
        return False

    def network(
        self,
        opset: int = 0,
        search: bool = False,
        model: onnx.ModelProto | None = None,
        unfuse: Collection[str] = FUSED,
    ) -> Network:
        """Of the original, or of a model made from it."""
        network = open_network(self.source if model is None else Source(model), self.shapes, opset, search, unfuse)
        if not network.layers:
            raise ModelError("the model has no Conv, MatMul or embedding table with float32 weights to compress")
        return network

    def evaluate(self, model: onnx.ModelProto) -> Candidate:
        self.progress("checking", 0, 1)
        runnable = self._compiled(model)
        accuracy = Accuracy("unchecked")
        if self.validation:
            batches = zip(map(runnable.run, self.validation), self._expected, self.validation, strict=True)
            found = drift(self._adding_to(divergence := tokens.Divergence(), batches))
            accuracy = Accuracy("the given inputs" if self._given else "made-up inputs", *found)
            accuracy = replace(accuracy, divergence=divergence.mean if self.logits else None)
        if self.calibration:
            accuracy = replace(accuracy, measured_on="held-out samples")
        if self._metric:
            accuracy = replace(accuracy, score_before=self._score_before, score=float(self._metric(runnable)))
        return Candidate(model, runnable, accuracy)

    @cached_property
    def _score_before(self) -> float:
        assert self._metric
        score = float(self._metric(self._original))
        if not math.isfinite(score):
            raise InputError(f"the metric gives {score} for the original model")
        return score

    def summary(self, candidate: Candidate, notes: Iterable[str]) -> Summary:
        self.progress("timing", 0, 1)
        timers = [partial(time_call, model.run, self._timed) for model in (self._original, candidate.runnable)]
        is_timed = self._timed is not None and self._seconds
        before, after = median_milliseconds(timers, self._seconds) if is_timed else (None, None)
        figures = Figures(size_on_disk(self.source.proto), before), Figures(size_on_disk(candidate.model), after)
        return Summary(self.shapes, *figures, candidate.accuracy, self.budget, tuple(notes))
