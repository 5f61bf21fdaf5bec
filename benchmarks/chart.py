"""Draws docs/speed.svg from the first table of docs/performance.md.

python -m benchmarks.chart
"""

import math
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, LEFT, ROW, TOP = 760, 290, 26, 34
TICKS = (1, 2, 5, 10, 20, 50, 100, 200, 500)


def ratios(page: str) -> dict[str, float]:
    table = page[page.index("| Work |") :].partition("\n\n")[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: float(row[header.index("Ratio")].strip("*×")) for row in rows}


def draw(bars: dict[str, float]) -> str:
    def x(ratio: float) -> int:
        return round(LEFT + (WIDTH - LEFT - 30) * math.log(ratio, TICKS[-1]))

    bottom = TOP + ROW * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Times as fast as LeRobot, on two CPU cores (log scale)</text>',
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle" fill="#666">{tick}×</text>')
    for index, (name, ratio) in enumerate(bars.items()):
        middle, end = TOP + ROW * index + ROW // 2, x(ratio)
        parts.append(f'<text x="{LEFT - 8}" y="{middle + 4}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<path d="M{LEFT} {middle}H{end}" stroke="#0072b2" stroke-width="16"/>')
        parts.append(f'<text x="{max(end, LEFT) + 5}" y="{middle + 4}">{ratio:g}×</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(ratios((DOCS / "performance.md").read_text())))
