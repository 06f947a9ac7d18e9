"""Options that several commands share, and how their text is read."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensmith.errors import InputError, quoted

if TYPE_CHECKING:
    from tensmith.frontend.source import Source


@dataclass
class Session:
    debug: bool = False


def _note_debug(context: typer.Context, value: bool) -> bool:
    context.ensure_object(Session).debug |= value
    return value


ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://owner/repo/file.onnx.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", "-i", metavar="FILE", help="x.npz, x.npy or NAME=x.npy; repeatable. Default: seeded noise."
    ),
]
ShapeList = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SIZES", help="A made-up input's shape, as in x=1,3,224,224; repeatable."),
]
Batch = Annotated[int | None, typer.Option(min=1, help="The batch size of made-up inputs.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of made-up inputs.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the cores that this process may use.")]
Device = Annotated[str, typer.Option(help="Where to run.")]
Precision = Annotated[str, typer.Option(help="The precision of the arithmetic.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse to run any node outside generated code.")]
Tolerance = Annotated[float | None, typer.Option(min=0, help="The relative error allowed. Default: 1e-4 for float32.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Debug = Annotated[bool, typer.Option("--debug", callback=_note_debug, help="Show a traceback with an error.")]


def parse_shapes(arguments: list[str] | None, source: "Source") -> dict[str, tuple[int, ...]]:
    """Reads NAME=1,3,224,224 or NAME=1x3x224x224. A model with one input needs no NAME."""
    from tensmith.frontend.onnx_import import ports

    names = [port.name for port in ports(source)[0]]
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


def given_inputs(arguments: list[str] | None, source: "Source") -> dict[str, Any] | None:
    from tensmith.frontend.onnx_import import ports
    from tensmith.measure.array_files import read_feeds

    return read_feeds(arguments, ports(source)[0]) if arguments else None


def feeds_for(
    source: "Source", inputs: list[str] | None, shapes: list[str] | None, batch: int | None, seed: int
) -> dict[str, Any]:
    from tensmith.frontend.onnx_import import ports
    from tensmith.measure.feeds import given_or_made_up

    return given_or_made_up(ports(source)[0], given_inputs(inputs, source), parse_shapes(shapes, source), batch, seed)
