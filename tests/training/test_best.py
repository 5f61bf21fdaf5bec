"""Which checkpoint is the best, and which one a run hands over."""

import json
import shutil
from unittest import mock

import pytest
import torch

from paceline.cli.flags import parse_train
from paceline.training.callbacks import Callback
from paceline.training.run import train
from tests.checkpoint.test_run_folder import SCORED, best_step
from tests.data.synthetic import make_dataset
from tests.training.support import FSDP, distance, flags, metrics, run, run_all, saved_steps, series, weights
from tests.training.test_loop import scripted_errors
from tests.training.test_resume import overwrite


def board(folder):
    return json.loads((folder / "scores.json").read_text())


@pytest.fixture(scope="module")
def base(vectors, tmp_path_factory):
    return run(flags(vectors, tmp_path_factory.mktemp("base") / "run", *SCORED, "--keep_last=1"))


def test_a_fine_tune_that_only_gets_worse_hands_over_its_start(base, vectors, tmp_path, capsys):
    arguments = [f"--dataset.root={vectors}", f"--policy.path={base}", f"--output_dir={tmp_path}", *SCORED]
    arguments += ["--optimizer.lr=3", "--keep_last=1", "--validation.patience=2", "--log_freq=1"]
    run([*arguments, "--steps=1", "--optimizer.lr=1", "--seed=1"])
    shutil.rmtree(tmp_path / "checkpoints/000001")  # as if the first step had run out of memory
    run([*arguments, "--steps=1"])
    shutil.rmtree(tmp_path / "checkpoints/000001")
    run([*arguments, "--steps=9"])
    assert (series(tmp_path, "step"), saved_steps(tmp_path), best_step(tmp_path)) == ([0, 1, 2], [0, 2], 0)
    assert distance(weights(tmp_path, "best"), weights(base)) == 0
    closing = capsys.readouterr().out.rpartition("Finished")[2]
    assert f"The policy is in {tmp_path}/checkpoints/best/policy\n" in closing
    assert f"Standing still scores {metrics(tmp_path)[0]['val/action_error_still']:.4g}" in closing

    run([*arguments, "--steps=1", "--validation.at_start=false", f"--output_dir={tmp_path}/unscored"])
    assert saved_steps(tmp_path / "unscored") == series(tmp_path / "unscored", "step") == [1]


@pytest.mark.parametrize("saves", [True, False])
def test_after_an_early_stop_the_caller_and_the_hub_get_the_best(vectors, tmp_path, saves):
    arguments = ["--dataset.eval_split=0.3", "--eval_steps=1", "--validation.patience=2"]
    config = parse_train(flags(vectors, tmp_path / "run", *arguments, f"--save_checkpoint={saves}"))
    config.policy = parse_train([f"--config_path={run(flags(vectors, tmp_path / 'a', '--steps=1'))}"]).policy
    config.policy.push_to_hub, config.policy.repo_id = saves, "someone/policy"
    model, seen = config.policy.build(), {}

    class Copies(Callback):
        def on_step(self, run):
            seen[run.step] = {name: value.clone() for name, value in run.policy.state_dict().items()}

    with (
        scripted_errors(),
        mock.patch("huggingface_hub.get_token", return_value="token"),
        mock.patch("paceline.training.session.upload_policy") as upload,
    ):
        train(config, policy=model, callbacks=[Copies()])
    assert list(seen) == [1, 2, 3, 4]
    torch.testing.assert_close(model.state_dict(), seen[2], rtol=0, atol=0)
    assert [call.args[0].resolve().parent.name for call in upload.call_args_list] == ["000002"] * saves


@pytest.mark.parametrize(
    "change",
    [
        ["--max_eval_samples=3"],
        ["--validation.best_metric=val/loss"],
        ["--allow_changes=true", "--policy.n_action_steps=1"],
    ],
    ids=lambda change: change[-1],
)
def test_scores_measured_otherwise_dont_carry_over(base, vectors, tmp_path, change):
    folder, old = shutil.copytree(base, tmp_path / "run", symlinks=True), best_step(base)
    patience = f"--validation.patience={6 - old}"
    run(flags(vectors, folder, *SCORED, "--keep_last=1", "--steps=7", patience))
    assert series(folder, "step")[-1] == 6
    run(flags(vectors, folder, *SCORED, "--keep_last=1", "--steps=7", patience, *change))

    always = run(flags(vectors, tmp_path / "always", *SCORED, "--steps=7", *change))
    metric = board(always)["metric"]
    expected = {step: series(always, metric)[step - 1] for step in (old, 6, 7)}
    assert {row["step"]: row[metric] for row in board(folder)["rows"]} == pytest.approx(expected)
    assert best_step(folder) == min(expected, key=expected.get)
    assert saved_steps(folder) == sorted({old, best_step(folder), 7})


@pytest.mark.slow
def test_sharded_ranks_score_the_old_best_as_one_rank_did(base, vectors, tmp_path):
    folder, old = shutil.copytree(base, tmp_path / "run", symlinks=True), best_step(base)
    (folder / "scores.json").unlink()
    run_all(2, [(flags(vectors, folder, *SCORED, "--steps=7", "--batch_size=4", FSDP),)])
    assert board(folder)["rows"][0] == pytest.approx(board(base)["rows"][old - 1], rel=1e-4)


def test_a_best_from_before_the_average_is_scored_by_its_own_weights(base, vectors, tmp_path):
    folder = shutil.copytree(base, tmp_path / "run", symlinks=True)
    run(flags(vectors, folder, *SCORED, "--steps=7", "--ema.enable=true", "--allow_changes=true"))
    assert board(folder)["measure"]["weights"] == "pretrained_model_ema"
    assert board(folder)["rows"][0] == pytest.approx(board(base)["rows"][best_step(base) - 1])


@pytest.mark.parametrize("is_sound", [True, False])
def test_an_old_best_needs_only_its_weights(base, vectors, tmp_path, is_sound):
    folder, old = shutil.copytree(base, tmp_path / "run", symlinks=True), best_step(base)
    (folder / "scores.json").unlink()
    if is_sound:
        shutil.rmtree(folder / "checkpoints/best/training_state")
    else:
        overwrite(folder / "checkpoints/best/pretrained_model/model.safetensors")
    run(flags(vectors, folder, *SCORED, "--keep_last=1"))
    assert (best_step(folder), saved_steps(folder)) == (old if is_sound else 6, [old, 6])


def test_the_best_stays_while_nothing_is_scored(vectors, tmp_path):
    simulated = ["--env.type=gym", "--env.task=tests.envs.toy_envs:Drift-v0", "--eval.n_videos=0"]
    simulated += ['--rename_map={"observation.goal.pose": "observation.environment_state"}']

    data = make_dataset(tmp_path / "data", cameras=(), env_state=True, state_dim=2, action_dim=2, env_dim=6)
    arguments = flags(data, tmp_path / "run", *simulated, "--eval.use_async_envs=false", "--keep_last=1")
    arguments.append("--env.episode_length=3")
    folder = run([*arguments, "--steps=1", "--eval.n_episodes=1"])
    run([*arguments, "--steps=2", "--env_eval_freq=0"])
    assert (best_step(folder), saved_steps(folder)) == (1, [1, 2])
    run([*arguments, "--steps=3", "--eval.n_episodes=2"])
    again = json.loads((folder / "rescored/eval/step_000001/eval_info.json").read_text())["overall"]
    assert (again["n_episodes"], board(folder)["rows"][0]["eval/avg_sum_reward"]) == (
        2,
        again["avg_sum_reward"],
    )
    assert 1 in saved_steps(folder)
    run([*arguments, "--steps=4", "--eval.n_episodes=2", "--eval.max_episode_steps=1"])
    assert again["avg_sum_reward"] not in [row["eval/avg_sum_reward"] for row in board(folder)["rows"]]
