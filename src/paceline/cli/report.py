"""`paceline report`: one HTML page that compares runs and evaluations, and its table as CSV and LaTeX."""

import argparse
from pathlib import Path

from paceline.tracking.report.page import write_report


def _path(text: str) -> Path:
    return Path(text).expanduser()


def run(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "paceline report", description="Compare runs and evaluations on one offline HTML page."
    )
    parser.add_argument(
        "runs", nargs="+", type=_path, metavar="FOLDER", help="the --output_dir of a `train` or an `eval`"
    )
    parser.add_argument(
        "--output",
        type=_path,
        help="the page; by default report.html, in the folder if there is one, or else here",
    )
    parser.add_argument("--csv", type=_path, help="also write the table of scores to this CSV file")
    parser.add_argument("--latex", type=_path, help="also write it to this file, as a LaTeX tabular")
    flags = parser.parse_intermixed_args(argv)
    output = flags.output or (flags.runs[0] if len(flags.runs) == 1 else Path()) / "report.html"
    write_report(flags.runs, output, csv=flags.csv, latex=flags.latex)
    for file in filter(None, (output, flags.csv, flags.latex)):
        print(f"Wrote {file.absolute().as_uri()}")
