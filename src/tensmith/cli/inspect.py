"""`tensmith inspect`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tensmith.cli import options as o
from tensmith.cli.build import print_summary, summary_of
from tensmith.cli.output import print_json, print_table, say, say_each, shapes_text
from tensmith.errors import InputError
from tensmith.files import quoted_path

if TYPE_CHECKING:
    from tensmith.runtime.program import Port
    from tensmith.tools.measure.opening import Built

Stage = StrEnum("Stage", ["read", "rewrite", "schedule", "methods", "code", "program"])


def inspect(
    model: o.RunnablePath,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    stage: Annotated[Stage | None, typer.Option(help="Show the model after this stage of the compiler.")] = None,
    why: o.Why = False,
    cpu: o.Cpu = "native",
    device: o.Device = "cpu",
    precision: o.Precision = "fp32",
    arithmetic: o.Arithmetic = "fast",
    as_json: o.Json = False,
) -> None:
    """List a model's inputs, outputs, operators, size and FLOPs, and the method that each layer will run by."""
    from tensmith.tools.measure.opening import Built, input_ports, open_model

    source = open_model(model)
    if isinstance(source, Built):
        if stage or why or arithmetic != "fast" or precision != "fp32" or device != "cpu":
            flags = "--device, --precision, --arithmetic, --stage and --why"
            raise InputError(f"{flags} need the ONNX model; {quoted_path(model)} is already built")
        _inspect_built(source, as_json)
        return
    from tensmith.backends.cpu.isa import named
    from tensmith.options import Options
    from tensmith.tools.measure import inspection, listings
    from tensmith.tools.measure.feeds import choose_shapes

    shapes = o.parse_shapes(shape, source)
    hinted = choose_shapes(input_ports(source), shapes, batch) if shapes or batch else None
    options = Options.of(device, shapes=hinted, precision=precision, arithmetic=arithmetic).for_processor(named(cpu))
    if stage:
        lines = list(listings.STAGES[stage](listings.Listing(source, options, why)))
        print_json({"stage": stage, "lines": lines}) if as_json else say_each(lines)
        return
    result = inspection.inspect(source, options, batch)
    if as_json:
        print_json(result)
        return
    _print_ports(result.inputs, result.outputs)
    print_table(("operator", "nodes"), result.operators.items())
    say()
    say_each([*listings.layer_lines(result.layers, why), ""] if result.layers else [])
    say(f"Producer:    {result.producer or 'unknown'}")
    say(f"Opsets:      {', '.join(f'{domain} {version}' for domain, version in result.opsets.items())}")
    say(f"Nodes:       {sum(result.operators.values()):,}")
    say(f"Parameters:  {result.parameters:,} ({result.megabytes:,.1f} MB)")
    if result.flops is None:
        say(f"FLOPs:       unknown: {result.note}")
    else:
        say(f"FLOPs:       {result.flops:,} ({result.flops / 1e9:.3g} GFLOP) at {shapes_text(result.shapes)}")


def _inspect_built(built: "Built", as_json: bool) -> None:
    from tensmith.runtime.program import Segment

    summary = summary_of(built.path, built.programs)
    segments = (step for step in built.programs[0].main.all_steps() if isinstance(step, Segment))
    launches = [{"kind": each.kind, "nodes": each.nodes} for segment in segments for each in segment.launches]
    if as_json:
        print_json(summary | {"launches": launches})
        return
    _print_ports(summary["inputs"], summary["outputs"])
    say_each([*(f"{each['kind']} for {', '.join(each['nodes'])}" for each in launches), ""])
    print_summary(summary)


def _print_ports(inputs: "Sequence[Port]", outputs: "Sequence[Port]") -> None:
    from tensmith.runtime.feeds import shape_text

    rows = (
        (role, port.name, "-" if port.dtype is None else port.dtype, shape_text(port.shape))
        for role, ports in (("input", inputs), ("output", outputs))
        for port in ports
    )
    print_table(("", "name", "type", "shape"), rows, left=range(4))
    say()
