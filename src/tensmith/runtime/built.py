"""Built files: programs that run without their source or the compiler."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tensmith.errors import ModelError, UnsupportedError, quoted
from tensmith.files import atomic_write, open_shared, quoted_path, stamp_of
from tensmith.graph.arrays import Array
from tensmith.runtime.container import decoded, encoded
from tensmith.runtime.memory import contents_of
from tensmith.runtime.program import Program, Segment
from tensmith.runtime.system import host_architecture, host_features


class Recompile(Protocol):
    def __call__(self, supplied: frozenset[str], example: Mapping[str, int], beside: Program | None = None) -> Program:
        """Compiles for the inputs with defaults that are `supplied`, and for sizes that broke an assumption.

        With `beside`, the program assumes as little as it can, and its weights extend that program's.
        """


def self_contained(first: Program, recompile: Recompile, examples: Iterable[Mapping[str, int]]) -> list[Program]:
    """The programs that a file needs. Where a rank depends on a size, there is one for the side of each example."""
    programs = [first]
    for example in ({}, *examples):
        if not programs[-1].assumes:
            break
        with suppress(UnsupportedError):  # The file then refuses the inputs that would need it.
            general = recompile(frozenset(), example, beside=programs[-1])
            if all(_segments(general) != _segments(program) for program in programs):
                programs.append(general)
    return [replace(program, weights=programs[-1].weights) for program in programs]


def _segments(program: Program) -> list[Segment]:
    return [step for step in program.main.all_steps() if isinstance(step, Segment)]


def write(path: str | os.PathLike[str], programs: Sequence[Program]) -> None:
    with atomic_write(path) as file:
        file.writelines(encoded(programs))


def read(path: str | os.PathLike[str], anywhere: bool = False) -> tuple[Program, ...]:
    """Unless `anywhere`, the programs are known to suit this machine."""
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a built file is opened by its path, not from {quoted(type(path).__name__)}")
    name = f"the built file {quoted_path(path)}"
    stamp_of(Path(path), name)
    try:
        with open(path, "rb", opener=open_shared) as file:
            data = contents_of(file)
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from error
    return programs_in(data, name, anywhere)


def programs_in(data: Array, name: str, anywhere: bool = False) -> tuple[Program, ...]:
    programs: tuple[Program, ...] = decoded(data, name)
    if not isinstance(programs, tuple) or not programs or not all(isinstance(p, Program) for p in programs):
        raise ModelError(f"{name} holds no program")
    for program in () if anywhere else programs:
        _check_processor(program, name)
    return programs


def _check_processor(program: Program, name: str) -> None:
    needs = program.processor
    assert needs
    if (needs.architecture, needs.system) != (host_architecture(), sys.platform):
        raise UnsupportedError(
            f"{name} is for {quoted(f'{needs.architecture} {needs.system}')}, and this machine is "
            f'"{host_architecture()} {sys.platform}"; build it again here, or elsewhere with --cpu'
        )
    if missing := [feature for feature in needs.features if feature not in host_features()]:
        raise UnsupportedError(
            f"{name} was built for {quoted(needs.name)}, and this processor lacks {quoted(', '.join(missing))}; "
            "build it again here, or elsewhere with another --cpu"
        )
