"""`paceline report`: one HTML page that compares runs."""

import argparse
from pathlib import Path

from paceline.tracking.report.page import write_report


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("paceline report", description="Compare runs on one offline HTML page.")
    parser.add_argument("runs", nargs="+", type=_path, metavar="RUN", help="the --output_dir of a run")
    parser.add_argument(
        "--output",
        type=_path,
        help="the page; by default report.html, in the run if there is one, or else here",
    )
    flags = parser.parse_intermixed_args(argv)
    output = flags.output or (flags.runs[0] if len(flags.runs) == 1 else Path()) / "report.html"
    write_report(flags.runs, output)
    print(f"Wrote {output.absolute().as_uri()}")
