"""A stopped evaluation goes on where it was, and with nothing but its own episodes."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest

from paceline.cli.flags import parse_eval
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.config.train import TrainConfig
from paceline.distributed.shared_work import ScoringAbandoned
from paceline.distributed.world import join_world
from paceline.envs.demo import IMAGE, Discs
from paceline.eval.journal import Journal
from paceline.eval.run import evaluate
from paceline.eval.simulation import Simulation
from paceline.features import ACTION, STATE, Feature, FeatureType
from tests.eval.support import make_predictor, save

FEATURES = {
    STATE: Feature(FeatureType.STATE, (2,)),
    IMAGE: Feature(FeatureType.VISUAL, (3, 32, 32)),
    ACTION: Feature(FeatureType.ACTION, (2,)),
}
FLAGS = [
    "--env.type=demo",
    "--env.episode_length=4",
    "--eval.n_episodes=5",
    "--eval.batch_size=1",
    "--eval.n_videos=0",
]


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    return [save(make_predictor("diffusion", FEATURES, seed=seed), folder / str(seed)) for seed in range(2)]


@pytest.fixture
def played(monkeypatch):
    """The seeds of the episodes that the policy has finished."""
    seeds, add = [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda self, each: (seeds.append(each.start.seed), add(self, each)))
    return seeds


def score(policy, *flags):
    return evaluate(parse_eval([f"--policy.path={policy}", *FLAGS, *flags]))


def stop_after(count, policy, *flags):
    add, left = Journal.add, iter(range(count - 1, -1, -1))

    def add_and_stop(journal, episode):
        add(journal, episode)
        if not next(left):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "add", add_and_stop)
        score(policy, *flags)


def rewards(info):
    return info["per_task"][0]["metrics"]["sum_rewards"]


def test_it_ends_as_it_would_have_even_after_a_torn_write(policies, tmp_path, played):
    flags = [f"--output_dir={tmp_path}", "--eval.n_videos=1"]
    whole = score(policies[0], *flags)["per_task"]
    video = Path(whole[0]["failure_video"]).read_bytes()
    shutil.rmtree(tmp_path / "videos")
    stop_after(3, policies[0], *flags)
    (file,) = tmp_path.glob("episodes/*")
    file.write_bytes(file.read_bytes()[:-5])
    played.clear()
    assert score(policies[0], *flags, "--eval.batch_size=2")["per_task"] == whole
    assert played == [1002, 1003, 1004]
    assert Path(whole[0]["failure_video"]).read_bytes() == video
    assert not (tmp_path / "episodes").exists()


@pytest.mark.parametrize(
    "flag",
    [
        None,  # other weights at the same path
        "--policy.n_action_steps=1",
        "--env.task=choose",
        "--eval.max_episode_steps=3",
        "--accelerator.mixed_precision=bf16",
        "--seed=1001",
    ],
)
def test_episodes_of_other_weights_or_settings_are_not_mixed_in(policies, tmp_path, played, flag):
    policy = shutil.copytree(policies[0], tmp_path / "last")
    flags = [f"--output_dir={tmp_path / 'out'}", "--eval.n_episodes=2"]
    stop_after(2, policy, *flags)
    if flag is None:
        shutil.copy(policies[1] / "model.safetensors", policy)
    played.clear()
    score(policy, *flags, *filter(None, [flag]))
    assert len(played) == 2


def test_a_comparison_goes_on_without_an_output_dir(policies, tmp_path, played, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stop_after(7, policies[0], f"--compare=[{policies[1]}]")
    played.clear()
    score(policies[0], f"--compare=[{policies[1]}]")
    assert played == [1002, 1003, 1004]
    assert not [*tmp_path.rglob("episodes")]


def test_an_evaluation_during_training_goes_on_too(tmp_path, played):
    predictor = make_predictor("diffusion", FEATURES)
    policy = predictor.policy.config
    settings = EvalConfig(n_episodes=4, batch_size=1, n_videos=0)
    config = TrainConfig(policy, env=EnvConfig("demo", episode_length=4), eval=settings)

    def scores(folder, stopping=lambda: False):
        with join_world("cpu") as world, contextlib.closing(Simulation(config, world, policy)) as simulation:
            return simulation.score(predictor, 1, tmp_path / folder, stopping)

    with pytest.raises(ScoringAbandoned):
        scores("stopped", lambda: len(played) == 2)
    resumed = scores("stopped")
    assert len(played) == 4
    assert resumed == scores("whole")


def test_only_a_failure_is_drawn_and_only_if_its_actions_repeat_it(policies, tmp_path, monkeypatch, capsys):
    frames, film, reset = [], Discs.film, Discs.reset
    monkeypatch.setattr(Discs, "film", lambda self: frames.append(1) or film(self))
    flags = [f"--output_dir={tmp_path}", "--eval.film_failures=true"]
    (task,) = score(policies[0], *flags)["per_task"]
    with av.open(task["failure_video"]) as video:
        assert video.streams.video[0].frames == 5
    assert len(frames) == 1 + 5  # with the rehearsal's

    seeds = iter(range(100))
    monkeypatch.setattr(Discs, "reset", lambda self, start: reset(self, start._replace(seed=next(seeds))))
    assert score(policies[0], *flags)["per_task"][0]["failure_video"] is None
    assert "the same actions gave another episode" in capsys.readouterr().err
    assert not [*tmp_path.rglob("*.mp4")]


@pytest.mark.slow
def test_a_killed_command_goes_on_with_another_number_of_ranks(policies, tmp_path, capfd):
    flags = ["--eval.n_episodes=60", f"--output_dir={tmp_path / 'out'}"]
    command = [sys.executable, "-m", "paceline", "eval", f"--policy.path={policies[0]}", *FLAGS, *flags]
    with subprocess.Popen(command) as process:
        while not any(file.stat().st_size for file in tmp_path.glob("out/episodes/*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "out/eval_info.json").exists()
    score(policies[0], *flags, "--nproc=2")
    assert "of 60 episodes are done" in capfd.readouterr().out
    resumed = json.loads((tmp_path / "out/eval_info.json").read_text())
    assert rewards(resumed) == rewards(score(policies[0], *flags))
