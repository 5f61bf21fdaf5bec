"""The geometry of line charts. The template turns it into SVG, so the page needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

MAX_POINTS = 400
# Up to this many points are marked one by one: a curve of scores has few, and each matters.
MAX_MARKERS = 30
LEFT, RIGHT, TOP, BOTTOM = 46, 14, 8, 22


@dataclass(frozen=True)
class Curve:
    label: str
    color: str
    points: Sequence[tuple[float, ...]]
    """(x, y), or (x, y, low, high) with an interval."""
    dashed: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def place(self, value: float) -> float:
        scale = math.log10 if self.log else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if len(powers) <= 4 else (1,)
            values = [factor * 10.0**power for power in powers[:: 1 + len(powers) // 8] for factor in factors]
        else:
            rough = (self.high - self.low) / 5
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
            values = [gap * i for i in range(math.floor(self.low / gap), math.ceil(self.high / gap) + 1)]
        return [(self.place(value), short(value, 6)) for value in values if self.low <= value <= self.high]


@dataclass
class Chart:
    title: str
    curves: list[Curve]
    note: str = ""
    log: bool = False
    y_range: tuple[float, ...] = ()
    """Values that the y-axis must reach."""
    size: tuple[int, int] = (290, 200)
    x: Axis = field(init=False)
    y: Axis = field(init=False)

    def __post_init__(self) -> None:
        self.curves = [Curve(c.label, c.color, _thinned(c.points), c.dashed) for c in self.curves if c.points]
        xs = [point[0] for curve in self.curves for point in curve.points]
        ys = [y for curve in self.curves for point in curve.points for y in point[1:]] + list(self.y_range)
        self.log = self.log and bool(ys) and 0 < 10 * min(ys) < max(ys)
        self.x = Axis(0, max([1, *xs]), LEFT, self.size[0] - RIGHT)
        self.y = Axis(*_span(ys), self.size[1] - BOTTOM, TOP, self.log)

    def path(self, curve: Curve) -> str:
        return " ".join(f"{self.x.place(x)},{self.y.place(y)}" for x, y, *_ in curve.points)

    def markers(self, curve: Curve) -> Sequence[tuple[float, ...]]:
        has_intervals = len(curve.points[0]) > 2
        return curve.points if has_intervals or len(curve.points) <= MAX_MARKERS else ()


def short(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "–"
    value = float(f"{value:.{digits}g}")
    for suffix, size in (("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.{digits}g}"


def _span(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(values, default=0), max(values, default=1)
    if math.isclose(low, high, rel_tol=1e-4):
        return low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    return low, high


def _thinned(points: Sequence[tuple[float, ...]]) -> Sequence[tuple[float, ...]]:
    """Means of neighbours, so that a run of any length makes a small page."""
    width = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + width] for start in range(0, len(points), width))
    return [tuple(map(fmean, zip(*group, strict=True))) for group in groups]
