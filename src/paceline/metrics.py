"""metrics.jsonl: one object for each logged step."""

import codecs
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.config.text import Malformed, load_json

METRICS = "metrics.jsonl"
STANDING_STILL = "val/action_error_still"

Row = dict[str, Any]


def append_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    # JSON has no NaN.
    line = json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()})
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def read_metrics(run: Path) -> tuple[list[Row], list[int]]:
    """The logged steps, and the numbers of the lines that are damaged."""
    rows, damaged = [], []
    lines = (run / METRICS).read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    for number, line in enumerate(lines, 1):
        try:
            row = load_json(line, METRICS)
        except Malformed:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip():
            damaged.append(number)
    return rows, damaged


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
