"""What the report shows of each run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.config.dotted import flatten
from paceline.errors import UserError
from paceline.metrics import STANDING_STILL, is_number
from paceline.tracking.report import tables
from paceline.tracking.report.ablation import Ablation, make_ablation
from paceline.tracking.report.charts import Chart, Curve, short
from paceline.tracking.report.evaluations import read_json, reading
from paceline.tracking.report.runs import COMPARISON, Run, read_runs
from paceline.tracking.report.settings import spell

PHASES = ("data", "forward", "backward", "optimizer", "graph")
SUCCESS = ("eval/pc_success", "eval/pc_success_low", "eval/pc_success_high")


def write_report(
    folders: Sequence[Path], output: Path, *, csv: Path | None = None, latex: Path | None = None
) -> None:
    """Write one page about runs and evaluations. It needs no network, and no other file."""
    files = [file.resolve() for file in (output, csv, latex) if file]
    if len(set(files)) < len(files):
        raise UserError("Two of --output, --csv and --latex name the same file. Give each its own.")
    everything = read_runs(folders)
    ablation = make_ablation(everything)
    _write(output, "--output", _page(everything, ablation, _comparisons(folders)))
    if csv:
        _write(csv, "--csv", tables.as_csv(ablation))
    if latex:
        _write(latex, "--latex", tables.as_latex(ablation))


def _write(file: Path, flag: str, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise UserError(f"Can't write {file}: {error.strerror}. Choose another {flag}.") from None


def _page(everything: Sequence[Run], ablation: Ablation, comparisons: list[dict[str, Any]]) -> str:
    import jinja2

    loaded = [run for run in everything if not run.is_evaluation]
    step_times = [(run, parts) for run in loaded if (parts := _step_time(run))]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(short=short, spell=spell)
    return templates.get_template("page.html").render(
        everything=everything,
        runs=loaded,
        ablation=ablation if len(everything) > 1 or not loaded else None,
        tables=tables,
        comparisons=comparisons,
        by_task=_by_task(everything),
        SUCCESS=SUCCESS,
        charts=_charts(loaded),
        actions=[(run, shown) for run in loaded if (shown := _actions(run))],
        step_times=step_times,
        longest_step=max((sum(parts.values()) for _, parts in step_times), default=0),
        phases=[phase for phase in (*PHASES, "other") if any(phase in parts for _, parts in step_times)],
        settings=_settings(loaded or everything),
    )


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


def _by_task(everything: Sequence[Run]) -> dict[str, Any] | None:
    """The runs that have scores, and the rows: each suite above its tasks, and then the whole."""
    scored = {
        run.name: run.rollouts.successes for run in everything if run.rollouts and run.rollouts.successes
    }
    keys = dict.fromkeys(key for successes in scored.values() for key in successes if key)
    suites, tasks = ([key for key in keys if len(key) == depth] for depth in (1, 2))
    runs = [run for run in everything if run.name in scored]
    if len(tasks) < 2:
        # The summary has a run's one score already.
        return {"runs": runs, "rows": [()]} if any(run.is_evaluation for run in runs) else None
    rows: list[tuple[str, ...]] = []
    for suite in suites:
        own = [task for task in tasks if task[:1] == suite]
        rows += [suite] * (1 < len(own) < len(tasks)) + own
    return {"runs": runs, "rows": [*rows, ()]}


def _comparisons(folders: Sequence[Path]) -> list[dict[str, Any]]:
    pairs = []
    for file in dict.fromkeys(folder / COMPARISON for folder in folders):
        if not file.is_file():
            continue
        with reading(file) as comparison:
            for pair in comparison["pairs"]:
                names = {name: str(pair[name]) for name in ("first", "second")}
                numbers = {
                    name: float("nan" if pair[name] is None else pair[name])
                    for name in ("difference", "p_adjusted")
                }
                winner = pair["better"] if pair["significant"] else None
                shared = {"metric": comparison["metric"], "episodes": int(comparison["n_episodes"])}
                pairs.append(names | numbers | shared | {"winner": winner})
    return pairs


def _settings(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    """Each setting's value in each run, apart by whether the runs differ in it."""
    configs = [flatten(run.config, known=("rename_map",)) for run in runs]
    table: dict[str, dict[str, list[str]]] = {"different": {}, "shared": {}}
    for name in dict.fromkeys(name for config in configs for name in config):
        values = [spell(config.get(name)) for config in configs]
        if len(set(values)) > 1:
            table["different"][name] = values
        elif values[0] != spell(None):
            table["shared"][name] = values[:1]
    return table
