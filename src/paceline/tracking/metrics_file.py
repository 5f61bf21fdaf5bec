"""metrics.jsonl: one object for each logged step."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def append_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    # JSON has no NaN.
    line = json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()})
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def rewind_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Cut off what follows `step`, and any line that a kill has torn. Returns the objects that remain."""
    if not path.exists():
        return []
    kept, size = [], 0
    for line in path.read_bytes().splitlines(keepends=True):
        try:
            metrics = json.loads(line)
        except ValueError:
            break
        if metrics["step"] > step or not line.endswith(b"\n"):
            break
        kept.append(metrics)
        size += len(line)
    if size < path.stat().st_size:
        os.truncate(path, size)
    return kept
