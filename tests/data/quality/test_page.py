"""The page of `paceline check`: where it goes, and what a browser makes of it."""

import json
import shlex

import numpy as np
import pytest

from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.quality import page
from paceline.features import ACTION, STATE, Windows
from tests.browser import in_chromium
from tests.data.quality.robots import FPS, NAMES, TOP, demonstrate, waiting
from tests.data.quality.test_review import review
from tests.data.support import DAMAGES
from tests.data.synthetic import write_dataset

MARKUP = """</script><!--<img src=x onerror="alert(1)"> & 'é' SCRIPT_TEXT CONTENT_JSON"""

# The page allows no other script, so a page around it does the looking and the clicking.
PROBE = """<iframe src="page.html" width="1100" height="800"></iframe><pre id="found"></pre>
<script>onload = () => {
  const page = frames[0].document, all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const listed = () => all("article h3").map((title) => +title.innerText.split(" ")[1]);
  const first = page.querySelector("article"), seen = {
    title: page.title,
    text: page.body.innerText,
    flags: page.getElementById("flags").textContent,
    foreign: all("link, iframe, img:not([src^='data:image/jpeg'])").length,
    listed: listed(),
    thumbnails: all("figure", first).map((it) => [it.firstChild.naturalWidth, it.className]),
    curves: all("polyline", first).map((line) => line.getBBox().height),
    shades: all("svg:first-of-type rect", first).map((it) => [it.x.baseVal.value, it.width.baseVal.value]),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  };
  page.getElementById("more").click();
  seen.more = listed().length;
  page.querySelector("button[value=idle_start]").click();
  seen.idle = listed();
  page.querySelector("button[value='']").click();
  const search = page.getElementById("search");
  search.value = "3";
  search.dispatchEvent(new Event("input"));
  found.textContent = JSON.stringify({...seen, searched: listed()});
}</script>"""


@pytest.fixture
def spoiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episodes = [demonstrate(seed, task=f"task {MARKUP}", cameras=[TOP]) for seed in range(5)]
    episodes[1] = waiting(episodes[1], before=20)
    episodes[4][TOP][15:30] = 0
    names = dict.fromkeys((ACTION, STATE), (f"joint {MARKUP}", *NAMES[1:]))
    return write_dataset(tmp_path / "<b>data", episodes, fps=FPS, names=names, episodes_per_file=1)


def check(capsys, *words):
    main(["check", *map(str, words)])
    return capsys.readouterr().out


def test_the_page_in_a_browser(spoiled, tmp_path, capsys):
    report = json.loads(check(capsys, spoiled, "--json", "--output=page.html"))
    seen = in_chromium(tmp_path, PROBE)
    assert seen["title"] == f"{spoiled} · Paceline check" and seen["foreign"] == 0 and not seen["overflows"]
    assert f"task {MARKUP}" in seen["text"] and f"action[joint {MARKUP}]" in seen["text"]
    assert "Black camera 1.5–3.0 s · frames skipped" in seen["text"]
    assert shlex.split(seen["flags"].replace("\\\n", "")) == shlex.split(" ".join(report["train_flags"]))
    assert seen["listed"][:2] == [4, 1] and sorted(seen["listed"]) == [0, 1, 2, 3, 4]
    assert [width for width, _ in seen["thumbnails"]] == [32] * 9
    assert [mark for _, mark in seen["thumbnails"]] == ["", "", "bad", "bad", "bad", "", "", "", ""]
    assert len(seen["curves"]) == 6 and min(seen["curves"]) > 200
    length = len(demonstrate(4)[ACTION])
    assert seen["shades"] == [pytest.approx([15_000 / length] * 2)]
    assert (seen["idle"], seen["searched"]) == ([1], [3])


@pytest.mark.slow
def test_thousands_of_episodes_make_a_page_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_PLOTTED", 100)
    episodes = [demonstrate(seed, length=40) for seed in range(3000)]
    episodes[2500] = waiting(episodes[2500], before=20)
    (tmp_path / "page.html").write_text(page.render([review(episodes)], [], []))
    seen = in_chromium(tmp_path, PROBE)
    assert "3,000 episodes" in seen["text"] and "2,975 left" in seen["text"]
    assert (len(seen["listed"]), seen["more"], seen["idle"], seen["searched"]) == (25, 50, [2500], [3])
    assert (tmp_path / "page.html").stat().st_size < 400_000


def test_advice_names_episode_and_time_and_does_not_fail_the_command(spoiled, tmp_path, capsys):
    plain = check(capsys, spoiled, "--quality=false").splitlines()
    assert plain[-1] == "It can be trained on." and not (tmp_path / "outputs").exists()
    assert check(capsys, spoiled).splitlines() == [
        *plain[:4],
        f"advice: episode 4, 1.5 to 3.0 s: black camera. {TOP} is black or blank.",
        "advice: episode 1, 0.0 to 2.1 s: idle start. The robot waits before it sets off.",
        "To act on the advice, add to `paceline train`:",
        "  --dataset.trim_idle=true --dataset.frame_weights='[[4,15,30,0]]'",
        f"The episodes, worst first: {(tmp_path / 'outputs/check/<b>data.html').as_uri()}",
        *plain[4:],
    ]


def test_weights_that_cannot_be_listed_go_in_a_file_that_keeps_the_users_own(spoiled, capsys, monkeypatch):
    def advised(*words):
        return shlex.split(json.loads(check(capsys, spoiled, "--json", *words))["train_flags"][-1])[0]

    def drawn(flag):
        config = parse_train([f"--dataset.root={spoiled}", "--policy.type=act", flag]).dataset
        samples = open_dataset(config).samples(Windows({ACTION: None}))
        return samples.sampler(0).take(0, 300), samples.gather(np.arange(len(samples)))["index"]

    own = "--dataset.frame_weights=[[0,3,9,2],[0,3,9,2],[4,10,20,3]]"
    listed = advised(own)
    assert listed == "--dataset.frame_weights=[[0,3,9,2.0],[0,3,9,2.0],[4,10,20,3.0],[4,15,30,0]]"
    with monkeypatch.context() as patch:
        patch.setattr("paceline.data.quality.review._MOST_LISTED_STRETCHES", 3)
        filed = advised(own, "--output=a b's/page.html")
    assert filed.endswith(".parquet")
    for flag in (filed, advised(filed)):
        assert all(map(np.array_equal, drawn(flag), drawn(listed)))


def test_weights_that_training_refuses_fail_the_check(spoiled, capsys):
    with pytest.raises(SystemExit, match="2"):
        check(capsys, spoiled, "--dataset.frame_weights=[[1,0,999,0]]")
    assert "names frame 998 of episode 1" in capsys.readouterr().out


def test_a_fault_still_fails_it_and_the_flags_cover_that_too(spoiled, capsys):
    DAMAGES["truncated"](sorted(spoiled.rglob("*.mp4"))[2])
    with pytest.raises(SystemExit, match="2"):
        check(capsys, spoiled, "--json")
    report = json.loads(capsys.readouterr().out)
    assert [(each["episode"], each["frames"]) for each in report["advice"]] == [(4, [15, 30]), (1, [0, 21])]
    assert report["train_flags"][0] == report["exclude_flags"][0] == "--dataset.exclude_episodes='[2]'"


def test_the_page_is_never_written_into_the_dataset(spoiled, tmp_path, capsys, monkeypatch):
    before = sorted(spoiled.rglob("*"))
    (tmp_path / "link").symlink_to(spoiled / "meta")
    for output, said in [("link/page.html", "is in the dataset"), ("notes.txt", "ends in .html")]:
        with pytest.raises(SystemExit, match="2"):
            check(capsys, spoiled, f"--output={output}")
        assert said in capsys.readouterr().err
    monkeypatch.chdir(spoiled)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert json.loads(check(capsys, ".", "--json"))["page"] == str(*tmp_path.glob("paceline-check-*/*.html"))
    assert sorted(spoiled.rglob("*")) == before


def test_a_page_that_cannot_be_written_costs_no_advice(spoiled, tmp_path, capsys):
    (tmp_path / "outputs").touch()
    report = json.loads(check(capsys, spoiled, "--json"))
    assert report["page"] is None and len(report["advice"]) == 2
