"""`tensmith.compile`. It looks in the cache first, and imports the compiler and onnx only if it must."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensmith.errors import TensmithError
from tensmith.files import HUB_SCHEME, Stamp, locate, stamp_of
from tensmith.runtime import cache
from tensmith.runtime.model import Model
from tensmith.runtime.pool import thread_count
from tensmith.runtime.program import Program
from tensmith.runtime.system import release_freed_memory

if TYPE_CHECKING:
    from tensmith.backends.assembly import Progress
    from tensmith.frontend.source import Source


def compile(
    source: Any,
    device: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "fp32",
    shapes: Mapping[str, Sequence[int]] | None = None,
    tune: bool = False,
    strict: bool = False,
    graphs: bool = True,
    memory_limit: int | str | None = None,
    blended_tiles: int | Sequence[int] | None = None,
    example_inputs: Any = None,
    seed: int | None = None,
) -> Model:
    """Compiles an ONNX model (a path, bytes, a ModelProto or "hf://owner/repo/file.onnx") or a PyTorch module.

    `threads` defaults to the cores that the process may use. `shapes` names typical input shapes: a hint for costs,
    never a restriction. With `tune`, close candidates are timed on this machine and the winners remembered. With
    `strict`, a node that would run outside generated code is an error. A module needs
    `example_inputs`: a tensor, a tuple of arguments or a dict of keyword arguments.

    `memory_limit`, such as "200MB", bounds a call's working memory by tiling, with the same result. `blended_tiles`
    asks for overlapping tiles of that size instead, which is approximate. `seed` fixes the model's random numbers.

    `device` may also be "cuda", "cuda:1", "mlu" or "triton-interpreter". Those take the `precision`s "tf32", "fp16" and
    "bf16" too, and replay each shape's kernels as a captured graph unless `graphs` is false.
    """
    if example_inputs is not None or not _is_path(source):
        from tensmith.frontend.source import load_source

        source = load_source(source, example_inputs)
        if shapes is None and source.examples:
            shapes = {name: array.shape for name, array in source.examples.items()}
    return compile_cached(
        source,
        _silently,
        device=device,
        threads=threads,
        precision=precision,
        shapes=shapes,
        tune=tune,
        strict=strict,
        graphs=graphs,
        memory_limit=memory_limit,
        blended_tiles=blended_tiles,
        seed=seed,
    )


def compile_cached(source: Source | str | os.PathLike[str], progress: Progress, **options: Any) -> Model:
    """Takes the options of `compiler.compile_with_progress`."""
    entry = _Entry.of(source, options)
    if entry and (program := entry.fetch()):
        return entry.model(program)
    model = _compile_and_store(source, progress, options, entry)
    release_freed_memory()
    return model


def _compile_and_store(source: Any, progress: Progress, options: dict[str, Any], entry: _Entry | None) -> Model:
    from tensmith.compiler.stages import build_program, compile_with_progress
    from tensmith.frontend.source import load_source
    from tensmith.options import checked_options

    opened = load_source(source)
    if entry is None:
        return compile_with_progress(opened, progress, **options)
    # The files are hashed before they are compiled and found unchanged after, so an entry holds what its key says.
    with suppress(OSError, TensmithError):
        entry.add_external_data(opened.locations)
    program = build_program(opened, checked_options(opened, **entry.options), progress)
    entry.store(program)
    return entry.model(program, opened.reopener())


def _silently(stage: str, done: int, total: int) -> None:
    pass


def _is_path(source: Any) -> bool:
    return isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith(HUB_SCHEME))


class _Entry:
    """A model's place in the cache. With external data, the model's own key leads to the names of the other files."""

    def __init__(self, source: Source | str | os.PathLike[str], options: dict[str, Any]) -> None:
        self.options = options
        self._stamps: dict[Path, Stamp] = {}
        self._reopen: Callable[[], Source]
        if isinstance(source, str | os.PathLike):
            self._path: Path | None = Path(os.fsdecode(source)).absolute()
            self._reopen, digest = partial(_reopen, self._path, self._stamps), self._digest(self._path)
        else:
            self._path, self._reopen, self._stamps = source.path, source.reopener(), dict(source.stamps)
            digest = self._digest(source.file) if source.file else hashlib.sha256(source.serialized()).digest()
        self._own_key = cache.key_of(digest, sorted(options.items()))
        self._key: str | None = None
        self._locations: Sequence[str] = ()

    @staticmethod
    def of(source: Source | str | os.PathLike[str], given: Mapping[str, Any]) -> _Entry | None:
        """None unless the result is one program for the CPU. Whatever is wrong is left for the compiler to report."""
        options = {name: value for name, value in given.items() if name != "graphs"}
        if not cache.capacity() or (options.pop("device", "cpu"), options.pop("precision", "fp32")) != ("cpu", "fp32"):
            return None
        threads, shapes, strict = (options.pop(name, None) for name in ("threads", "shapes", "strict"))
        limit = {} if (amount := options.pop("memory_limit", None)) is None else {"memory_limit": amount}
        if any(value is not None and value is not False for value in options.values()):
            return None
        with suppress(OSError, TensmithError, AttributeError, TypeError):
            shapes = {name: tuple(shape) for name, shape in (shapes or {}).items()}
            return _Entry(source, {"threads": thread_count(threads), "shapes": shapes, "strict": bool(strict), **limit})
        return None

    def _digest(self, path: Path) -> bytes:
        self._stamps.setdefault(path, stamp_of(path, ""))
        return cache.file_digest(path)

    def add_external_data(self, locations: Sequence[str]) -> None:
        self._key = None
        digests = [self._digest(locate(self._path, each)) for each in locations] if self._path else []
        self._key, self._locations = cache.key_of(self._own_key, digests) if digests else self._own_key, locations

    def _unchanged(self) -> bool:
        with suppress(TensmithError):
            return all(stamp_of(path, "") == stamp for path, stamp in self._stamps.items())
        return False

    def fetch(self) -> Program | None:
        found, self._key = cache.fetch(self._own_key), self._own_key
        if isinstance(found, tuple):
            with suppress(OSError, TensmithError):
                self.add_external_data(found)
            found = self._key and cache.fetch(self._key)
        return found if isinstance(found, Program) and self._unchanged() else None

    def store(self, program: Program) -> None:
        if not self._unchanged():
            self._key = None
        if self._key:
            cache.store(self._key, program)
            if self._locations:
                cache.store(self._own_key, self._locations)

    def model(self, program: Program, reopen: Callable[[], Source] | None = None) -> Model:
        recompile = _Recompiler(reopen or self._reopen, self.options, self._key) if program.may_need_another else None
        return Model(program, self.options["threads"], recompile)


def _reopen(path: Path, stamps: dict[Path, Stamp]) -> Source:
    from tensmith.frontend.source import reopen

    return reopen(path, stamps)


@dataclass(frozen=True)
class _Recompiler:
    """Further programs of a model are cached like its first."""

    reopen: Callable[[], Source]
    options: dict[str, Any]
    key: str | None

    def __call__(self, supplied: frozenset[str], example: Mapping[str, int], beside: Program | None = None) -> Program:
        key = None if beside else self.key and cache.key_of(self.key, sorted(supplied), sorted(example.items()))
        if key and isinstance(found := cache.fetch(key), Program):
            return found
        from tensmith.compiler.stages import build_program
        from tensmith.options import checked_options

        source = self.reopen()
        options = checked_options(source, **self.options)
        program = build_program(source, options, _silently, supplied, example, beside)
        if key:
            cache.store(key, program)
        return program
