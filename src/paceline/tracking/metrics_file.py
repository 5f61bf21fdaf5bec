"""metrics.jsonl: one object for each logged step."""

import json
import math
from collections.abc import Mapping
from pathlib import Path


def append_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    # JSON has no NaN.
    line = json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()})
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
