"""A simulator with two tasks, from a package that is installed beside Paceline."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from paceline import EnvConfig, UserError, evaluate
from paceline.cli.flags import parse_eval
from paceline.cli.main import main
from paceline.config.evaluation import EvalConfig
from paceline.envs.registry import open_simulator
from paceline.eval.rollout import Simulators
from paceline.features import ACTION, ENV_STATE, STATE, TASK
from paceline.tracking.trackers import Trackers
from tests.data.synthetic import write_dataset
from tests.eval.support import make_predictor, save
from tests.training.support import flags, run, series

ENTRIES = """
toy = toy_suite:Suite
needy = no_such_engine:Suite [physics]
misspelt = toy_suite:Suit
plain = toy_suite:Task
twice = toy_suite:Suite
"""


def install(site, package, entries):
    (info := site / f"{package}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[paceline.envs]\n{entries}")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    install(site := tmp_path / "site", "toy_suite", ENTRIES)
    install(site, "other", "twice = other:Suite")
    shutil.copy(Path(__file__).with_name("toy_suite.py"), site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.fixture
def score(tmp_path):
    policy = save(make_predictor("diffusion"), tmp_path / "policy")
    common = [f"--policy.path={policy}", "--env.type=toy", "--eval.n_episodes=3", "--eval.n_videos=1"]
    return lambda name, *more: evaluate(parse_eval([*common, f"--output_dir={tmp_path / name}", *more]))


def column(info, name):
    return [task["metrics"][name] for task in info["per_task"]]


def test_each_task_plays_all_episodes_with_its_own_instruction_and_limit(score, tmp_path):
    info = score("scores", "--eval.use_async_envs=false")
    names = [(task["task_group"], task["task_id"], task["task"]) for task in info["per_task"]]
    assert names == [("toy", 0, "push"), ("hard", 7, "lift")]
    assert column(info, "prompts") == [["Push it."] * 3, ["Lift it."] * 3]
    assert column(info, "lengths") == [[3] * 3, [5] * 3]
    assert column(info, "seeds") == [[1000, 1001, 1002]] * 2
    assert np.round(column(info, "max_rewards")).tolist() == [[0, 1, 2], [10, 11, 12]]
    assert {name: group["n_success"] for name, group in info["per_group"].items()} == {"toy": 3, "hard": 1}
    assert info["overall"]["pc_success"] == pytest.approx(100 * 4 / 6)
    filmed = (("toy_0", 0), ("hard_7", 0), ("hard_7", 1))
    *firsts, failure = (f"{tmp_path}/scores/videos/{task}/eval_episode_{n}.mp4" for task, n in filmed)
    assert column(info, "video_paths") == [[firsts[0]], [firsts[1], failure]]
    assert [task["failure_video"] for task in info["per_task"]] == [None, failure]
    assert set(map(str, tmp_path.rglob("*.mp4"))) == {*firsts, failure}


def test_two_ranks_share_the_tasks_in_worker_processes_and_score_as_one(score, tmp_path, monkeypatch):
    alone = score("one", "--eval.use_async_envs=false")
    (notes := tmp_path / "notes").mkdir()
    monkeypatch.setenv("SUITE_NOTES", str(notes))
    assert column(score("two", "--nproc=2", "--eval.film_failures=false"), "sum_rewards") == column(
        alone, "sum_rewards"
    )
    by_rank = {}
    for note in notes.iterdir():
        by_rank.setdefault(note.name.partition("-")[0], set()).update(note.read_text().splitlines())
    # Each rank rehearses the first episode.
    assert sorted(map(sorted, by_rank.values())) == [["0 0", "0 1", "1 0", "1 2"], ["0 0", "0 2", "1 1"]]


@pytest.mark.parametrize(("task", "processes"), [("push", 1), (None, 2)])
def test_there_are_as_many_processes_as_all_tasks_can_keep_busy(task, processes):
    before = set(psutil.Process().children())
    with contextlib.closing(Simulators(EnvConfig("toy", task), EvalConfig(n_episodes=1), processes=4)):
        assert len(set(psutil.Process().children()) - before) == processes


def test_training_scores_all_tasks_and_tells_them_that_it_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr(Trackers, "log_video", log_video := mock.Mock())
    random = np.random.default_rng(0)
    sizes = {STATE: 2, ENV_STATE: 6, ACTION: 2}
    episode = {key: random.normal(size=(20, size)).astype(np.float32) for key, size in sizes.items()}
    data = write_dataset(tmp_path / "data", [episode | {TASK: "Do it."}], fps=10)
    scored = ["--env.type=toy", "--steps=1", "--env_eval_freq=1", "--eval.n_episodes=2"]
    run(flags(data, tmp_path / "run", *scored))
    assert series(tmp_path / "run", "eval/pc_success") == [75]
    assert [series(tmp_path / "run", f"eval/pc_success/{suite}") for suite in ("toy", "hard")] == [
        [100],
        [50],
    ]
    log_video.assert_called_once_with(1, tmp_path / "run/eval/step_000001/videos/hard_7/eval_episode_0.mp4")
    info = json.loads((tmp_path / "run/eval/step_000001/eval_info.json").read_text())
    assert np.round(column(info, "max_rewards")).tolist() == [[100, 101], [110, 111]]
    assert column(info, "prompts") == [["Push it."] * 2, ["Lift it."] * 2]
    main(["report", str(tmp_path / "run")])
    page = (tmp_path / "run/report.html").read_text()
    assert "Push it." in page and "Lift it." in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "tyo"}, "Use one of: pusht, .*toy"),
        ({"type": "toy", "kwargs": {"size": 1}}, "doesn't take --env.kwargs"),
        ({"type": "toy", "task": "pull"}, "has no task to play"),
        ({"type": "needy"}, r"no_such_engine.*\n.*pip install 'toy_suite\[physics\]'"),
        ({"type": "misspelt"}, "toy_suite:Suit can't be loaded"),
        ({"type": "plain"}, "no subclass of paceline.Simulator"),
        ({"type": "twice"}, "registered as both"),
    ],
)
def test_a_wrong_setting_or_entry_point_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        open_simulator(EnvConfig(**settings))
