"""Sets a changed model against the original: its outputs, its size and its speed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Literal, TypeAlias, TypedDict, TypeGuard, cast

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
from tensmith.tools.compress.network import Network, open_network, refuse_quantized
from tensmith.tools.compress.probes import compiled
from tensmith.tools.compress.sample_files import Normalization
from tensmith.tools.compress.samples import Calibration, Samples, Spool, example_among, gather_samples
from tensmith.tools.compress.statistics import ChannelStats
from tensmith.tools.measure.array_files import flattened
from tensmith.tools.measure.check_inputs import at_several_sizes
from tensmith.tools.measure.compare import drift
from tensmith.tools.measure.feeds import Feeds, given_or_made_up, shapes_of

Metric: TypeAlias = Callable[[Model], float]

# By default, the error may be this share of an output's standard deviation. An offset that all scores have in common
# would hide it: ResNet-50's logits lie about -10, and at a relative error of 0.065 it loses 2.5 points.
_SHARE_OF_DEVIATION = 0.2
# The default stays between int8's own noise and what, for an embedding, is a cosine of 0.99.
_LEAST_DEFAULT_ERROR, _MOST_DEFAULT_ERROR = 0.02, 0.15
_DEFAULT_MAX_DROP = 0.01  # One point of accuracy.
# For a language model, by the bits of its weights. A divergence of 0.025 raises the perplexity by about 2.5%.
_DEFAULT_DIVERGENCE, _DIVERGENCE_IN_4_BITS = 0.025, 0.2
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
class Accuracy:
    """`error` and `agreement` are as in `Drift`. The scores are the metric's.

    `divergence` is that of a language model's next-token distribution, in nats.
    """

    measured_on: Literal["held-out samples", "the given inputs", "made-up inputs", "unchecked"]
    error: float | None = None
    agreement: float | None = None
    score_before: float | None = None
    score: float | None = None
    divergence: float | None = None


@dataclass(frozen=True)
class Figures:
    """`milliseconds` is the median of `model.run` in Tensmith."""

    bytes: int
    milliseconds: float | None


@dataclass(frozen=True)
class Budget:
    """Limits on the error, on the metric's drop and on the divergence."""

    max_error: float | None
    max_drop: float | None
    max_divergence: float | None = None

    def excess(self, accuracy: Accuracy) -> float:
        """What is used of the tighter limit: 1 or less if the budget holds."""
        before, after = accuracy.score_before, accuracy.score
        drop = None if before is None or after is None else before - after
        limits = (accuracy.error, self.max_error), (drop, self.max_drop), (accuracy.divergence, self.max_divergence)
        used = [
            0 if found <= 0 else found / limit if limit and not math.isnan(found) else math.inf
            for found, limit in limits
            if found is not None and limit is not None
        ]
        return max(used, default=0)

    def holds(self, accuracy: Accuracy) -> bool:
        return self.excess(accuracy) <= 1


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


def _default_error(batches: Iterable[Feeds]) -> float:
    stats: dict[str, ChannelStats] = {}
    for name, array in (entry for outputs in batches for entry in flattened(outputs) if entry[1].dtype.kind == "f"):
        stats.setdefault(name, ChannelStats(axis=0)).add(array.astype(float).reshape(1, -1))
    shares = (math.sqrt(own.variance[0] / own.power[0]) for own in stats.values() if own.power[0])
    error = np.clip(_SHARE_OF_DEVIATION * min(shares, default=1), _LEAST_DEFAULT_ERROR, _MOST_DEFAULT_ERROR)
    return float(f"{error:.2g}")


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
        self.budget = self._budget(options, bits)
        self.has_data = bool(self.calibration or self._given or self._metric)  # Else the error is too vague to act on.

    def _budget(self, options: CommonArguments, bits: int) -> Budget:
        """The defaults apply if no limit is given."""
        max_error, max_drop, max_divergence = map(options.get, ("max_error", "max_drop", "max_divergence"))
        if max_divergence is not None and not self.logits:
            raise InputError("max_divergence is for a model that scores the next token; use max_error")
        if self._metric:
            max_drop = _DEFAULT_MAX_DROP if max_drop is None else max_drop
        elif max_error is None and max_divergence is None and self.logits:
            max_divergence = _DIVERGENCE_IN_4_BITS if bits == 4 else _DEFAULT_DIVERGENCE
        elif max_error is None and max_divergence is None:
            max_error = _default_error(self._expected)
        return Budget(*cast(tuple[float | None, ...], (max_error, max_drop, max_divergence)))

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
        if name := self.logits:
            return math.sqrt(tokens.divergence((found[name], expected[name], x) for found, expected, x in batches))
        return drift((found, expected) for found, expected, _ in batches).error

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
            found = drift(zip(map(runnable.run, self.validation), self._expected, strict=True))
            accuracy = Accuracy("the given inputs" if self._given else "made-up inputs", *found)
        if self.logits:
            batches = zip(map(runnable.run, self.validation), self._expected, self.validation, strict=True)
            accuracy = replace(accuracy, divergence=self.harm(batches) ** 2)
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
