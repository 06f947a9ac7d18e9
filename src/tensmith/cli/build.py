"""`tensmith build`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensmith.cli import options as o
from tensmith.cli.output import print_json, progress_bar, say
from tensmith.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tensmith.runtime.program import Program


def build(
    model: o.ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The .tsm file to write.")
    ] = None,
    library: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a C library there instead, which needs no Python.")
    ] = None,
    cpu: o.Cpu = "native",
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZES", help="An input's typical shape; repeatable.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="The typical number; any will work.")] = None,
    precision: o.Precision = "fp32",
    strict: o.Strict = False,
    arithmetic: o.Arithmetic = "fast",
    memory_limit: o.MemoryLimit = None,
    last_position: Annotated[
        list[str] | None, typer.Option(metavar="OUTPUT", help="Keep only this output's last position; repeatable.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="What a library's symbols start with. By default, the file's name."
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="linux|macos|windows", help="Where a library will run. By default, here.")
    ] = None,
    carry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OUTPUT=INPUT", help="What a library's streams carry; repeatable. By default, the usual names."
        ),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Compile a model to one file that starts at once, with no compiler and no ONNX, or to a C library."""
    from tensmith.backends.cpu.isa import named
    from tensmith.backends.cpu.library.build import Library, symbol_name
    from tensmith.compiler.entry import programs_for_file
    from tensmith.frontend.source import load_source
    from tensmith.options import Options
    from tensmith.runtime import built

    if (output is None) == (library is None):
        raise InputError("give either -o FILE, for a built file, or --library DIR, for a C library")
    if output and (name is not None or system or carry):
        raise InputError("--name, --system and --carry are for a --library")
    if library and memory_limit:
        raise InputError("--memory-limit needs Python, so a --library cannot have one")
    isa = named(cpu)
    wanted = Library.of(library, symbol_name(model, name), system, isa, carry) if library else None
    source = load_source(model)
    for path in wanted.existing_files() if wanted else [output]:
        o.check_destination(path, *source.paths)
    shapes = o.parse_shapes(shape, source)
    with progress_bar() as progress:
        options = Options.of(
            threads=threads,
            precision=precision,
            shapes=shapes,
            strict=strict,
            arithmetic=arithmetic,
            memory_limit=memory_limit,
            last_position=last_position or (),
        ).for_processor(isa)
        options = replace(options, library_system=wanted.system if wanted else None)
        programs = programs_for_file(source, options, progress)
    if wanted:
        carried = wanted.write(programs)
        summary = summary_of(wanted.folder, programs, wanted.existing_files()) | {"name": wanted.name, "carry": carried}
    else:
        assert output
        built.write(output, programs)
        summary = summary_of(output, programs)
    if as_json:
        print_json(summary)
    else:
        say(f"Wrote {', '.join(map(str, wanted.existing_files())) if wanted else output}")
        print_summary(summary)
        if summary["precision"] != precision:
            cause = "no layer would gain from" if options.isa.narrow else f"{isa.name} is no faster in"
            say(f"Note: it runs in float32, because {cause} {precision}", "yellow")


def summary_of(path: Path, programs: "Sequence[Program]", files: "Sequence[Path]" = ()) -> dict[str, Any]:
    from tensmith.tools.measure.precision import of_programs

    first = programs[0]
    return {
        "file": path,
        "megabytes": sum(file.stat().st_size for file in files or [path]) / 1e6,
        "processor": first.processor,
        "precision": of_programs(programs),
        "programs": len(programs),
        "kernels": len({code for program in programs for code in program.objects}),
        "inputs": first.inputs,
        "outputs": first.outputs,
        "folded_inputs": [port.name for port in first.defaults],
        "fallbacks": first.fallbacks,
        "refuses_some_shapes": all(program.assumes for program in programs),
    }


def print_summary(summary: dict[str, Any]) -> None:
    needs = summary["processor"]
    features = f" with {', '.join(needs.features)}" if needs.features else ""
    say(f"Built for:   {needs.name}: {needs.system} on {needs.architecture}{features}")
    say(f"Precision:   {summary['precision']}")
    say(f"Contents:    {summary['megabytes']:,.1f} MB, {summary['kernels']} kernels, {summary['programs']} program(s)")
    if "name" in summary:
        streams = f"; a stream carries {len(summary['carry'])} tensor(s)" if summary["carry"] else ""
        say(f"Functions:   {summary['name']}_load, {summary['name']}_run and others{streams}")
    if operators := sorted({fallback.op for fallback in summary["fallbacks"]}):
        say(f"Note: it imports onnx to run these outside generated code: {', '.join(operators)}", "yellow")
    if summary["folded_inputs"]:
        say(f"Note: {len(summary['folded_inputs'])} input(s) with defaults can no longer be supplied", "yellow")
    if summary["refuses_some_shapes"]:
        say("Note: a rank in the model depends on a size, so some shapes may be refused; --shape covers one", "yellow")
