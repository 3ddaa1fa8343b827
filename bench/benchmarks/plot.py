"""Draws each rate as a share of its peer's: a bar for the median, and a line for the quartiles."""

import math
from html import escape

from benchmarks.result import Result

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 250, 60, 44, 38
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.note { font-size: 11px; fill: #59636e }
.page { fill: #fff } .bar { fill: #3b82c4 } .grid { stroke: #d8dee4 } .mark { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 } .page { fill: #0d1117 }
  .grid { stroke: #30363d } .mark { stroke: #e6edf3 }
}
"""
TITLE = "Sandgate's rate over its peer's: median and quartiles. Longer is better."


def draw(results: list[Result]) -> str:
    halves = max(3, math.ceil(2 * max(result.ratio_quartiles[1] for result in results)))
    bottom = TOP + ROW * len(results)

    def x(ratio: float) -> int:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * 2 * ratio / halves)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" role="img">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%"/>',
        _text(12, 24, TITLE, "start"),
    ]
    for half in range(halves + 1):
        kind = "mark" if half == 2 else "grid"
        parts.append(f'<path class="{kind}" d="M{x(half / 2)} {TOP}V{bottom}"/>')
        parts.append(_text(x(half / 2), bottom + 18, f"{half / 2:g}x", "middle", "note"))
    for number, result in enumerate(results):
        y, (low, high) = TOP + ROW * number + ROW // 2, map(x, result.ratio_quartiles)
        length = x(result.ratio) - LEFT
        parts += [
            _text(LEFT - 10, y - 2, result.work, "end"),
            _text(LEFT - 10, y + 12, result.peer, "end", "note"),
            f'<rect class="bar" x="{LEFT}" y="{y - 10}" width="{length}" height="20"/>',
            f'<path class="mark" d="M{low} {y - 4}v8m0 -4H{high}m0 -4v8" fill="none"/>',
            _text(WIDTH - 12, y + 4, f"{result.ratio:.2f}x", "end"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _text(x: int, y: int, text: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{kind}">{escape(text)}</text>'
