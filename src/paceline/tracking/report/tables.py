"""An ablation's table as text: for the page, as CSV and as LaTeX. Users' text stays text in each."""

import csv
import io
import math
import re
from itertools import groupby
from typing import Any

from paceline.tracking.report.ablation import SUCCESS, Ablation, Column, Group
from paceline.tracking.report.settings import spell

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"}
# In braces, or they would be options of the line break before them.
_LATEX |= {character: f"{{{character}}}" for character in "[]*"}
_LATEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "±": r"$\pm$"}


def score_text(group: Group, column: Column) -> str:
    """Mean ± spread, and the number of runs if some lack the score."""
    score = group.score(column)
    if score.mean is None:
        return "–"
    is_percent = column.metric.startswith(SUCCESS)
    decimals = 1 if is_percent else max(0, 2 - math.floor(math.log10(abs(score.mean) or 1)))
    text = " ± ".join(f"{value:.{decimals}f}" for value in (score.mean, score.spread) if value is not None)
    return text if len(score.values) == len(group.runs) else f"{text} (n={len(score.values)})"


def steps_text(group: Group) -> str:
    return "–".join(f"{step:,}" for step in dict.fromkeys(group.steps[:1] + group.steps[-1:])) or "–"


def kind_text(group: Group) -> str:
    return "eval" if group.runs[0].is_evaluation else "train"


def headings(table: Ablation) -> list[tuple[str, int]]:
    """Each metric's title, and the number of its columns."""
    return [(title, len([*own])) for title, own in groupby(column.title for column in table.main_columns)]


def as_csv(table: Ablation) -> str:
    """Unrounded, and with a column for each task too."""
    parts = ("mean", "std", "n")
    rows: list[list[Any]] = [["runs", "command", "seeds", "n", "last_step", *table.settings]]
    rows[0] += [f"{column.metric} {column.when} {part}" for column in table.columns for part in parts]
    for group in table.groups:
        names, seeds = "; ".join(run.name for run in group.runs), "; ".join(map(spell, group.seeds))
        rows.append([names, kind_text(group), seeds, len(group.runs), min(group.steps, default=None)])
        rows[-1] += [group.settings.get(name) for name in table.settings]
        for score in map(group.score, table.columns):
            rows[-1] += [score.mean, score.spread, len(score.values)]
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerows([map(_csv_cell, row) for row in rows])
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    # A spreadsheet would run it as a formula.
    return f"'{text}" if (text := spell(value)).lstrip().startswith(("=", "+", "-", "@")) else text


def as_latex(table: Ablation) -> str:
    """A tabular for the package booktabs. Rows are named by their settings, or by their runs if none differs."""
    labels = [*["Command"] * table.mixes_kinds, *(table.settings or ["Runs"]), "n"]
    columns = table.main_columns
    titles = [rf"\multicolumn{{{count}}}{{c}}{{{_latex(title)}}}" for title, count in headings(table)]
    lines = [
        r"% Needs \usepackage{booktabs}. Scores are the mean and the standard deviation over n runs."
        + " Best is chosen on the episodes that measure it, and so is too high."
        * any(c.when == "best" for c in columns),
        rf"\begin{{tabular}}{{{'l' * (len(labels) - 1)}{'r' * (1 + len(columns))}}}",
        r"\toprule",
        " & ".join([*[""] * len(labels), *titles]) + r" \\",
        _latex_row([*labels, *(column.when for column in columns)]),
        r"\midrule",
    ]
    for group in table.groups:
        values = [spell(group.settings.get(name)) for name in table.settings]
        values = values or [", ".join(run.name for run in group.runs)]
        scores = [score_text(group, column) for column in columns]
        kind = [kind_text(group)] * table.mixes_kinds
        lines.append(_latex_row([*kind, *values, str(len(group.runs)), *scores]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"


def _latex(text: str) -> str:
    escaped = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).translate(str.maketrans(_LATEX))
    # The braces keep TeX from joining two characters into a dash or a quotation mark.
    return re.sub(r"([-,'`])(?=\1)|[!?](?=`)", r"\g<0>{}", escaped).replace("–", "--")
