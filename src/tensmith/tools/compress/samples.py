"""Calibration data: checked once, cut into small batches, and kept on disk so that it can be read many times."""

import copy
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensmith.errors import InputError, quoted
from tensmith.runtime.arguments import is_tensor
from tensmith.runtime.feeds import check_names, conform
from tensmith.runtime.program import Port
from tensmith.tools.compress.sample_files import Normalization, read_samples
from tensmith.tools.compress.texts import Tokenizing
from tensmith.tools.compress.tokens import completed, token_port
from tensmith.tools.measure.feeds import Feeds

# A path, one dict of stacked arrays, or any iterable of paths, dicts, arrays or tuples of arrays.
Calibration: TypeAlias = "str | os.PathLike[str] | Iterable[Any]"
Samples: TypeAlias = Sequence[Feeds]

# Ranges settle long before this, and a loader that repeats for ever must end somewhere.
MOST_BATCHES = 2000
# Of 60 samples, 15 are enough to measure an error that is summed over all their outputs.
_HELD_OUT_EVERY = 4
# Data that comes in fewer batches is cut up, so that some can be held out.
_FEWEST_BATCHES = 16
# Watching every activation takes about a hundred times the memory of the input.
_BATCH_ELEMENTS, _BATCH_TOKENS = 1 << 18, 1 << 11
_EMPTY = "the calibration data is empty (an iterator can be read only once)"


class Spool(Samples):
    """A list of dicts of arrays, in a file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the spool)
        self._offsets: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, item: Feeds) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(dict(item), self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, place: Any) -> Any:
        self._file.seek(self._offsets[place])
        return pickle.load(self._file)


def gather_samples(
    calibration: Calibration, ports: Sequence[Port], normalization: Normalization, tokenizer: Any = None
) -> tuple[Samples, Samples, list[str]]:
    """Those to fit to, those that are held out so that the error on them is an honest one, and notes for the user."""
    texts = None if tokenizer is None else Tokenizing(tokenizer, ports)
    given = _checked(_items(calibration, ports, normalization, texts), ports)
    head = [copy.deepcopy(feeds) for feeds in islice(given, _FEWEST_BATCHES)]  # A loader may reuse its buffers.
    if not head:
        raise InputError(_EMPTY)
    cuts = -(-_FEWEST_BATCHES // len(head))
    batches = (batch for feeds in chain(head, given) for batch in _cut(feeds, ports, cuts))
    fitting, held_out, notes = Spool(), Spool(), []
    for place, batch in enumerate(islice(batches, MOST_BATCHES)):
        (held_out if place % _HELD_OUT_EVERY == 1 else fitting).append(batch)
    if len(fitting) + len(held_out) == MOST_BATCHES:
        notes.append(f"only the first {MOST_BATCHES} batches of the calibration data were read")
    if not held_out:
        notes.append("there is one calibration sample, so none was held out and the error is optimistic")
    return fitting, held_out or fitting, notes


def example_among(calibration: Any, module: Any) -> tuple[Any, Any]:
    """The first batch, without its labels, as a module's `example_inputs`; and all of the batches."""
    from tensmith.frontend.calls import parameters_of

    batches = [calibration] if isinstance(calibration, Mapping) or hasattr(calibration, "shape") else calibration
    if isinstance(batches, str) or not isinstance(batches, Iterable):
        return None, calibration
    rest, parameters = iter(batches), parameters_of(module)
    if (first := next(rest, None)) is None:
        raise InputError(_EMPTY)
    if isinstance(first, Mapping):
        wanted = [name for name in first if name in parameters.keywords and name not in ("label", "labels")]
        example: Any = {name: first[name] for name in wanted}
    elif isinstance(first, tuple | list):
        example = tuple(first[: max(sum(name not in parameters.defaults for name in parameters.positional), 1)])
    else:
        example = first if is_tensor(first) else None
    return example, chain([first], rest)


def _items(
    calibration: Any, ports: Sequence[Port], normalization: Normalization, texts: Tokenizing | None
) -> Iterator[tuple[str, Any]]:
    """Each with the words that name it in an error. With a tokenizer, the strings in a list are texts, not paths."""
    if isinstance(calibration, str | os.PathLike | Mapping) or hasattr(calibration, "shape"):
        calibration = [Path(calibration) if texts and isinstance(calibration, str) else calibration]
    elif hasattr(calibration, "get_next"):  # ONNX Runtime's CalibrationDataReader.
        calibration = iter(calibration.get_next, None)
    if not isinstance(calibration, Iterable):
        kind = quoted(type(calibration).__name__)
        raise InputError(f"calibration must be a path or an iterable of input dicts, not {kind}")
    for place, item in enumerate(calibration):
        if texts and isinstance(item, str):
            yield from [(f"sample {place}", texts.feeds(item))] if item.strip() else []
        elif isinstance(item, str | os.PathLike):
            yield from read_samples(os.fspath(item), ports, normalization, texts)
        else:
            yield f"sample {place}", item


def _checked(items: Iterable[tuple[str, Any]], ports: Sequence[Port]) -> Iterator[Feeds]:
    for where, item in items:
        try:
            for feeds in _unstacked(_named(item, ports), ports):
                yield {port.name: conform(port, feeds) for port in ports}
        except InputError as error:
            raise InputError(f"calibration {where}: {error}") from None


def _named(item: Any, ports: Sequence[Port]) -> dict[str, Any]:
    """What the model has no input for, such as a loader's labels, is left out."""
    if not isinstance(item, Mapping):
        is_tuple = isinstance(item, tuple | list) and len(item) > 0 and hasattr(item[0], "shape")
        names = [tokens.name] if not is_tuple and (tokens := token_port(ports)) else [port.name for port in ports]
        item = dict(zip(names, item if is_tuple else [item], strict=False))
    item = completed(item, ports)
    if any(port.name not in item for port in ports):
        check_names(item, ports, "input")
    return {port.name: _as_array(port, item[port.name]) for port in ports if port.name in item}


def _as_array(port: Port, value: Any) -> Any:
    """NumPy's default widths are narrowed to the model's."""
    if port.dtype is None:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == port.dtype.kind and value.dtype.kind in "fi":
        with np.errstate(over="ignore"):
            narrowed = value.astype(port.dtype, copy=False)
        if value.dtype.kind == "f" and (np.isinf(narrowed) > np.isinf(value)).any():
            raise InputError(f"input {quoted(port.name)} has numbers that would be infinity in {port.dtype}")
        value = narrowed if value.dtype.kind == "f" or np.array_equal(narrowed, value) else value
    return conform(Port(port.name, port.dtype, None), {port.name: value})


def _unstacked(feeds: dict[str, Any], ports: Sequence[Port]) -> Iterator[Feeds]:
    """Samples come without a batch axis, stacked along a new axis, or joined along one that the model has fixed."""
    pairs = [(feeds[port.name], port.shape) for port in ports if port.name in feeds and port.shape is not None]
    if pairs and all(array.size == 0 for array, _ in pairs):
        raise InputError("it is empty")
    if not pairs or len(pairs) != len(ports):
        yield feeds
        return
    extra = {array.ndim - len(shape) for array, shape in pairs}
    count, batch = _common_first(array.shape for array, _ in pairs), _common_first(shape for _, shape in pairs)
    if extra == {-1}:
        yield {name: array[None] for name, array in feeds.items()}
    elif extra == {1} and count:
        yield from ({name: array[place] for name, array in feeds.items()} for place in range(count))
    elif extra == {0} and count and batch and batch < count:
        for start in range(0, count - batch + 1, batch):
            yield {name: array[start : start + batch] for name, array in feeds.items()}
    else:
        yield feeds


def _common_first(shapes: Iterable[Sequence[int | str | None]]) -> int | None:
    first, *others = {shape[0] if shape else None for shape in shapes}
    return first if isinstance(first, int) and not others else None


def load_of(feeds: Feeds) -> float:
    """In full batches. An integer is probably looked up, and becomes a long vector."""
    arrays = (x for x in feeds.values() if isinstance(x, np.ndarray))
    return max((x.size / (_BATCH_TOKENS if x.dtype.kind == "i" else _BATCH_ELEMENTS) for x in arrays), default=0)


def _cut(feeds: Feeds, ports: Sequence[Port], cuts: int) -> Iterator[Feeds]:
    """Along the batch axis, if every input has a free one."""
    free = all(port.shape and not isinstance(port.shape[0], int) for port in ports)
    if not free or len({len(array) for array in feeds.values()}) != 1 or all(a.ndim < 2 for a in feeds.values()):
        yield feeds
        return
    rows = len(next(iter(feeds.values())))
    step = max(int(rows / max(cuts, load_of(feeds))), 1)
    for start in range(0, rows, step):
        yield {name: array[start : start + step] for name, array in feeds.items()}
