"""`paceline eval` without a simulator. It never passes off an episode that was trained on as held out."""

import json
import shutil

import numpy as np
import pytest

from paceline.cli.flags import parse_eval
from paceline.errors import UserError
from paceline.eval.run import evaluate
from paceline.features import ACTION, ENV_STATE, STATE, TASK
from tests.data.synthetic import write_dataset
from tests.training.support import flags, run, series

RANDOM = np.random.default_rng(0)
EPISODES = [
    {key: RANDOM.normal(size=(6 + n, 2)).astype(np.float32) for key in (STATE, ENV_STATE, ACTION)}
    | {TASK: "Go."}
    for n in range(10)
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two runs on the first eight episodes. `a` holds out 4 to 7, and `b`, with shorter chunks, 2 to 5."""
    root = tmp_path_factory.mktemp("held_out")
    data = write_dataset(root / "data", EPISODES[:8], fps=10)
    run(flags(data, root / "a", "--steps=1", "--dataset.eval_split=0.5"))
    run(
        flags(data, root / "b", "--steps=1", "--dataset.eval_episodes=[2,3,4,5]", "--policy.n_action_steps=1")
    )
    return root


@pytest.fixture
def score(tmp_path):
    def score(checkpoint, *more):
        common = ["--policy.device=cpu", f"--output_dir={tmp_path / 'scores'}"]
        return evaluate(parse_eval([f"--policy.path={checkpoint}", *common, *more]))

    return score


def episodes(results):
    return [episode["episode_index"] for episode in results["per_episode"]]


def test_by_default_it_scores_what_the_run_held_out_as_the_run_did(root, score, tmp_path):
    results = score(root / "a")
    assert episodes(results) == [4, 5, 6, 7]
    assert results["metrics"]["val/action_error"] == pytest.approx(
        series(root / "a", "val/action_error")[-1], rel=1e-5
    )
    assert results == json.loads((tmp_path / "scores/held_out.json").read_text())


def test_each_episodes_error_is_its_own(root, score):
    whole, alone = score(root / "a"), score(root / "a", "--dataset.episodes=[0,6]")
    assert episodes(alone) == [6]
    in_units = np.divide(list(alone["action_error"].values()), whole["scales"]).mean()
    assert whole["per_episode"][2]["action_error"] == pytest.approx(in_units, rel=1e-5)


def test_a_trained_episode_is_known_in_another_dataset_under_another_number(root, score, tmp_path, capsys):
    merged = write_dataset(tmp_path / "merged", [EPISODES[n] for n in (9, 0, 5, 3)], fps=10)
    weights = shutil.copytree(root / "a/checkpoints/last/pretrained_model", tmp_path / "published")
    assert episodes(score(weights, f"--dataset.root={merged}")) == [0, 2]
    assert "2 episodes that a checkpoint was trained on" in capsys.readouterr().out
    with pytest.raises(UserError, match="trained on every one of these episodes"):
        score(weights, f"--dataset.root={merged}", "--dataset.exclude_episodes=[0,2]")


def test_a_fine_tune_and_a_resume_remember_what_came_before(root, score, tmp_path):
    base = f"--policy.path={root / 'a'}"
    tuned = [
        base,
        f"--dataset.root={root / 'data'}",
        "--policy.device=cpu",
        f"--output_dir={tmp_path / 'tuned'}",
    ]
    run([*tuned, "--dataset.episodes=[4]", "--steps=1", "--batch_size=2"])
    everything = f"--dataset.root={root / 'data'}"
    assert episodes(score(tmp_path / "tuned", everything)) == [5, 6, 7]
    run([*tuned, "--dataset.episodes=[5]", "--steps=2", "--batch_size=2", "--allow_changes=true"])
    assert episodes(score(tmp_path / "tuned", everything)) == [6, 7]


def test_a_checkpoint_that_does_not_say_is_scored_only_when_asked(root, score, tmp_path, capsys):
    weights = shutil.copytree(root / "a/checkpoints/last/pretrained_model", tmp_path / "foreign")
    (weights / "paceline_episodes.json").unlink()
    with pytest.raises(UserError, match="doesn't say which episodes it was trained on"):
        score(weights)
    results = score(weights, "--require_held_out=false", "--dataset.episodes=[0,1]")
    assert (episodes(results), results["is_held_out"]) == ([0, 1], False)
    assert "NOT checked" in capsys.readouterr().out


def test_checkpoints_are_compared_on_what_none_has_seen_and_over_as_many_actions(root, score, tmp_path):
    comparison = score(root / "a", f"--compare=[{root / 'b'}]")
    files = (tmp_path / "scores" / each["folder"] / "held_out.json" for each in comparison["checkpoints"])
    first, second = (json.loads(file.read_text()) for file in files)
    assert episodes(first) == episodes(second) == [4, 5]
    assert first["n_action_steps"] == second["n_action_steps"] == 1
    assert first["per_episode"] == score(root / "a", "--policy.n_action_steps=1")["per_episode"][:2]
    errors = [
        np.mean([episode["action_error"] for episode in each["per_episode"]]) for each in (first, second)
    ]
    (pair,) = comparison["pairs"]
    assert pair["difference"] == pytest.approx(errors[1] - errors[0])
    assert (pair["better"], pair["significant"]) == ("ab"[np.argmin(errors)], False)


@pytest.mark.slow
def test_two_ranks_score_as_one(root, score):
    one, two = (
        score(root / "a", "--eval.batch_size=4", f"--nproc={ranks}")["per_episode"] for ranks in (1, 2)
    )
    assert two == [pytest.approx(episode) for episode in one]


@pytest.mark.parametrize(
    ("change", "fps", "message"),
    [({ACTION: np.ones((15, 3), np.float32)}, 10, "action"), ({}, 20, "trained at 10 fps")],
)
def test_another_robots_data_is_refused(root, score, tmp_path, change, fps, message):
    other = write_dataset(tmp_path / "other", [EPISODES[9] | change], fps=fps)
    with pytest.raises(UserError, match=message):
        score(root / "a", f"--dataset.root={other}")


def test_a_simulator_and_a_dataset_contradict(root):
    with pytest.raises(UserError, match="Leave one out"):
        parse_eval([f"--policy.path={root / 'a'}", "--env.type=demo", "--dataset.root=data"])
