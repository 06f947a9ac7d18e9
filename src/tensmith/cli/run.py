"""`tensmith run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensmith.cli import options as o
from tensmith.cli.output import compile_with_bar, number, print_json, print_table, say, shapes_text


def run(
    model: o.RunnablePath,
    inputs: o.Inputs,
    target: o.Target,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs as .npz or .npy.")] = None,
    memory_limit: o.MemoryLimit = None,
    blended_tiles: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="Blend overlapping tiles of this size. Approximate.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from tensmith.tools.measure.array_files import flattened, write_outputs
    from tensmith.tools.measure.feeds import shapes_of
    from tensmith.tools.measure.opening import open_model

    source = open_model(model)
    o.check_destination(output, source.path)
    feeds = inputs.feeds(source)
    compiled = compile_with_bar(source, **vars(target), memory_limit=memory_limit, blended_tiles=blended_tiles)
    results = compiled.run(feeds)
    if output:
        write_outputs(output, results)
    rows = [_summary(name, array) for name, array in flattened(results)]
    shapes, tiling = shapes_of(feeds), compiled.tiling
    if as_json:
        report = {"shapes": shapes, "outputs": rows, "fallbacks": compiled.fallbacks, "tiling": tiling, "saved": output}
        print_json(report)
        return
    say(f"{'Inputs' if inputs.files else f'Made-up inputs (seed {inputs.seed})'}: {shapes_text(shapes)}")
    print_table(
        ("output", "type", "shape", "min", "mean", "max"),
        ((r["name"], r["dtype"], r["shape"], *(number(r[key], ".5g") for key in ("min", "mean", "max"))) for r in rows),
        left=(0, 1, 2),
    )
    if tiling:
        say(f"Tiling is {tiling}")
    if output:
        say(f"Saved {output}")


def _summary(name: str, array: Any) -> dict[str, Any]:
    import numpy as np

    summary = {"name": name, "dtype": str(array.dtype), "shape": array.shape, "min": None, "mean": None, "max": None}
    if array.size and array.dtype.kind not in "OUSc":
        with np.errstate(all="ignore"):
            summary |= {"min": float(array.min()), "mean": float(array.mean(dtype=float)), "max": float(array.max())}
    return summary
