import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.cli import report
from paceline.errors import UserError
from paceline.tracking.report.charts import MAX_POINTS, Chart, Curve, short
from paceline.tracking.report.page import write_report
from tests.browser import in_chromium
from tests.tracking.runs import add_rollouts, add_validation, make_run, write_rollouts

MARKUP = """<img src=x onerror="alert(1)"> & 'é' {{ 7*7 }}"""
TIMES = {
    "step_s": 0.1,
    "time/data_s": 0.01,
    "time/forward_s": 0.02,
    "time/backward_s": 0.04,
    "time/optimizer_s": 0.025,
}
SCORES = {"eval/pc_success": 40.0, "eval/pc_success_low": 27.6, "eval/pc_success_high": 53.8}

# The report allows no script, so a page around it does the looking.
PROBE = """<iframe src="report.html" width="1000" height="800"></iframe><pre id="found"></pre>
<script>onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  found.textContent = JSON.stringify({
    title: page.title,
    text: page.body.innerText,
    foreign: all("img, script, link, iframe").length,
    summary: all("#summary tbody tr").map((row) => [...row.cells].map((cell) => cell.innerText)),
    differences: all("#differences tbody tr").map((row) => [...row.cells].map((cell) => cell.innerText)),
    scores: all("#ablation tbody tr").map((row) => [...row.cells].map((cell) => cell.innerText)),
    tasks: all("#tasks tbody tr").map((row) => [...row.cells].map((cell) => cell.innerText.trim())),
    failures: all("#failures figcaption").map((caption) => caption.innerText),
    charts: all(".chart").map((it) => [it.querySelector("b").innerText, it.querySelectorAll("polyline").length]),
    loss_heights: all("#curves .chart:first-child polyline").map((line) => line.getBBox().height),
    bar: all(".bar span").slice(0, 5).map((part) => part.offsetWidth / part.parentNode.offsetWidth),
    videos: all("video").map((video) => [video.videoWidth, video.duration]),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
}</script>"""


def test_the_page_in_a_browser(tmp_path):
    rows = [
        {"step": 10 * i, "loss": 1 / i, "lr": 1e-4, "samples_per_s": 80.0, **TIMES} for i in range(1, 101)
    ]
    first = make_run(tmp_path / "runs" / MARKUP, [*rows[:-1], rows[-1] | SCORES], seed=1, job_name=MARKUP)
    second = make_run(tmp_path / "runs" / "plain", rows[:10], seed=2)
    add_rollouts(first, 500, "superseded")
    add_rollouts(first, 1000, f"prompt {MARKUP}")
    add_validation(first, 1000, f"task {MARKUP}", [f"joint {MARKUP}", "wrist"])
    outcomes = {("a", f"task {MARKUP}"): [1, 0], ("a", "lift"): [1, 1], ("b", "push"): [0, 0]}
    scored = write_rollouts(tmp_path / "scored", outcomes).rename(tmp_path / "runs" / "moved")
    write_report([first, second, scored], tmp_path / "report.html")
    shutil.rmtree(tmp_path / "runs")

    page = in_chromium(tmp_path, PROBE)
    assert page["foreign"] == 0
    assert page["title"] == f"{MARKUP}, plain, moved · Paceline"
    assert f"seed 7: prompt {MARKUP}" in page["text"]
    assert f"task {MARKUP}" in page["text"]
    assert page["summary"] == [
        [MARKUP, "act", "1,000", "–", "0.01", "40% (28–54)", "–", "80", "–"],
        ["plain", "act", "100", "–", "0.1", "–", "–", "80", "–"],
    ]
    assert page["differences"] == [["job_name", MARKUP, "–"], ["seed", "1", "2"]]
    curves = [["Loss", 2], ["Success, %", 1], ["Learning rate", 2], ["Samples per second", 2]]
    assert page["charts"] == [*curves, [f"joint {MARKUP}", 2], ["wrist", 2]]
    assert page["loss_heights"] == pytest.approx([170, 85], abs=0.1)  # two decades, and one
    assert page["bar"] == pytest.approx([0.1, 0.2, 0.4, 0.25, 0.05], abs=0.01)
    assert page["videos"] == [[64, 0.5]] * 8
    assert page["scores"][0][:6] == [f"{MARKUP}\nplain", "train", "1, 2", "100–1,000", *["40.0 (n=1)"] * 2]
    assert [[row[0], row[2]] for row in page["tasks"]] == [
        ["reach", "–"],
        ["a", "75% (30–95) of 4"],
        [f"task {MARKUP}", "50% (9–91) of 2"],
        ["lift", "100% (34–100) of 2"],
        ["push", "0% (0–66) of 2"],
        ["Overall", "50% (19–81) of 6"],
    ]
    assert page["failures"][1:] == [f"Failure in task {MARKUP} seed 8", "Failure in push seed 7"]
    assert not page["overflows"]


def test_a_run_that_is_young_or_still_writing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = make_run(tmp_path / "run", [])
    (run / "metrics.jsonl").unlink()
    report.run([str(run)])
    assert "No step has been logged yet." in (run / "report.html").read_text()
    assert (run / "report.html").as_uri() in capsys.readouterr().out
    (run / "metrics.jsonl").write_text(
        '{"step": 1, "loss": null}\n{"step": 2, "loss": 0.25}\n{"step": 3, "lo'
    )
    report.run([str(run), "--output=~/new/page.html"])
    assert "run: 0.25 at 2" in (tmp_path / "new/page.html").read_text()


def test_runs_of_one_name_are_told_apart(tmp_path):
    runs = [make_run(tmp_path / parent / "run", []) for parent in ("a", "b")]
    write_report([*runs, runs[0] / ".." / "run"], tmp_path / "page.html")
    assert "<title>a/run, b/run · Paceline" in (tmp_path / "page.html").read_text()


def test_what_is_no_run_is_refused(tmp_path):
    run = make_run(tmp_path / "run", [])
    with pytest.raises(UserError, match=f"is not a run.*Try {run}"):
        write_report([tmp_path], tmp_path / "page.html")
    with pytest.raises(UserError, match="Can't write"):
        write_report([run], tmp_path)
    (run / "metrics.jsonl").write_text('{"step": 1}\nnonsense\n')
    with pytest.raises(UserError, match="Line 2 of"):
        write_report([run], tmp_path / "page.html")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.booleans(),
)
def test_any_values_lie_inside_the_axes(values, log):
    chart = Chart("", [Curve("", "", list(enumerate(values)))], log=log)
    assert all(chart.y.end <= chart.y.place(value) <= chart.y.start for value in values)
    labels = [label for _, label in chart.y.ticks()]
    assert 1 <= len(set(labels)) == len(labels) <= 12


def test_a_graphed_run_shows_its_graph_in_place_of_the_passes(tmp_path):
    row = {"step": 1, "loss": 1.0, "step_s": 0.1, "time/data_s": 0.01, "time/graph_s": 0.08}
    write_report([make_run(tmp_path / "run", [row])], tmp_path / "report.html")
    bar = re.findall(r'class="(\w+)" style="width: ([\d.]+)%', (tmp_path / "report.html").read_text())
    assert bar == [("data", "10.0"), ("graph", "80.0"), ("other", "10.0")]


def test_a_long_run_is_thinned_to_means():
    points = [(step, step % 2) for step in range(10 * MAX_POINTS)]
    assert Chart("", [Curve("", "", points)]).curves[0].points == [
        (10 * i + 4.5, 0.5) for i in range(MAX_POINTS)
    ]


def test_short_numbers():
    values = (0, 2.5e-5, 0.01234, 999.9, 1500, 2e6, None)
    assert [short(value) for value in values] == ["0", "2.5e-5", "0.0123", "1k", "1.5k", "2M", "–"]
