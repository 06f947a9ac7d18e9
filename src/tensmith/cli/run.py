"""`tensmith run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tensmith.cli import options as o
from tensmith.cli.output import compile_with_bar, number, print_json, print_table, say, shapes_text


def run(
    model: o.RunnablePath,
    inputs: o.Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs as .npz or .npy.")] = None,
    shape: o.ShapeList = None,
    batch: o.Batch = None,
    seed: o.Seed = 0,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    precision: o.Precision = "fp32",
    strict: o.Strict = False,
    memory_limit: o.MemoryLimit = None,
    blended_tiles: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="Blend overlapping tiles of this size. Approximate.")
    ] = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from tensmith.tools.measure.array_files import flattened, write_outputs
    from tensmith.tools.measure.feeds import shapes_of
    from tensmith.tools.measure.opening import open_model

    source = open_model(model)
    o.check_destination(output, source.path)
    feeds = o.feeds_for(source, inputs, shape, batch, seed)
    compiled = compile_with_bar(
        source,
        threads=threads,
        device=device,
        precision=precision,
        strict=strict,
        memory_limit=memory_limit,
        blended_tiles=blended_tiles,
    )
    results = compiled.run(feeds)
    if output:
        write_outputs(output, results)
    rows = [_summary(name, array) for name, array in flattened(results)]
    if as_json:
        print_json(
            {
                "shapes": shapes_of(feeds),
                "outputs": rows,
                "fallbacks": compiled.fallbacks,
                "tiling": compiled.tiling,
                "saved": output,
            }
        )
        return
    say(f"{'Inputs' if inputs else f'Made-up inputs (seed {seed})'}: {shapes_text(shapes_of(feeds))}")
    print_table(
        ("output", "type", "shape", "min", "mean", "max"),
        ((r["name"], r["dtype"], r["shape"], *(number(r[key], ".5g") for key in ("min", "mean", "max"))) for r in rows),
        left=(0, 1, 2),
    )
    if compiled.tiling:
        say(f"Tiling is {compiled.tiling}")
    if output:
        say(f"Saved {output}")


def _summary(name: str, array: Any) -> dict[str, Any]:
    import numpy as np

    summary = {"name": name, "dtype": str(array.dtype), "shape": array.shape, "min": None, "mean": None, "max": None}
    if array.size and array.dtype.kind not in "OUSc":
        with np.errstate(all="ignore"):
            summary |= {"min": float(array.min()), "mean": float(array.mean(dtype=float)), "max": float(array.max())}
    return summary
