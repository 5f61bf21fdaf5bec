"""`paceline check`, through the command's own entry point."""

import json
import math
import sys

import pytest

from paceline.cli.main import main
from paceline.features import STATE
from tests.data.support import (
    DAMAGES,
    edit_info,
    make_v3,
    pasted,
    scribble,
    set_cell,
)
from tests.data.synthetic import CAMERA
from tests.mock_hub import serve_hub


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        try:
            main(["check", *map(str, words)])
        except SystemExit as end:
            return end.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


def test_a_clean_dataset(check, v3, tmp_path):
    code, out = check(v3)
    assert code == 0
    assert out.splitlines() == [
        f"{v3}: v3.0, 3 episodes, 36 frames at 10 fps",
        f"  {STATE} [4]",
        f"  {CAMERA} [3, 32, 32]",
        "  action [3]",
        f"The episodes, worst first: {(tmp_path / 'outputs/check/v3.html').as_uri()}",
        "It can be trained on.",
    ]


def test_every_fault_is_found_in_one_pass(check, tmp_path):
    root = make_v3(tmp_path / "data", lengths=(8,) * 6, episodes_per_file=1, env_state=True)
    set_cell(root, "action", 0, 3, [math.nan] * 3)
    tables, videos = sorted(root.glob("data/*/*")), sorted(root.rglob("*.mp4"))
    DAMAGES["a Git LFS pointer"](tables[1])
    DAMAGES["missing"](videos[1])
    DAMAGES["truncated"](videos[2])
    scribble(videos[4])
    with edit_info(root) as info:
        info["features"]["observation.environment_state"]["shape"] = [9]
        info["total_frames"] = 1

    code, out = check("--json", root)
    report = json.loads(out)
    assert code == 2 and not report["trainable"]
    assert [(f["severity"], f["kind"], f["episodes"]) for f in report["findings"]] == [
        ("fault", "wrong_shape", []),
        ("fault", "non_finite", [0]),
        ("fault", "lfs_pointer", [1]),
        ("fault", "missing_file", [1]),
        ("fault", "truncated_file", [2]),
        ("fault", "damaged_video", [4]),
        ("notice", "stale_totals", []),
        ("notice", "float64", []),  # as set_cell wrote it
    ]
    assert report["findings"][4]["file"] == str(videos[2])
    code, out = check(root)
    assert code == 2 and out.count("fault: ") == 6
    assert pasted(out.splitlines()[-1]) == {"exclude_episodes": [0, 1, 2, 4]}
    assert check(root, "--dataset.exclude_episodes=[0,1,2,4]", "--dataset.drop_features", '["*env*"]')[0] == 0


def test_what_cannot_be_opened_is_still_json(check, tmp_path):
    code, out = check(tmp_path / "nowhere", "--json")
    assert code == 2 and "There is no folder" in json.loads(out)["findings"][0]["message"]
    assert check()[0] == 2


def test_several_datasets_and_their_conflicts(check, v3, tmp_path):
    sources = [{"root": str(v3)}, {"root": str(make_v3(tmp_path / "fast", fps=30))}]
    code, out = check(f"--dataset.sources={json.dumps(sources)}")
    assert code == 2 and "has 10 fps and" in out and out.count("36 frames") == 2


def test_a_name_on_the_hub(check, v3, tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("someone/robot", v3, repo_type="dataset")
        assert check("someone/robot")[1].startswith("someone/robot: v3.0")


def test_a_terminal_gets_a_progress_bar(check, v3, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "3/3" in check(v3)[1]
    assert json.loads(check(v3, "--json")[1])["trainable"]
