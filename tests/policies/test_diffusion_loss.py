"""Diffusion's absolute errors and scaled noise: settings that LeRobot's files have no place for."""

import json

import pytest
import torch

import paceline
from paceline.errors import UserError
from paceline.features import ACTION, pad_key
from paceline.rng import draw
from tests.data.synthetic import make_dataset
from tests.policies.tiny import make_batch, make_config, mean_loss
from tests.training.support import assert_identical, flags, metrics, run

OURS = ("--policy.loss_type=l1", "--policy.training_noise_scale=2")


@pytest.mark.parametrize(("loss_type", "expected"), [("mse", 9), ("l1", 3)])
def test_the_loss_of_a_miss_by_three(loss_type, expected):
    config = make_config(
        "diffusion", loss_type=loss_type, prediction_type="sample", do_mask_loss_for_padding=True
    )
    policy, batch = config.build(), make_batch(config)
    for parameter in policy.unet.head.parameters():
        torch.nn.init.zeros_(parameter)
    batch[ACTION] = (3 * batch[ACTION].sign()).masked_fill(batch[pad_key(ACTION)][..., None], 50)
    draws = draw(policy.loss_draws(), seed=0, step=0, first=0, count=3)
    assert mean_loss(policy, batch, draws).item() == expected


@pytest.mark.parametrize("prediction_type", ["sample", "epsilon"])
def test_scaled_noise_is_what_the_denoiser_gets_and_is_to_find(prediction_type):
    def policy(scale):
        torch.manual_seed(0)
        return make_config("diffusion", training_noise_scale=scale, prediction_type=prediction_type).build()

    plain, scaled = policy(1), policy(2)
    batch, keys = make_batch(plain.config), {"seed": 0, "step": 0, "first": 0, "count": 3}
    draws = draw(plain.loss_draws(), **keys)
    assert scaled(batch, draws) == plain(batch, draws | {"noise": 2 * draws["noise"]}) != plain(batch, draws)
    draws = draw(plain.predict_draws(), **keys)
    assert torch.equal(scaled.predict(batch, draws), plain.predict(batch, draws))


def test_they_outlast_a_resume_and_a_fine_tune_and_stay_out_of_lerobots_config(tmp_path):
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    whole = run(flags(data, tmp_path / "whole", *OURS, kind="diffusion"))
    saved = whole / "checkpoints/last/pretrained_model"
    config, theirs = (json.loads((saved / name).read_text()) for name in ("config.json", "train_config.json"))
    assert not {"loss_type", "training_noise_scale"} & {*config, *theirs["policy"]}
    refusal = theirs["dataloader_multiprocessing_context"]
    assert refusal.endswith("LeRobot lacks --policy.loss_type, --policy.training_noise_scale")

    cut = run(flags(data, tmp_path / "cut", *OURS, "--save_freq=3", kind="diffusion"))
    (cut / "checkpoints/000006").rename(tmp_path / "aside")
    first = cut / "checkpoints/000003/pretrained_model/train_config.json"
    assert_identical(run([f"--config_path={first}", "--resume=true"]), whole)

    tuning = [f"--policy.path={whole}", f"--dataset.root={data}", "--steps=1", "--policy.device=cpu"]
    assert "loss/l1" in metrics(run([*tuning, f"--output_dir={tmp_path / 'tuned'}"]))[-1]
    assert paceline.load_config(whole).training_noise_scale == 2

    with pytest.raises(UserError, match=r"trained with --policy.training_noise_scale=2"):
        run(flags(data, tmp_path / "forgets", f"--policy.pretrained_path={whole}", kind="diffusion"))
    for policy in (None, {"loss_type": "L1"}, {"training_noise_scale": "two"}):
        (saved / "paceline_config.json").write_text(json.dumps({"policy": policy}))
        with pytest.raises(UserError, match=r"paceline_config\.json is damaged"):
            paceline.load_config(saved)
