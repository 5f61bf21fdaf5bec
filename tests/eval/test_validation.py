"""Held-out loss and action error, against a reckoning by hand, and scoring during training."""

import contextlib
import json
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.config.dataset import DatasetConfig
from paceline.config.train import TrainConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.distributed.shared_work import ScoringAbandoned
from paceline.distributed.world import join_world
from paceline.errors import PacelineError
from paceline.eval.action_error import evenly_spaced
from paceline.eval.validation import Validation
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.inference.interface import Situation
from paceline.rng import draw
from paceline.training.run import train
from tests.data.synthetic import all_stats, make_dataset, make_episodes
from tests.eval.support import DRIFT, DRIFT_NAMES, make_predictor
from tests.policies.tiny import TINY

CONTENT = {
    "lengths": (12, 9, 8, 13),
    "cameras": (),
    "env_state": True,
    "state_dim": 2,
    "env_dim": 16,
    "action_dim": 2,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "set", **CONTENT)


def validate(root, folder, kind, stopping=lambda: False, **settings):
    source = DatasetConfig(root=str(root), eval_split=0.5)
    dataset = open_dataset(source)
    predictor = make_predictor(kind, dataset.features, all_stats(dataset))
    config = TrainConfig(predictor.policy.config, source, **settings)
    with (
        join_world("cpu") as world,
        contextlib.closing(Validation(config, world, config.policy, dataset)) as validation,
    ):
        scores = validation.score(predictor, 3, folder, stopping)
    return scores, predictor, dataset


@pytest.mark.parametrize(("kind", "dropped"), [("act", 0), ("diffusion", 1)])
def test_action_error_is_the_mean_over_executed_actions(root, tmp_path, kind, dropped):
    scores, predictor, _ = validate(root, tmp_path, kind, batch_size=5)
    policy, errors, position = predictor.policy.eval(), [], 0
    for episode in make_episodes(**CONTENT)[2:]:
        for now in range(len(episode[ACTION]) - dropped):
            history = [{key: episode[key][t] for key in (STATE, ENV_STATE)} for t in (max(0, now - 1), now)]
            batch = predictor._batch([Situation(history, "", 0, 0)])
            noise = draw(policy.predict_draws(), seed=1000, step=0, first=position, count=1)
            demonstrated = episode[ACTION][now : now + 4]
            with torch.no_grad():
                errors.extend(predictor.actions(batch, noise)[0, : len(demonstrated)].numpy() - demonstrated)
            position += 1
    expected = np.abs(errors).mean(0)
    assert [scores[f"val/action_error/joint_{i}"] for i in range(2)] == pytest.approx(expected, rel=1e-4)
    anchors = np.concatenate(
        [each[ACTION][: len(each[ACTION]) - dropped] for each in make_episodes(**CONTENT)]
    )
    assert scores["val/action_error"] == pytest.approx((expected / anchors.std(0)).mean(), rel=1e-4)

    record = json.loads((tmp_path / "validation" / "step_000003.json").read_text())
    assert (record["n_samples"], len(record["examples"])) == (position, 4)
    actions = np.concatenate([episode[ACTION] for episode in make_episodes(**CONTENT)])
    for example in record["examples"]:
        assert np.shape(example["predicted"]) == np.shape(example["demonstrated"])
        first = np.flatnonzero((actions == example["demonstrated"][0]).all(1))[0]
        assert first >= 21
        assert example["demonstrated"] == actions[first : first + len(example["predicted"])].tolist()


def test_acts_loss_is_the_normalized_error_over_unpadded_actions(root, tmp_path):
    scores, predictor, dataset = validate(root, tmp_path, "act", batch_size=4)
    samples = dataset.held_out.samples(predictor.policy.config.windows())
    batch = predictor.processor(samples.gather(np.arange(len(samples))))
    with torch.no_grad():
        errors = predictor.policy.eval().predict(batch, {}) - batch[ACTION]
    assert batch["action_is_pad"].any()
    assert scores["val/loss/l1"] == pytest.approx(
        errors[~batch["action_is_pad"]].abs().mean().item(), rel=1e-5
    )
    assert scores["val/loss"] == pytest.approx(scores["val/loss/l1"] + 10 * scores.get("val/loss/kl", 0))


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_scores_dont_depend_on_the_batch_size(root, tmp_path, kind):
    whole, split = (validate(root, tmp_path, kind, batch_size=size)[0] for size in (64, 4))
    assert split == pytest.approx(whole, rel=1e-5)


def test_max_eval_samples_spreads_over_all_the_data():
    assert evenly_spaced(100, 4).tolist() == [12, 37, 62, 87]
    assert evenly_spaced(3, 0).tolist() == evenly_spaced(3, 10).tolist() == [0, 1, 2]


def train_flags(root, folder, kind, **fields):
    policy = [f"--policy.{name}={json.dumps(value)}" for name, value in (TINY[kind] | fields).items()]
    data = [f"--dataset.root={root}", "--dataset.eval_split=0.5", f"--output_dir={folder}"]
    return [f"--policy.type={kind}", *policy, *data, "--steps=4", "--global_batch_size=4", "--log_freq=1"]


SCORING = ["--env.type=pusht", "--env.episode_length=10", "--eval.n_episodes=3", "--eval.n_videos=0"]
SCORING += [
    "--eval.use_async_envs=false",
    "--env_eval_freq=2",
    "--eval_steps=2",
    "--validation.at_start=true",
]


def final_weights(folder):
    return load_file(folder / "checkpoints" / "last" / "pretrained_model" / "model.safetensors")


def scores_by_step(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    scores = {
        line["step"]: {k: v for k, v in line.items() if k.startswith(("val/", "eval/"))} for line in lines
    }
    return {step: values for step, values in scores.items() if values}


def test_scoring_never_changes_the_training_that_follows(root, tmp_path):
    train(parse_train(train_flags(root, tmp_path / "plain", "act", dropout=0.3)))
    train(parse_train([*train_flags(root, tmp_path / "scored", "act", dropout=0.3), *SCORING]))
    assert list(scores_by_step(tmp_path / "scored")) == [0, 2, 4]
    torch.testing.assert_close(
        final_weights(tmp_path / "scored"), final_weights(tmp_path / "plain"), rtol=0, atol=0
    )


def test_two_sharded_ranks_score_uneven_shares_as_one_rank_does(root, tmp_path):
    for name, layout in {"one": [], "two": ["--nproc=2", "--parallelism.dp_shard=2"]}.items():
        train(parse_train([*train_flags(root, tmp_path / name, "diffusion"), *SCORING, *layout]))
    one, two = scores_by_step(tmp_path / "one"), scores_by_step(tmp_path / "two")
    assert list(two) == [0, 2, 4]
    for step, scores in one.items():
        assert scores["eval/n_episodes"] == 3
        assert two[step] == pytest.approx(scores, rel=1e-4)


def test_a_mismatch_with_the_simulator_is_refused_before_the_first_step(root, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["train", *train_flags(root, tmp_path / "run", "act"), "--env.type=demo"])
    assert exit_.value.code == 2
    assert "The policy reads observation.environment_state" in capsys.readouterr().err
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_stop_request_abandons_validation_between_batches(root, tmp_path):
    answers = iter([False, True])
    with pytest.raises(ScoringAbandoned):
        validate(root, tmp_path, "act", lambda: next(answers), batch_size=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_signal_during_a_rollout_saves_the_step_and_the_resume_scores_it(tmp_path, nproc):
    # With two ranks, the one episode is rank 0's, and so is the signal.
    root, run = make_dataset(tmp_path / "set", **CONTENT | {"env_dim": 6}), tmp_path / "run"
    kwargs = {"on_step": "signal and hang", "note": str(tmp_path / "note")}
    flags = [*train_flags(root, run, "act"), "--env.type=gym", f"--env.task={DRIFT.task}", f"--nproc={nproc}"]
    flags += [f"--env.kwargs={json.dumps(kwargs)}", f"--rename_map={json.dumps(DRIFT_NAMES)}"]
    flags += ["--eval.n_episodes=1", "--env_eval_freq=2"]
    (tmp_path / "note.armed").touch()
    with pytest.raises(PacelineError) as stopped:
        train(parse_train(flags))
    assert stopped.value.exit_code == 128 + signal.SIGUSR1
    assert (run / "checkpoints" / "last").resolve().name == "000002"
    assert not scores_by_step(run)
    assert not list(run.glob("eval/*/eval_info.json"))

    (tmp_path / "note.armed").unlink()
    train(parse_train(flags))
    assert [step for step, scores in scores_by_step(run).items() if "eval/pc_success" in scores] == [2, 4]
