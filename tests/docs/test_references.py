"""What the manual points at exists: pages, headings, files, make targets and flags."""

import re
import subprocess
from pathlib import Path

import pytest

from benchmarks import chart

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"(?:`|^)make ([a-z][\w-]*)", page.read_text(), re.MULTILINE))
    result = subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@each_page
def test_dotted_flags_are_in_the_reference(page):
    reference = (ROOT / "docs/flags.md").read_text()
    # A user's own policy, or one of LeRobot's, brings flags of its own.
    sections = "dataset|optimizer|scheduler|ema|accelerator|parallelism|profiler|eval|env|validation|slurm|peft|wandb"
    flags = set(re.findall(rf"--(?:{sections})(?:\.\w+)+", page.read_text()))
    assert [flag for flag in flags if flag not in reference] == []


def test_the_chart_shows_the_table():
    figures = chart.ratios((ROOT / "docs/performance.md").read_text())
    assert (ROOT / "docs/speed.svg").read_text() == chart.draw(figures), "run python -m benchmarks.chart"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
