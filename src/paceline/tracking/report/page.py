"""What the report shows of each run."""

import base64
import json
import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from paceline.config.dotted import flatten
from paceline.errors import UserError
from paceline.metrics import STANDING_STILL, is_number
from paceline.tracking.report.charts import Chart, Curve, short
from paceline.tracking.report.runs import Run, read_json, read_runs

logger = logging.getLogger(__name__)

PHASES = ("data", "forward", "backward", "optimizer", "graph")
SUCCESS = ("eval/pc_success", "eval/pc_success_low", "eval/pc_success_high")
VIDEOS_PER_RUN = 4
VIDEO_BYTES_PER_RUN = 20_000_000


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write one page about the run folders `runs`. It needs no network, and no other file."""
    import jinja2

    loaded = read_runs(runs)
    step_times = [(run, parts) for run in loaded if (parts := _step_time(run))]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["short"] = short
    page = templates.get_template("page.html").render(
        runs=loaded,
        SUCCESS=SUCCESS,
        charts=_charts(loaded),
        actions=[(run, shown) for run in loaded if (shown := _actions(run))],
        rollouts=[(run, shown) for run in loaded if (shown := _rollouts(run))],
        step_times=step_times,
        longest_step=max((sum(parts.values()) for _, parts in step_times), default=0),
        phases=[phase for phase in (*PHASES, "other") if any(phase in parts for _, parts in step_times)],
        settings=_settings(loaded),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Can't write {output}: {error.strerror}. Choose another --output.") from None


def _charts(runs: Sequence[Run]) -> list[Chart]:
    def curves(*keys: str, dashed: bool = False) -> list[Curve]:
        return [Curve(run.name, run.color, run.series(*keys), dashed) for run in runs]

    held_out = curves("val/loss", dashed=True)
    note = "dashed: held-out episodes" if any(curve.points for curve in held_out) else ""
    still, errors, unscaled = curves(STANDING_STILL, dashed=True), [], []
    for run in runs:
        # A row without the baseline is from before the error was scaled.
        scaled = {step for step, _ in run.series(STANDING_STILL)}
        points = run.series("val/action_error")
        errors.append(Curve(run.name, run.color, [point for point in points if point[0] in scaled]))
        unscaled.append(Curve(run.name, run.color, [point for point in points if point[0] not in scaled]))
    charts = [
        Chart("Loss", curves("loss") + held_out, note, log=True),
        Chart("Success, %", curves(*SUCCESS), "with 95% intervals", y_range=(0, 100)),
        Chart("Best reward of an episode", curves("eval/avg_max_reward"), "mean", y_range=(0,)),
        Chart("Action error", errors + still, "in standard deviations; dashed: standing still", y_range=(0,)),
        Chart("Action error, in the robot's units", unscaled, "held-out episodes", y_range=(0,)),
        Chart("Learning rate", curves("lr"), y_range=(0,)),
        Chart("Gradient norm", curves("grad_norm"), log=True),
        Chart("Samples per second", curves("samples_per_s"), y_range=(0,)),
    ]
    return [chart for chart in charts if chart.curves]


def _step_time(run: Run) -> dict[str, float]:
    """Seconds in each phase of the step of median length."""
    timed = [row for row in run.rows if is_number(row.get("step_s")) and is_number(row.get("time/data_s"))]
    if not timed:
        return {}
    row = sorted(timed, key=lambda row: row["step_s"])[(len(timed) - 1) // 2]
    parts = {phase: row[key] for phase in PHASES if is_number(row.get(key := f"time/{phase}_s"))}
    return parts | {"other": max(0.0, row["step_s"] - sum(parts.values()))}


def _actions(run: Run) -> dict[str, Any] | None:
    """A chart for each joint, with the latest validation's examples side by side."""
    if (newest := run.newest("validation/step_*.json")) is None:
        return None
    validation = read_json(newest[1])
    charts = []
    for column, joint in enumerate(validation["joints"]):
        curves, start = [], 0
        for example in validation["examples"]:
            for kind, shade in (("demonstrated", "#8a8f98"), ("predicted", run.color)):
                points = [(start + t, action[column]) for t, action in enumerate(example[kind])]
                curves.append(Curve(kind, shade, [point for point in points if is_number(point[1])]))
            start += len(example["predicted"]) + 1
        note = f"mean error {short(validation['action_error'].get(joint))}"
        if still := validation.get("action_error_still"):
            note += f", standing still {short(still.get(joint))}"
        charts.append(Chart(joint, curves, note, size=(290, 130)))
    tasks = dict.fromkeys(example["task"] for example in validation["examples"] if example["task"])
    return {"step": newest[0], "charts": charts, "tasks": list(tasks)}


def _rollouts(run: Run) -> dict[str, Any] | None:
    if (newest := run.newest("eval/step_*/eval_info.json")) is None:
        return None
    step, file = newest
    tasks = read_json(file)["per_task"]
    videos: list[dict[str, Any]] = []
    room = VIDEO_BYTES_PER_RUN
    # Each task's first video comes before any task's second.
    for index, task in product(range(len(tasks[0]["metrics"]["successes"])), tasks):
        episodes = task["metrics"]
        folder = f"{task['task_group']}_{task['task_id']}" if len(tasks) > 1 else ""
        path = file.parent / "videos" / folder / f"eval_episode_{index}.mp4"
        if len(videos) == VIDEOS_PER_RUN or not path.is_file():
            continue
        if (room := room - path.stat().st_size) < 0:
            logger.warning("%s and the videos after it are left out, to keep the page small.", path)
            break
        details = {name: episodes[f"{name}s"][index] for name in ("seed", "prompt")}
        success = episodes["successes"][index]
        videos.append({"data": base64.b64encode(path.read_bytes()).decode(), "success": success, **details})
    return {"step": step, "videos": videos} if videos else None


def _settings(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    """Each setting's value in each run, apart by whether the runs differ in it."""
    configs = [flatten(run.config, known=("rename_map",)) for run in runs]
    table: dict[str, dict[str, list[str]]] = {"different": {}, "shared": {}}
    for name in dict.fromkeys(name for config in configs for name in config):
        values = [_spell(config.get(name)) for config in configs]
        if len(set(values)) > 1:
            table["different"][name] = values
        elif values[0] != _spell(None):
            table["shared"][name] = values[:1]
    return table


def _spell(value: Any) -> str:
    if value is None:
        return "–"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
