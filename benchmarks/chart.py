"""A bar chart of speed ratios, as SVG."""

from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

LEFT, WIDTH, ROW, TOP = 150, 420, 26, 34


def ratio_chart(ratios: Mapping[str, float], title: str, notes: Sequence[str] = ()) -> str:
    scale, bottom = WIDTH / max([1.0, *ratios.values()]), TOP + ROW * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">{title}</text>',
    ]
    for place, (name, ratio) in enumerate(ratios.items()):
        y = TOP + ROW * place
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.0f}" height="20" fill="#3b6fb6"/>',
            f'<text x="{LEFT + ratio * scale + 6:.0f}" y="{y + 15}">{ratio:.2f}x</text>',
        ]
    level = round(LEFT + scale)
    parts += [
        f'<path d="M{level} {TOP - 4}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 14}" text-anchor="middle">the faster peer</text>',
    ]
    parts += [f'<text x="10" y="{bottom + 34 + 18 * n}">{escape(note)}</text>' for n, note in enumerate(notes)]
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 24 + 18 * len(notes)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
