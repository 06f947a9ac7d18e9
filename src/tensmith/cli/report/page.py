"""One self-contained HTML page, with no script. Every value passes through `text`, so names stay text."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from tensmith import __version__
from tensmith.cli.output import plain
from tensmith.files import atomic_write

# Okabe and Ito's colours, which stay apart under colour blindness. The last is for all the rest.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8f98")

_STYLE = """
:root { color-scheme: light dark; --ink: #1b1f24; --soft: #5c6570; --line: #d9dde3; --paper: #fff; --card: #f4f6f8 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ed; --soft: #9aa4b0; --line: #363c45; --paper: #14171b; --card: #1e232a }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 960px; margin: 0 auto; padding: 28px 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 32px 0 4px }
p, footer { color: var(--soft); margin: 4px 0 10px } footer { margin-top: 32px; font-size: 13px }
p.warning { color: var(--ink); border-left: 3px solid #e69f00; padding-left: 10px }
.figures { display: flex; flex-wrap: wrap; gap: 10px; margin: 18px 0 }
.figures div { flex: 1 1 140px; background: var(--card); border-radius: 8px; padding: 10px 14px; color: var(--soft) }
.figures b { display: block; font-size: 22px; color: var(--ink) }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 8px; border-bottom: 1px solid var(--line); text-align: right; vertical-align: top;
  white-space: nowrap }
th { color: var(--soft); font-weight: 600 } .left { text-align: left; white-space: normal; min-width: 9em }
.bar { width: 18%; min-width: 70px } .bar i { display: block; height: 11px; margin-top: 4px; background: #0072b2 }
summary { cursor: pointer; margin: 8px 0; color: var(--soft) }
.legend span { margin-right: 14px; display: inline-block }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px }
svg { width: 100%; min-width: 640px; font-size: 12px } svg text { fill: var(--soft) }
.grid { stroke: var(--line) } .roof { stroke: var(--ink); stroke-width: 1.5; fill: none }
circle { fill-opacity: .7; stroke: var(--paper); stroke-width: .5 } rect:hover, circle:hover { stroke: var(--ink) }
"""

# Longer tables fold away beyond this row.
_SHOWN_ROWS = 20


def text(value: object) -> str:
    return escape(plain(value, limit=2000))


class Page:
    def __init__(self, command: str, model: str, subtitle: str) -> None:
        self._title = f"tensmith {command}: {model}"
        self._parts = [f"<h1>{text(self._title)}</h1><p>{text(subtitle)}</p>"]

    def markup(self, html: str) -> None:
        self._parts.append(html)

    def heading(self, title: str, explanation: str = "") -> None:
        self.markup(f"<h2>{text(title)}</h2>" + (f"<p>{text(explanation)}</p>" if explanation else ""))

    def warning(self, note: str) -> None:
        self.markup(f'<p class="warning">{text(note)}</p>')

    def figures(self, *figures: tuple[object, str]) -> None:
        """The headline numbers, each with its label. One that is None is left out."""
        known = ((value, label) for value, label in figures if value is not None)
        cards = "".join(f"<div><b>{text(value)}</b>{text(label)}</div>" for value, label in known)
        self.markup(f'<div class="figures">{cards}</div>')

    def table(
        self,
        header: Sequence[object],
        rows: Iterable[Sequence[object]],
        left: Sequence[int] = (0,),
        bars: Sequence[float] = (),
    ) -> None:
        """Columns are set to the right except those in `left`. With `bars`, each row ends in one of that length."""

        def cells(tag: str, row: Sequence[object]) -> str:
            sides = (' class="left"' if place in left else "" for place in range(len(row)))
            return "".join(f"<{tag}{side}>{text(cell)}</{tag}>" for side, cell in zip(sides, row, strict=True))

        def bar(place: int) -> str:
            share = bars[place] / longest
            return f'<td class="bar"><i style="width:{share if 0 <= share <= 1 else 1:.1%}"></i></td>'

        def table(lines: Sequence[str]) -> str:
            head = cells("th", header) + ("<th></th>" if bars else "")
            return f'<div class="wide"><table><tr>{head}</tr>{"".join(lines)}</table></div>'

        longest = max(bars, default=0) or 1
        lines = [f"<tr>{cells('td', row)}{bar(place) if bars else ''}</tr>" for place, row in enumerate(rows)]
        self.markup(table(lines[:_SHOWN_ROWS]))
        if rest := lines[_SHOWN_ROWS:]:
            self.markup(f"<details><summary>{len(rest)} more</summary>{table(rest)}</details>")

    def write(self, path: Path) -> None:
        policy = "default-src 'none'; style-src 'unsafe-inline'"
        head = (
            f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{text(self._title)}</title><style>{_STYLE}</style>"
        )
        body = "\n".join([*self._parts, f"<footer>Tensmith {__version__}</footer>"])
        with atomic_write(path) as file:
            file.write(f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'.encode())
