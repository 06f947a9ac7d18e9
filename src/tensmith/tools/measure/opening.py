"""What can be run and measured: a source, or a built file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.files import is_built, quoted_path
from tensmith.progress import Progress, silently
from tensmith.runtime.built import read
from tensmith.runtime.model import Model, load
from tensmith.runtime.program import Port, Program
from tensmith.tools.measure.precision import of_programs

if TYPE_CHECKING:
    from tensmith.backends.cpu.isa import InstructionSet
    from tensmith.frontend.source import Source, SourceLike

Opened: TypeAlias = "Source | Built"


@dataclass(frozen=True)
class Built:
    """A built file, which may be for another processor."""

    path: Path
    programs: tuple[Program, ...]
    examples = None

    @property
    def file(self) -> Path:
        return self.path


def open_model(source: "SourceLike | Built", example_inputs: Any = None) -> Opened:
    if isinstance(source, str | os.PathLike) and is_built(source):
        return Built(Path(source).absolute(), read(source, anywhere=True))
    if isinstance(source, Built):
        return source
    from tensmith.frontend.source import load_source

    return load_source(source, example_inputs)


def input_ports(opened: Opened) -> tuple[Port, ...]:
    if isinstance(opened, Built):
        return opened.programs[0].inputs
    from tensmith.frontend.read.model import ports

    return ports(opened)[0]


def precision_of(opened: Opened, options: Mapping[str, Any]) -> str:
    """The one that it is compiled with, or was built with."""
    return of_programs(opened.programs) if isinstance(opened, Built) else str(options.get("precision", "fp32"))


def load_or_compile(
    source: "Opened | str", progress: Progress = silently, *, _isa: "InstructionSet | None" = None, **options: Any
) -> Model:
    """Takes the options of `compile`. `_isa` holds it to a smaller instruction set than this processor's."""
    if isinstance(source, Built):
        return _load(source.path, options)
    if isinstance(source, str) and is_built(source):
        return _load(source, options)
    from tensmith.compiler.entry import compile_model
    from tensmith.options import Options

    checked = Options.of(**options)
    return compile_model(source, checked.for_processor(_isa) if _isa else checked, progress)


def _load(path: str | os.PathLike[str], options: Mapping[str, Any]) -> Model:
    """An option that can no longer take effect is refused."""
    settled = {"device": "cpu", "precision": "fp32", "arithmetic": "fast"}
    for name, value in options.items():
        if name not in ("threads", "strict") and value not in (settled.get(name), False):
            raise InputError(f"{name} {quoted(str(value))} needs the ONNX model; {quoted_path(path)} is already built")
    model = load(path, threads=options.get("threads"))
    if options.get("strict") and model.fallbacks:
        listed = ", ".join(sorted({quoted(fallback.op) for fallback in model.fallbacks}))
        raise UnsupportedError(f"strict mode refuses operators that would run outside generated code: {listed}")
    return model
