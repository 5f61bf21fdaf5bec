"""scores.json: the scores that choose a run's best checkpoint, and how they were measured. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.config.text import Malformed, read_json
from paceline.metrics import STANDING_STILL, Row, is_number, read_metrics

SCOREBOARD = "scores.json"
DEFAULT_METRICS = ("eval/pc_success", "val/action_error", "val/loss")
_BESIDE_A_SCORE = ("step", "eval/avg_max_reward", "eval/avg_sum_reward", STANDING_STILL)


@dataclass
class Scoreboard:
    metric: str
    measure: dict[str, Any] = field(default_factory=dict)
    """What the scores were measured on. Only those of one measure can be compared."""
    since: int = 0
    """The step at which this measure came in. Patience counts the scores after it."""
    kept: list[int] = field(default_factory=list)
    """Steps that were best by an earlier measure, and so are never pruned."""
    rows: list[Row] = field(default_factory=list)

    @property
    def best(self) -> Row | None:
        """The earliest of equals."""
        return max((row for row in self.rows if row[self.metric] is not None), key=self.merit, default=None)

    def exhausts(self, patience: int) -> bool:
        start = max(self.since, self.best["step"] if self.best else 0)
        return 0 < patience <= sum(row["step"] > start for row in self.rows)

    def add(self, metrics: Mapping[str, Any]) -> bool:
        """Enter a step's score, in place of any that it had. True if it is the best."""
        given = {name: metrics[name] for name in (*_BESIDE_A_SCORE, self.metric) if name in metrics}
        row = {name: value if is_number(value) else None for name, value in given.items()}
        others = [other for other in self.rows if other["step"] != row["step"]]
        self.rows = sorted([*others, row], key=lambda each: each["step"])
        return self.best is row

    def merit(self, row: Row) -> tuple[float, float]:
        score = row[self.metric]
        if not self.metric.startswith("eval/"):
            return -score, 0
        # Success often ties: at 0% early on, and for ever in a simulator that only gives rewards.
        return score, row.get("eval/avg_max_reward" if score else "eval/avg_sum_reward") or 0


def read_scoreboard(run: Path) -> Scoreboard | None:
    """None if it is missing or damaged, or the run is older than the file."""
    try:
        stored = Scoreboard(**read_json(run / SCOREBOARD))
        board = Scoreboard(stored.metric, stored.measure, int(stored.since), list(map(int, stored.kept)))
        board.rows = [{**row, "step": int(row["step"])} for row in stored.rows]
        _ = board.best  # which a row without a score would break
    except (Malformed, ValueError, TypeError, KeyError):
        return None
    return board


def logged_scoreboard(run: Path) -> Scoreboard | None:
    """What metrics.jsonl tells of a run without scores.json. None unless it can be read whole."""
    try:
        logged, damaged = read_metrics(run)
        asked = read_json(run / "config.json")["validation"]["best_metric"]
    except (OSError, Malformed, TypeError, KeyError):
        return None
    if damaged or not logged:
        return None
    names = {name for row in logged for name in row}
    board = Scoreboard(asked or next((name for name in DEFAULT_METRICS if name in names), ""))
    for row in logged:
        if board.metric in row and (run / "checkpoints" / f"{row['step']:06d}").is_dir():
            board.add(row)
    return board
