"""`paceline demo`, whole and in its care for the user's files."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock

from paceline.cli.main import main
from paceline.config.dataset import DatasetConfig
from paceline.config.evaluation import EnvConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.demo import run
from paceline.demo.record import record_demonstrations
from paceline.envs.demo import IMAGE, INSTRUCTIONS, Discs
from paceline.envs.interface import EpisodeStart
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Windows


def test_the_recording_is_a_video_dataset_of_what_the_simulator_showed(tmp_path):
    env = EnvConfig("demo", "choose")
    root = record_demonstrations(tmp_path / "set", env, range(6))
    dataset = open_dataset(DatasetConfig(root=str(root), cache_gb=0))
    assert list(root.glob("videos/**/*.mp4"))
    assert (dataset.num_episodes, set(dataset.tasks)) == (6, set(INSTRUCTIONS))
    sample = dataset.samples(Windows(dict.fromkeys([IMAGE, STATE, ACTION]))).gather(np.array([1]))
    simulator = Discs(env)
    assert sample["task"] == [simulator.reset(EpisodeStart(0))]
    simulator.step(simulator.expert_action())
    np.testing.assert_allclose(sample[ACTION][0], simulator.expert_action(), rtol=1e-6)
    shown = simulator.observe([IMAGE])[IMAGE].astype(float)
    assert np.abs(sample[IMAGE][0].permute(1, 2, 0).numpy() - shown).mean() < 5


def test_a_folder_that_no_demo_wrote_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "precious").touch()
    with pytest.raises(UserError, match="no demo wrote"):
        run.run_demo(run.DemoConfig("~"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["precious", "run"]


def test_a_demo_replaces_its_own_files_alone_and_not_under_another(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "DEMONSTRATIONS", 10)
    monkeypatch.setattr(run, "ROLLOUTS", 2)
    stale = run._claim(tmp_path) / "run" / "stale"
    stale.mkdir(parents=True)
    (tmp_path / "notes.txt").touch()
    with FileLock(tmp_path / ".paceline-demo.lock"), pytest.raises(UserError, match="Another demo"):
        run.run_demo(run.DemoConfig(str(tmp_path)))
    assert stale.exists()

    main(["demo", f"--output_dir={tmp_path}", "--steps=1"])
    assert re.fullmatch(r"success: \d+%", capsys.readouterr().out.splitlines()[-1])
    assert (tmp_path / "notes.txt").exists()
    assert not stale.exists()
    assert "<video" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    command = [sys.executable, "-m", "paceline", "demo"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    scores = sorted(tmp_path.glob("outputs/demo/run/eval/*/eval_info.json"))
    untrained, trained = (json.loads(scores[i].read_text())["overall"] for i in (0, -1))
    assert untrained["pc_success"] <= 10
    assert trained["pc_success"] >= 80
    assert trained["n_episodes"] == 50
    assert output.splitlines()[-1] == f"success: {trained['pc_success']:.0f}%"
