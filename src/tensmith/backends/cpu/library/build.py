"""Writes a library's four files."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from tensmith.backends.cpu.isa import InstructionSet
from tensmith.backends.cpu.library.description import Description, Unlinked
from tensmith.backends.cpu.library.interface import MESSAGE_BYTES, MOST_RANK, TYPES, Status
from tensmith.backends.cpu.library.linking import linked
from tensmith.backends.cpu.objects import architecture_of, processor_of
from tensmith.backends.cpu.script.runs import needing_python
from tensmith.backends.cpu.script.writer import NotScriptable
from tensmith.errors import InputError, UnsupportedError, quoted
from tensmith.files import atomic_write, quoted_path
from tensmith.runtime.carrying import checked_pairs
from tensmith.runtime.feeds import shape_text
from tensmith.runtime.program import CONTROL_FLOW, HostCall, Port, Program
from tensmith.runtime.seeds import RANDOM_KEY

OBJECT, HEADER, WEIGHTS, EXAMPLE = FILES = "model.o", "model.h", "model.weights", "example.c"
_SYSTEMS = {"linux": "linux", "macos": "darwin", "windows": "win32"}
_MOST_NAMED = 10


def symbol_name(model: str, given: str | None) -> str:
    """By default the model's file name, as far as C allows."""
    if given is None:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", Path(model).stem).strip("_")
        return stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", given):
        raise InputError(f"--name must be letters, digits and underscores, starting with a letter, not {quoted(given)}")
    return given


def _needing_python(program: Unlinked) -> Iterator[str]:
    main = program.main
    for step in (
        each for top in main.steps for each in needing_python(top, main, program.kinds, (*CONTROL_FLOW, RANDOM_KEY))
    ):
        if isinstance(step, HostCall):
            cause = step.attrs.get("reason", "it has values that are not tensors of plain numbers and a fixed rank")
            yield f"node {quoted(step.node)} ({quoted(step.attrs.get('op', step.op))[1:-1]}: {cause})"
    for role, ports, slots in ("input", program.inputs, range(main.slots)), ("output", program.outputs, main.outputs):
        for port, slot in zip(ports, slots, strict=False):
            if (kind := program.kinds[id(main)][slot]) is None or len(kind[1]) > MOST_RANK:
                yield f"{role} {quoted(port.name)} (not a tensor of plain numbers with a fixed rank up to {MOST_RANK})"


def _described(programs: Sequence[Unlinked], name: str, carry: Mapping[str, str] | None) -> Description:
    refusal = "a library cannot hold this model, because Python would have to"
    if causes := list(_needing_python(programs[0])):
        more = f"; and {len(causes) - _MOST_NAMED} more" if len(causes) > _MOST_NAMED else ""
        raise UnsupportedError(f"{refusal} handle {'; '.join(causes[:_MOST_NAMED])}{more}. A .tsm file can hold it.")
    # Inputs that one of the others would be for are refused when they come.
    native = [program for program in programs if not any(_needing_python(program))]
    try:
        return Description(native, name, checked_pairs(programs[0], carry))
    except NotScriptable:
        calls = (step for step in programs[0].main.all_steps() if isinstance(step, HostCall))
        nodes = ", ".join(quoted(call.node) for call in calls if call.op in CONTROL_FLOW)
        cause = f"types or ranks that change in {nodes}" if nodes else "sizes beyond 128 bits"
        raise UnsupportedError(f"{refusal} follow {cause}. A .tsm file can hold it.") from None


def _listed(ports: Iterable[Port], carried: Iterable[str]) -> str:
    """For a comment. What could end it, or be read as a trigraph or a joined line, is left out."""
    marks = dict.fromkeys(carried, ", carried")
    lines = (
        f"{place:3}  {quoted(port.name)}: {port.dtype} {shape_text(port.shape)}{marks.get(port.name, '')}"
        for place, port in enumerate(ports)
    )
    return "\n".join(" * " + re.sub(r"[^ -~]|[*\\]|\?(?=\?)", "_", line) for line in lines) or " *   none"


def _filled(file: str, model: Description) -> bytes:
    template = Template(resources.files(__package__).joinpath(f"{file}.in").read_text())
    return template.substitute(
        name=model.name,
        processor=f"{model.processor.name}: {model.processor.system} on {model.processor.architecture}",
        input_count=model.inputs,
        output_count=model.outputs,
        inputs=_listed(model.input_ports, model.carry.values()),
        outputs=_listed(model.output_ports, model.carry),
        most_rank=MOST_RANK,
        message_bytes=MESSAGE_BYTES,
        types=",\n".join(f"    TENSMITH_{name.upper()} = {number}" for name, number in TYPES.items()),
        **{status.name: status.value for status in Status},
    ).encode()


@dataclass(frozen=True)
class Library:
    folder: Path
    name: str
    system: str  # As in `sys.platform`.
    carry: Mapping[str, str] | None

    @staticmethod
    def of(folder: Path, name: str, system: str | None, isa: InstructionSet, carry: Sequence[str] | None) -> "Library":
        """From the command's options."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--library takes a folder, and {quoted_path(folder)} is a file")
        chosen = processor_of(isa).system if system is None else _SYSTEMS.get(system.lower())
        if chosen not in _SYSTEMS.values():
            raise InputError(
                f"a library cannot be for {quoted(system or sys.platform)}; --system takes {', '.join(_SYSTEMS)}"
            )
        assert chosen
        if chosen == "win32" and architecture_of(isa) != "x86_64":
            raise UnsupportedError("a library for Windows must be for x86-64")
        pairs = [text.split("=", 1) for text in carry or ()]
        if not all(len(pair) == 2 for pair in pairs):
            raise InputError("--carry takes an output's name and an input's, as in --carry stateN=state")
        return Library(folder, name, chosen, dict(pairs) or None)

    def existing_files(self) -> list[Path]:
        return [self.folder / file for file in FILES if (self.folder / file).exists()]

    def write(self, programs: Sequence[Program]) -> Mapping[str, str]:
        """Gives what its streams carry. No file is replaced until all are complete."""
        unlinked = [program for program in programs if isinstance(program, Unlinked)]
        model = _described(unlinked, self.name, self.carry)
        contents: dict[str, Iterable[bytes | memoryview]] = {file: [_filled(file, model)] for file in (HEADER, EXAMPLE)}
        contents |= {OBJECT: [linked(model)], WEIGHTS: model.weights.pieces()}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {quoted_path(self.folder)}: {error.strerror}") from error
        with ExitStack() as files:
            for file, pieces in contents.items():
                (opened := files.enter_context(atomic_write(self.folder / file))).writelines(pieces)
                opened.flush()
        return model.carry
