"""`tensmith inspect`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensmith.cli import options as o
from tensmith.cli.build import print_summary, summary_of
from tensmith.cli.output import print_json, print_table, say, shapes_text

if TYPE_CHECKING:
    from tensmith.runtime.program import Port


def inspect(
    model: o.RunnablePath,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    as_json: o.Json = False,
) -> None:
    """List a model's inputs, outputs, operators, parameters, size and FLOPs."""
    from tensmith.tools.measure import inspection
    from tensmith.tools.measure.opening import Built, open_model

    source = open_model(model)
    if isinstance(source, Built):
        summary = summary_of(source.path, source.programs)
        if as_json:
            print_json(summary)
        else:
            _print_ports(summary["inputs"], summary["outputs"])
            print_summary(summary)
        return
    result = inspection.inspect(source, o.parse_shapes(shape, source), batch)
    if as_json:
        print_json(result)
        return
    _print_ports(result.inputs, result.outputs)
    print_table(("operator", "nodes"), result.operators.items())
    say()
    say(f"Producer:    {result.producer or 'unknown'}")
    say(f"Opsets:      {', '.join(f'{domain} {version}' for domain, version in result.opsets.items())}")
    say(f"Nodes:       {sum(result.operators.values()):,}")
    say(f"Parameters:  {result.parameters:,} ({result.megabytes:,.1f} MB)")
    if result.flops is None:
        say(f"FLOPs:       unknown: {result.note}")
    else:
        say(f"FLOPs:       {result.flops:,} ({result.flops / 1e9:.3g} GFLOP) at {shapes_text(result.shapes)}")


def _print_ports(inputs: "Sequence[Port]", outputs: "Sequence[Port]") -> None:
    from tensmith.runtime.feeds import shape_text

    rows = (
        (role, port.name, "-" if port.dtype is None else port.dtype, shape_text(port.shape))
        for role, ports in (("input", inputs), ("output", outputs))
        for port in ports
    )
    print_table(("", "name", "type", "shape"), rows, left=range(4))
    say()
