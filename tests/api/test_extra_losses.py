"""A loss of one's own on a built-in policy."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import paceline
from examples.extra_losses import FirstAction, smoothness
from paceline.cli.flags import parse_train
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.policies.diffusion.noise import NoiseSchedule
from paceline.rng import draw
from tests.data.synthetic import make_dataset
from tests.policies.tiny import TINY, make_batch, make_config
from tests.training.support import (
    FSDP,
    assert_identical,
    distance,
    flags,
    loss_gap,
    metrics,
    narrow_resnet,
    run,
    run_all,
    series,
    update_gap,
    weights,
)

BOTH = "--extra_losses={examples.extra_losses:smoothness: 0.5, examples.extra_losses:FirstAction: 2}"
SGD = ("--optimizer.type=sgd", "--optimizer.lr=1e-2", "--scheduler.type=constant", "--global_batch_size=8")


def heads(folder):
    tensors = load_file(folder / "checkpoints/last/training_state/tensors.safetensors")
    return {name: value for name, value in tensors.items() if name.startswith("extra_losses/")}


def train(data, folder, losses, kind="act", **changes):
    return paceline.train(
        replace(parse_train(flags(data, folder, kind=kind)), extra_losses=losses, **changes)
    )


@pytest.mark.parametrize("kind", TINY)
def test_they_train_the_policy_and_stay_out_of_its_checkpoint(vectors, kind, tmp_path):
    common = (*SGD, "--ema.enable=true", "--dataset.eval_split=0.3", "--save_freq=3")
    plain = run(flags(vectors, tmp_path / "plain", *common, kind=kind))
    extra = run(flags(vectors, tmp_path / "extra", *common, BOTH, kind=kind))
    first = metrics(extra)[0]
    added = 0.5 * first["loss/smoothness"] + 2 * first["loss/FirstAction"]
    assert first["loss"] == pytest.approx(series(plain)[0] + added)
    assert metrics(extra)[-1].keys() - metrics(plain)[-1].keys() == {"loss/smoothness", "loss/FirstAction"}
    for part in ("pretrained_model", "pretrained_model_ema"):
        assert distance(weights(extra, part=part), weights(plain, part=part)) > 1e-3  # of the same names
    saved = extra / "checkpoints/last/pretrained_model"
    assert json.loads((saved / "config.json").read_text())["type"] == kind
    assert paceline.load_policy(extra).act({STATE: [0.0] * 4, ENV_STATE: [0.0] * 5}).shape == (3,)

    resumed = shutil.copytree(extra, tmp_path / "resumed", symlinks=True)
    shutil.rmtree(resumed / "checkpoints/000006")
    with pytest.raises(UserError, match=r"smoothness was 0\.5 and is now null"):
        run(flags(vectors, resumed, *common, kind=kind))
    assert_identical(run(flags(vectors, resumed, *common, BOTH, kind=kind)), extra)

    with pytest.raises(UserError, match="importing those would run their code"):
        parse_train([f"--config_path={saved}"])
    assert len(parse_train([f"--config_path={saved}", "--trust_remote_code=true"]).extra_losses) == 2


@pytest.mark.slow
def test_the_same_on_any_topology(vectors, tmp_path):
    def arguments(kind, name, *extra):
        return flags(vectors, tmp_path / f"{kind}-{name}", *SGD, BOTH, "--steps=20", *extra, kind=kind)

    layouts = {"ddp": ["--gradient_accumulation_steps=2"], "fsdp": [FSDP]}
    run_all(2, [(arguments(kind, name, *extra),) for kind in TINY for name, extra in layouts.items()])
    for kind in TINY:
        one, start = (
            run(arguments(kind, "one")),
            run(arguments(kind, "start", "--optimizer.lr=0", "--steps=1")),
        )
        for folder in (tmp_path / f"{kind}-{name}" for name in layouts):
            assert loss_gap(folder, one) < 1e-4
            assert update_gap(folder, one, weights(start)) < 1e-3
            assert distance(heads(folder), heads(one)) < 1e-3 * distance(heads(one), heads(start))


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample"])
def test_a_perfect_denoiser_gives_them_the_demonstrated_actions(prediction_type):
    config = make_config("diffusion", prediction_type=prediction_type, clip_sample_range=2.0)
    schedule, actions = NoiseSchedule(config), make_batch(config)[ACTION]
    draws = draw(config.build().loss_draws(), seed=0, step=0, first=0, count=3)
    noisy = schedule.add_noise(actions, draws["noise"], draws["level"])
    prediction = draws["noise"] if prediction_type == "epsilon" else actions
    estimate = schedule.estimate(noisy, prediction, draws["level"])
    torch.testing.assert_close(estimate, actions.clamp(-2, 2), atol=1e-3, rtol=0)


class Locate(nn.Module):
    reads = (ENV_STATE,)

    def __init__(self, config, width):
        super().__init__()
        self.head = nn.Linear(width, 5)

    def forward(self, batch, actions, features):
        return (self.head(features.mean(1)) - batch[ENV_STATE]).square().mean(1)


def test_a_head_may_read_a_label_that_the_policy_doesnt(vectors, tmp_path):
    data = make_dataset(tmp_path / "data", lengths=(8,), env_state=True)
    config = parse_train(flags(data, tmp_path / "run", "--steps=2"))
    config.policy.input_features = {
        "observation.images.top": paceline.Feature(paceline.FeatureType.VISUAL, (3, 32, 32))
    }
    config.extra_losses = {Locate: 1}
    with narrow_resnet():
        folder = paceline.train(config)
    assert min(series(folder, "loss/Locate")) > 0
    assert ENV_STATE not in paceline.load_config(folder).input_features
    with pytest.raises(
        UserError, match="vectors of the data that the policy doesn't read itself: there are none"
    ):
        train(vectors, tmp_path / "reads", {Locate: 1})


def kl(batch, actions, features):
    return actions.mean((1, 2))


def mean(batch, actions, features):
    return actions.mean()


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({mean: 1}, r"mean returns the shape \(\). Return one value for each sample"),
        ({kl: 1}, "name of the extra loss kl is taken"),
        ({nn.MSELoss(): 1}, "has an instance of MSELoss"),
        ({smoothness: 1, "other:smoothness": 1}, "Two extra losses are named smoothness"),
        ({FirstAction: "much"}, "Give a number"),
        ({"examples.extra_losses:missing": 1}, "can't be imported"),
        ({"examples.extra_losses": 1}, "is no function or class"),
    ],
)
def test_mistakes_are_named(vectors, tmp_path, losses, message):
    with pytest.raises(UserError, match=message):
        train(vectors, tmp_path, losses)


def test_a_policy_of_ones_own_is_refused(vectors, tmp_path):
    with pytest.raises(UserError, match="add the loss to forward"):
        paceline.train(paceline.TrainConfig(extra_losses={smoothness: 1}), policy=nn.Linear(1, 1))
