"""`paceline check`: reads a whole dataset and reports each fault."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.cli.flags import parse
from paceline.config.dataset import REPO_ID, DatasetConfig
from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.errors import UserError
from paceline.formatting import counted

if TYPE_CHECKING:
    from paceline.data.lerobot.check import Report

_USAGE = (
    "Usage: paceline check DATASET [--json] [--flag=value …]\n\nDATASET is a folder or a name on the Hub.\n"
)


@dataclass
class CheckConfig(Section, prefix=""):
    json: bool = False
    """Print the report as one JSON object."""
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in the dataset -> names that the policy uses."""
    tolerance_s: float = flag(1e-4, min=0)
    """How far a video frame's time may lie from its row's."""


def run(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(_USAGE)
    config = parse(CheckConfig, _as_flags(argv))
    if not (config.dataset.root or config.dataset.repo_id or config.dataset.sources):
        raise UserError(
            "No dataset is given. Use `paceline check DATASET`, with a folder or a name on the Hub."
        )

    from paceline.data.lerobot.check import check_dataset
    from paceline.tracking.console import progress_bar

    report = check_dataset(
        config.dataset,
        rename_map=config.rename_map,
        tolerance_s=config.tolerance_s,
        progress=lambda total, label: progress_bar(0, total, not config.json, unit=label),
    )
    print(json.dumps(asdict(report), indent=2) if config.json else "\n".join(_lines(report)))
    if not report.trainable:
        raise UserError("" if config.json else "This can't be trained on as it is.")


def _as_flags(argv: list[str]) -> list[str]:
    """The one word that is neither a flag nor a flag's value names the dataset."""
    words = ["--json=true" if word == "--json" else word for word in argv]
    for place, word in enumerate(words):
        is_value = place > 0 and words[place - 1].startswith("-") and "=" not in words[place - 1]
        if not word.startswith("-") and not is_value:
            on_hub = "/" in word and re.fullmatch(REPO_ID, word) and not Path(word).exists()
            words[place] = f"--dataset.{'repo_id' if on_hub else 'root'}={word}"
            break
    return words


def _lines(report: "Report") -> list[str]:
    lines = []
    for dataset in report.datasets:
        episodes = counted(dataset["episodes"], "episode")
        lines.append("{name}: {version}, {0}, {frames:,} frames at {fps:g} fps".format(episodes, **dataset))
        lines += [f"  {key} {shape}" for key, shape in dataset["features"].items()]
    for finding in report.findings:
        where = f"{finding['dataset']}: " if len(report.datasets) > 1 and finding["dataset"] else ""
        lines.append(f"{finding['severity']}: {where}{finding['message']} {finding['remedy']}".rstrip())
    lines += [f"To leave out every faulty episode: {flag}" for flag in report.exclude_flags]
    return [*lines, "It can be trained on."] if report.trainable else lines
