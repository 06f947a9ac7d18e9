"""Options that several commands share, and how their text is read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensmith.errors import InputError, quoted
from tensmith.files import quoted_path

if TYPE_CHECKING:
    from tensmith.tools.measure.opening import Opened


@dataclass
class Session:
    debug: bool = False


def _note_debug(context: typer.Context, value: bool) -> bool:
    context.ensure_object(Session).debug |= value
    return value


ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/file.onnx.")]
RunnablePath = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, hf://owner/repo/file.onnx, or a built .tsm file.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")]
ShapeList = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SIZES", help="A made-up input's shape, as in x=1,3,224,224; repeatable."),
]
Batch = Annotated[int | None, typer.Option(min=1, help="The batch size of made-up inputs.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the cores that this process may use.")]
Device = Annotated[str, typer.Option(help="Where to run.")]
MemoryLimit = Annotated[str | None, typer.Option(metavar="SIZE", help="Tile to keep working memory under, say, 200MB.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse to run any node outside generated code.")]
Arithmetic = Annotated[
    str, typer.Option(metavar="fast|plain", help="With plain, no method or rewrite may change the rounding.")
]
Precision = Annotated[
    str, typer.Option(help="How far products may be rounded: fp32, int16 or bf16, and on a GPU tf32, fp16 or bf16.")
]
Hostile = Annotated[bool, typer.Option(help="Also check on badly scaled variants of the inputs.")]
Tolerance = Annotated[float | None, typer.Option(min=0, help="The relative error allowed. Default: 1e-4 for float32.")]
Cpu = Annotated[str, typer.Option(help="The instruction set to compile for, such as avx512, avx2 or neon.")]
Why = Annotated[bool, typer.Option("--why", help="Also say why each layer runs by no other method.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one web page, with charts.")]
Debug = Annotated[bool, typer.Option("--debug", callback=_note_debug, help="Show a traceback with an error.")]


@dataclass(frozen=True)
class Inputs:
    """What a model is run on: files, or else made-up arrays."""

    files: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="FILE", help="x.npz, x.npy or NAME=x.npy; repeatable. Default: seeded noise."
        ),
    ] = None
    shape: ShapeList = None
    batch: Batch = None
    seed: Annotated[int, typer.Option(min=0, help="The seed of made-up inputs.")] = 0

    def keywords(self, source: "Opened") -> dict[str, Any]:
        """As `verify`, `benchmark` and `optimize` take them."""
        inputs, shapes = given_inputs(self.files, source), parse_shapes(self.shape, source)
        return {"inputs": inputs, "shapes": shapes, "batch": self.batch, "seed": self.seed}

    def feeds(self, source: "Opened") -> dict[str, Any]:
        from tensmith.tools.measure.feeds import given_or_made_up
        from tensmith.tools.measure.opening import input_ports

        return given_or_made_up(input_ports(source), **self.keywords(source))


@dataclass(frozen=True)
class Target:
    """How a model is compiled. The fields are named as `tensmith.compile` takes them."""

    threads: Threads = None
    device: Device = "cpu"
    precision: Precision = "fp32"
    strict: Strict = False
    arithmetic: Arithmetic = "fast"


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer reads it: with --debug, and with the fields of each dataclass parameter in its place."""
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}

    def call(debug: bool, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flags: list[Parameter] = []
    for each in own:
        flags += signature(each.annotation).parameters.values() if each.name in groups else [each]
    flags.append(Parameter("debug", Parameter.KEYWORD_ONLY, default=False, annotation=Debug))
    call.__signature__ = Signature([flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call


def check_destination(path: Path | None, *kept: str | Path | None) -> None:
    """Refuses, before the work and not after it, a file that cannot be written or that is one of those `kept`."""
    if path is None:
        return
    if not path.parent.is_dir():
        raise InputError(f"cannot write {quoted_path(path)}: its folder does not exist")
    if os.path.realpath(path) in (os.path.realpath(each) for each in kept if each):
        raise InputError(
            f"{quoted_path(path)} is the model itself, or another of the command's files; choose a new one"
        )


def parse_shapes(arguments: list[str] | None, source: "Opened") -> dict[str, tuple[int, ...]]:
    """Reads NAME=1,3,224,224 or NAME=1x3x224x224. A model with one input needs no NAME."""
    from tensmith.tools.measure.opening import input_ports

    names = [port.name for port in input_ports(source)]
    shapes = {}
    for argument in arguments or ():
        name, _, text = argument.rpartition("=")
        sizes = [size for size in re.split(r"[,xX\s]+", text.strip("()[] ")) if size]
        if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
            raise InputError(f"cannot read the shape {quoted(argument)}; write it as NAME=1,3,224,224")
        if not name and len(names) != 1:
            raise InputError(
                f"say which input has shape {quoted(text)}, as NAME=SIZES: {', '.join(map(quoted, names))}"
            )
        shapes[name or names[0]] = tuple(map(int, sizes))
    return shapes


def given_inputs(arguments: list[str] | None, source: "Opened") -> dict[str, Any] | None:
    from tensmith.tools.measure.array_files import read_feeds
    from tensmith.tools.measure.opening import input_ports

    return read_feeds(arguments, input_ports(source)) if arguments else None
