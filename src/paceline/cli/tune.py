"""`paceline tune`: measures the ways to run a training on this machine, and tests the installation."""

import contextlib
import json
import os
import pickle
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from paceline.cli.flags import parse, parse_train, read_flags
from paceline.cli.output import parsing
from paceline.compat.settings import hydra
from paceline.config.fields.properties import flag
from paceline.config.fields.schema import own_settings
from paceline.config.fields.section import Section
from paceline.config.train import TrainConfig
from paceline.errors import PacelineError
from paceline.launch.output_folder import quiet_torch
from paceline.launch.supervisor import run_on_ranks

_SECRET_WORD = (
    r"(?<![a-z])(?:token|secret|passw(?:or)?d|credentials?|authorization|(?:api|access|private)[_-]?key)"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?![a-z])", re.IGNORECASE)
_SECRET = re.compile(
    rf"""{_SECRET_WORD}(?:[_-]\w+)?["']?\s*[:=]\s*\S+|(?<=://)[^/\s@]+(?=@)|(?<=\?)\w+=\S+|\bhf_[a-z0-9]{{20,}}""",
    re.IGNORECASE,
)


@dataclass
class TuneFlags(Section, prefix=""):
    """Usage: paceline tune [--json] [--minutes=8] [the flags of paceline train]"""

    json: bool = False
    """Print the report as one JSON object, for a script or a bug report."""
    minutes: float = flag(8.0, min=0.1)
    """The time for the trials. Variants that it leaves no room for are listed as not tried."""


def run(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        parse(TuneFlags, ["--help"])
    with parsing():
        typed = read_flags(hydra.modernize("train", argv))
    words = {name: f"--{name}={value}" for name, value in typed.items()}
    own = parse(TuneFlags, [words.pop(name) for name in own_settings(TuneFlags) if name in words])
    with _stdout_to_stderr():
        report = _tune(parse_train(list(words.values())), own.minutes)
    if report is None:  # on another rank than the first
        return
    report = _finished(report, words)
    print(json.dumps(report, indent=2) if own.json else "\n".join(_lines(report)))
    if report["best"] is None or any(
        each["status"] not in ("ok", "skipped") for each in report["checks"].values()
    ):
        raise PacelineError("")


def _tune(config: TrainConfig, minutes: float) -> dict[str, Any] | None:
    quiet_torch()
    with tempfile.TemporaryDirectory(prefix="paceline-tune-") as scratch:
        report = Path(scratch, "report")
        run_on_ranks(partial(_tune_rank, config, minutes, Path(scratch, "work"), report), config.nproc)
        return pickle.loads(report.read_bytes()) if report.exists() else None


def _tune_rank(*arguments: Any) -> None:
    from paceline.training.tune.tuning import tune_rank  # the launcher's process imports no torch

    tune_rank(*arguments)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also that of the ranks, and of any library."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _finished(report: dict[str, Any], words: dict[str, str]) -> dict[str, Any]:
    """With the whole command line, and without anything that must not be posted."""
    changes = report.pop("changes")
    words = {name: word for name, word in words.items() if name not in (*changes, "dry_run")}
    words |= {name: f"--{name}={str(value).lower()}" for name, value in changes.items()}
    private = [
        name for name, word in words.items() if _SECRET_NAME.search(name) or _without_secrets(word) != word
    ]
    report["notes"] += [f"--{name} may hold a secret, so it is left out. Add it again." for name in private]
    report["flags"] = shlex.join(word for name, word in words.items() if name not in private)
    for entry in (*report["variants"], *report["checks"].values()):
        entry["detail"] = _without_secrets(entry["detail"])
    return report


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and (_SECRET_NAME.search(name) or name.endswith("_KEY")):
            text = text.replace(value, "***")
    return _SECRET.sub("***", text)


def _lines(report: dict[str, Any]) -> list[str]:
    machine, run, rows = report["machine"], report["run"], {}
    if machine:
        rows["machine"] = f"{machine['ranks']} × {machine['device']}, torch {machine['torch']}"
        rows["run"] = f"{run['policy']}, {run['layout']}, batch {run['batch']}"
    for name, check in report["checks"].items():
        rows[name.replace("_", " ")] = ": ".join(filter(None, check.values()))
    if batch := report["largest_batch"]:
        how = "tried" if batch["tried"] else "estimated"
        rows["largest batch"] = f"{batch['size']:,} per rank ({how}, for {batch['variant']})"
    if report["best"]:
        rows["best"] = report["best"]
        expected = timedelta(seconds=round(report["expected_s"]))
        rows["expected time"] = f"{expected} for {run['steps']:,} steps, without evaluation and saves"
    lines = [
        *_table(report["variants"]),
        *(f"{name:<17}{text}" for name, text in rows.items()),
        *report["notes"],
    ]
    return [*lines, "", "Train with:", f"  paceline train {report['flags']}"] if report["best"] else lines


def _table(variants: list[dict[str, Any]]) -> list[str]:
    if not variants:
        return []
    width = max(len(row["name"]) for row in variants)
    lines = [f"{'variant':<{width}}  samples/s  peak memory  data wait  warm-up  gradients"]
    for row in variants:
        figures = ": ".join(filter(None, (row["status"], row["detail"])))
        if row["status"] == "ok":
            figures = (
                "{samples_per_s:>9,.1f}  {peak_memory_gb:>8.2f} GB  {data_wait:>9.0%}  {warm_up_s:>5.0f} s  "
                "{gradient_difference:>9.3%}"
            ).format(**row)
        lines.append(f"{row['name']:<{width}}  {figures}")
    return [*lines, ""]
