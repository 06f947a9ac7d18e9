"""Printing: tables, JSON and progress. Text from a model stays text, never markup or control characters."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from tensmith.errors import quoted
from tensmith.progress import Progress, silently

if TYPE_CHECKING:
    from tensmith.runtime.model import Model
    from tensmith.tools.measure.opening import Opened

FAILED_CHECK, BAD_INPUT, INTERNAL_ERROR = 1, 2, 3

# What `print_table` and a page both take: the header, the rows, and which columns are text.
TableData = tuple[Sequence[str], Iterable[Sequence[object]], Sequence[int]]


def plain(text: object, limit: int = 400) -> str:
    return quoted(str(text), limit)[1:-1]


def number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


def speedup_text(before: float | None, after: float | None) -> str | None:
    return f"{before / after:.2f}x" if before and after else None


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items()) or "no inputs"


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(plain(text, limit=2000), style), soft_wrap=True)


def say_each(lines: Iterable[str]) -> None:
    for line in lines:
        print(plain(line, limit=2000))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """Columns are set to the right, as numbers are, except those listed in `left`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(header):
        table.add_column(Text(plain(title)), justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # one line per row, for grep
    console.print(table)


def print_json(report: object) -> None:
    print(json.dumps(_as_data(report), indent=2))


def _as_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return _as_data(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no NaN or infinity
    if value is None or isinstance(value, int | str):
        return value
    return _as_data(value.item()) if hasattr(value, "item") else str(value)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on stderr, if that is a terminal. It is redrawn only when told, so no thread disturbs a timing."""
    if not (console := Console(stderr=True)).is_terminal:
        yield silently
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Bar(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total, refresh=True)


def compile_with_bar(source: "Opened", **options: Any) -> "Model":
    """Compiles or loads, and says on stderr if any node runs outside generated code."""
    from tensmith.tools.measure.opening import load_or_compile

    with progress_bar() as progress:
        model = load_or_compile(source, progress, **options)
    if model.fallbacks:
        operators = ", ".join(sorted({fallback.op for fallback in model.fallbacks}))
        note = f"note: {len(model.fallbacks)} node(s) run outside generated code: {operators}"
        Console(stderr=True).print(Text(plain(note), "yellow"), soft_wrap=True)
    return model
