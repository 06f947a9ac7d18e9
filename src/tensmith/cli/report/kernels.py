"""A profile as tables, and on a page with the time of each kernel and a roofline plot as inline SVG."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from tensmith.cli.output import TableData, compile_with_bar
from tensmith.cli.report.page import COLOURS, Page, text
from tensmith.errors import TensmithError

if TYPE_CHECKING:
    from tensmith.tools.measure.opening import Opened
    from tensmith.tools.measure.profile import KernelRow, Profile

_WIDTH, _LEFT, _RIGHT, _TOP, _BELOW = 920, 62, 900, 12, 42
_FIGURES = ("ms", "time", "rate", "of peak")


def kinds_table(profile: "Profile") -> TableData:
    rows = ((row.kind, *_figures(row), len(row.nodes)) for row in profile.kinds)
    return ("kind", *_FIGURES, "ONNX nodes"), rows, (0,)


def kernels_table(profile: "Profile", slowest: int | None = None) -> TableData:
    """In run order, or else that many of the slowest."""
    kernels = list(enumerate(profile.kernels, 1))
    if slowest is not None:
        kernels = sorted(kernels, key=lambda entry: -entry[1].ms)[:slowest]
    rows = ((place, row.kind, *_figures(row), _nodes_text(row.nodes)) for place, row in kernels)
    return ("#", "kernel", *_FIGURES, "ONNX nodes"), rows, (1, 6)


def add_profile_of(page: Page, source: "Opened", feeds: Callable[[], Mapping[str, Any]], **options: Any) -> None:
    """Compiles and profiles. The command's own work stands even if this fails, so the page then says why."""
    from tensmith.tools.measure.profile import profile

    try:
        model = compile_with_bar(source, **options)
        add_profile(page, profile(model, feeds(), precision=options.get("precision", "fp32")))
    except TensmithError as error:
        page.warning(f"There is no profile of the kernels: {error}")


def add_profile(page: Page, profile: "Profile") -> None:
    if not profile.kernels:
        page.warning("The model runs no kernel on these inputs.")
        return
    colours = dict(zip((row.kind for row in profile.kinds), COLOURS[:-1], strict=False))
    named = {**colours, "the rest": COLOURS[-1]} if len(profile.kinds) > len(colours) else colours
    keys = "".join(f'<span><i style="background:{colour}"></i>{text(kind)}</span>' for kind, colour in named.items())
    legend = f'<p class="legend">{keys}</p>'

    total = f"{len(profile.kernels)} kernels take {profile.total_ms:.4g} ms in Tensmith on {profile.threads} thread(s)."
    total += f" {profile.note}" if profile.note else ""
    page.heading("Time per kernel", f"{total} Point at a bar for the nodes that it covers.")
    page.markup(_time_chart(profile, colours) + legend)
    page.table(*kinds_table(profile), bars=[row.ms for row in profile.kinds])

    page.heading(
        "Roofline",
        "The line is this machine's measured limit, and a circle's area is its kernel's time. A kernel can lie above"
        " the line: FLOPs are the ONNX nodes', of which Winograd does fewer, and a cache is faster than memory."
        f"{' The line is for float32, and 16 bits allow twice as much.' if profile.share_in_16_bits else ''}"
        " Kernels that only move data are left out.",
    )
    page.markup(_roofline(profile, colours) + legend)

    page.heading("Kernels, slowest first")
    page.table(*kernels_table(profile, slowest=len(profile.kernels)))


def _figures(row: "KernelRow") -> tuple[str, ...]:
    by_compute = row.bound == "compute"
    rate = f"{row.gflops_per_second:.1f} GFLOP/s" if by_compute else f"{row.gigabytes_per_second:.1f} GB/s"
    return f"{row.ms:.3f}", f"{row.share_of_time:.1%}", rate, f"{row.share_of_peak:.0%}"


def _nodes_text(nodes: tuple[str, ...]) -> str:
    """Exporters name nodes by their module path, so the path that they share is written once."""
    levels = zip(*(node.split("/")[:-1] for node in nodes), strict=False)
    shared = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    if len(nodes) < 2 or not shared:
        return ", ".join(nodes)
    return f"{shared}/{{{', '.join(node[len(shared) + 1 :] for node in nodes)}}}"


def _tip(place: int, row: "KernelRow") -> str:
    ms, share, rate, _ = _figures(row)
    return f"<title>#{place} {text(row.kind)}: {ms} ms ({share}), {rate}\n{text(_nodes_text(row.nodes))}</title>"


def _label(x: float, y: float, label: str, anchor: str = "middle", turn: float = 0) -> str:
    place = f"translate({x:.1f} {y:.1f}) rotate({turn:.1f})"
    return f'<text transform="{place}" text-anchor="{anchor}">{text(label)}</text>'


def _chart(
    height: int,
    titles: tuple[str, str],
    across: Iterable[tuple[float, float]],
    up: Iterable[tuple[float, float]],
    marks: Iterable[str],
) -> str:
    """`across` and `up` are the ticks of the axes, each a position and a value."""
    floor = height - _BELOW
    parts = [_label((_LEFT + _RIGHT) / 2, height - 6, titles[0]), _label(13, floor / 2, titles[1], turn=-90)]
    for y, value in up:
        parts += [f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>', _label(_LEFT - 6, y + 4, f"{value:g}", "end")]
    for x, value in across:
        parts += [f'<path class="grid" d="M{x:.1f} {floor}v5"/>', _label(x, floor + 18, f"{value:g}")]
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{titles[1]} against {titles[0]}">'
    return f'<div class="wide">{opening}{"".join([*parts, *marks])}</svg></div>'


def _round_step(span: float, most_ticks: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / most_ticks))
    return next(power * factor for factor in (1, 2, 5, 10) if span <= power * factor * most_ticks)


def _time_chart(profile: "Profile", colours: Mapping[str, str]) -> str:
    height, count = 280, len(profile.kernels)
    longest = max(row.ms for row in profile.kernels) or 1.0
    step, floor, pitch = _round_step(longest, 5), height - _BELOW, (_RIGHT - _LEFT) / count
    steps = math.ceil(longest / step)
    scale, width = (floor - _TOP) / (steps * step), min(0.85 * pitch, 60)
    bars = (
        f'<rect x="{_LEFT + (place - 0.5) * pitch - width / 2:.2f}" y="{floor - row.ms * scale:.2f}" '
        f'width="{width:.2f}" height="{row.ms * scale:.2f}" fill="{colours.get(row.kind, COLOURS[-1])}">'
        f"{_tip(place, row)}</rect>"
        for place, row in enumerate(profile.kernels, 1)
    )
    every = max(1, round(_round_step(count, 12)))
    across = [(_LEFT + (place - 0.5) * pitch, place) for place in range(every, count + 1, every)]
    up = [(floor - n * step * scale, n * step) for n in range(steps + 1)]
    return _chart(height, ("kernel, in run order", "ms"), across, up, bars)


class _LogAxis:
    """Spans whole powers of ten."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self._first, self._last = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        self._start, self._decade = start, (end - start) / (self._last - self._first)
        self.lowest, self.highest = 10.0**self._first, 10.0**self._last
        self.ticks = [(self(10.0**power), 10.0**power) for power in range(self._first, self._last + 1)]

    def __call__(self, value: float) -> float:
        return self._start + (math.log10(value) - self._first) * self._decade


def _roofline(profile: "Profile", colours: Mapping[str, str]) -> str:
    height, peak, bandwidth = 400, profile.peak_gflops_per_second, profile.peak_gigabytes_per_second
    shown = [(place, row) for place, row in enumerate(profile.kernels, 1) if row.gflops_per_second and row.bytes]
    ridge = peak / bandwidth
    x = _LogAxis([ridge / 4, ridge * 4, *(row.flops / row.bytes for _, row in shown)], _LEFT, _RIGHT)
    y = _LogAxis([peak / 4, peak * 1.5, *(row.gflops_per_second for _, row in shown)], height - _BELOW, _TOP)
    foot = max(x.lowest, y.lowest / bandwidth)
    x0, y0, x1, y1 = x(foot), y(foot * bandwidth), x(ridge), y(peak)
    slope = math.degrees(math.atan2(y1 - y0, x1 - x0))
    marks = [
        f'<path class="roof" d="M{x0:.1f} {y0:.1f}L{x1:.1f} {y1:.1f}H{_RIGHT}"/>',
        _label((x0 + x1) / 2, (y0 + y1) / 2 - 9, f"memory, {bandwidth:.0f} GB/s", turn=slope),
        _label(_RIGHT, y1 - 7, f"arithmetic, {peak:.0f} GFLOP/s", "end"),
    ]
    longest = max((row.ms for _, row in shown), default=1)
    for place, row in sorted(shown, key=lambda entry: -entry[1].ms):  # Small circles go on top.
        centre = f'cx="{x(row.flops / row.bytes):.1f}" cy="{y(row.gflops_per_second):.1f}"'
        radius, colour = max(2.5, 11 * math.sqrt(row.ms / longest)), colours.get(row.kind, COLOURS[-1])
        marks.append(f'<circle {centre} r="{radius:.1f}" fill="{colour}">{_tip(place, row)}</circle>')
    return _chart(height, ("FLOPs per byte", "GFLOP/s"), x.ticks, y.ticks, marks)
