"""`paceline check`: reads a whole dataset, reports each fault, and finds the bad demonstrations."""

import json
import logging
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.flags import parse, with_positional
from paceline.config.dataset import REPO_ID, DatasetConfig
from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.errors import UserError
from paceline.formatting import counted

if TYPE_CHECKING:
    from paceline.data.lerobot.check import Report

log = logging.getLogger(__name__)

_MOST_LISTED = 20
_USAGE = (
    "Usage: paceline check DATASET [--json] [--flag=value …]\n\nDATASET is a folder or a name on the Hub.\n"
)


@dataclass
class CheckConfig(Section, prefix=""):
    json: bool = False
    """Print the report as one JSON object."""
    quality: bool = True
    """Also look for bad demonstrations, and write a page that shows them."""
    output: str | None = None
    """The page; by default outputs/check/NAME.html."""
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in the dataset -> names that the policy uses."""
    tolerance_s: float = flag(1e-4, min=0)
    """How far a video frame's time may lie from its row's."""


def run(argv: list[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(_USAGE)
    config = parse(CheckConfig, with_positional(CheckConfig, argv, _as_flag))
    if not (config.dataset.root or config.dataset.repo_id or config.dataset.sources):
        raise UserError(
            "No dataset is given. Use `paceline check DATASET`, with a folder or a name on the Hub."
        )
    if config.output is not None:
        roots = [Path(source.root).expanduser() for source in config.dataset.each_source() if source.root]
        _check_output(config, roots)  # before the long read

    from paceline.data.lerobot.check import check_dataset
    from paceline.tracking.console import progress_bar

    report = check_dataset(
        config.dataset,
        rename_map=config.rename_map,
        tolerance_s=config.tolerance_s,
        quality=config.quality,
        progress=lambda total, label: progress_bar(0, total, not config.json, unit=label),
    )
    page = _write_page(config, report) if report.reviews else None
    content = report.as_json() | {"page": page}
    print(json.dumps(content, indent=2) if config.json else "\n".join(_lines(report, content)))
    if not report.trainable:
        raise UserError("" if config.json else "This can't be trained on as it is.")


def _check_output(config: CheckConfig, roots: list[Path]) -> None:
    path = Path(config.output or "").expanduser()
    if not config.quality:
        raise UserError("--output names the page, which --quality=false doesn't write. Leave one out.")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--output={config.output} is no name for a page. Give a file that ends in .html.")
    if _lies_in(path, roots):
        raise UserError(
            f"--output={config.output} is in the dataset, which is never written to. Choose another."
        )


def _lies_in(path: Path, roots: list[Path]) -> bool:
    return any(path.resolve().is_relative_to(root.resolve()) for root in roots)


def _write_page(config: CheckConfig, report: "Report") -> str | None:
    """A page that can't be written mustn't cost the findings, or change the exit code."""
    from paceline.data.quality.page import render
    from paceline.data.quality.review import train_flags

    source = config.dataset.each_source()[0]
    name = f"{Path(source.repo_id or report.roots[0].resolve()).name}.html"
    path = Path(config.output or Path("outputs", "check", name)).expanduser()
    try:
        if _lies_in(path, report.roots):
            path = Path(tempfile.mkdtemp(prefix="paceline-check-"), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        report.train_flags = train_flags(config.dataset, report.reviews, path.absolute())
        path.write_text(render(report.reviews, report.findings, report.train_flags), encoding="utf-8")
    except OSError as error:
        log.warning("Can't write %s: %s. Choose another --output.", path, error.strerror)
        return None
    return str(path.absolute())


def _as_flag(dataset: str) -> str:
    on_hub = "/" in dataset and re.fullmatch(REPO_ID, dataset) and not Path(dataset).exists()
    return f"--dataset.{'repo_id' if on_hub else 'root'}={dataset}"


def _lines(report: "Report", content: dict[str, Any]) -> list[str]:
    lines = []
    for dataset in report.datasets:
        episodes = counted(dataset["episodes"], "episode")
        lines.append("{name}: {version}, {0}, {frames:,} frames at {fps:g} fps".format(episodes, **dataset))
        lines += [f"  {key} {shape}" for key, shape in dataset["features"].items()]
    lines += _advice(content["advice"], is_mixed=len(report.datasets) > 1)
    if content["train_flags"] and content["advice"]:
        lines += ["To act on the advice, add to `paceline train`:", "  " + " ".join(content["train_flags"])]
    if content["page"]:
        lines.append(f"The episodes, worst first: {Path(content['page']).as_uri()}")
    for finding in report.findings:
        where = f"{finding['dataset']}: " if len(report.datasets) > 1 and finding["dataset"] else ""
        lines.append(f"{finding['severity']}: {where}{finding['message']} {finding['remedy']}".rstrip())
    lines += [f"To leave out every faulty episode: {flag}" for flag in report.exclude_flags]
    return [*lines, "It can be trained on."] if report.trainable else lines


def _advice(advice: list[dict[str, Any]], is_mixed: bool) -> list[str]:
    lines, episodes = [], defaultdict(set)
    for each in advice:
        where = f"{each['dataset']}: " * is_mixed
        if each["episode"] is not None:
            where += "episode {episode}, {from_s:.1f} to {to_s:.1f} s: ".format_map(each)
            episodes[each["kind"].replace("_", " ")].add((each["dataset"], each["episode"]))
        lines.append(f"advice: {where}{each['kind'].replace('_', ' ')}. {each['message']}")
    if len(lines) > _MOST_LISTED:
        counts = ", ".join(f"{kind} in {len(found):,}" for kind, found in episodes.items())
        lines[_MOST_LISTED:] = [f"{len(lines) - _MOST_LISTED:,} more are on the page. By episodes: {counts}."]
    return lines
