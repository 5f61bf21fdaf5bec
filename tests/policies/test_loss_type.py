"""Diffusion's absolute errors, a setting that LeRobot's files have no place for."""

import json

import pytest
import torch

import paceline
from paceline.features import ACTION, pad_key
from paceline.rng import draw
from tests.data.synthetic import make_dataset
from tests.policies.tiny import make_batch, make_config, mean_loss
from tests.training.support import assert_identical, flags, metrics, run

L1 = "--policy.loss_type=l1"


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


def test_it_outlasts_a_resume_and_a_fine_tune_and_stays_out_of_lerobots_config(tmp_path):
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    whole = run(flags(data, tmp_path / "whole", L1, kind="diffusion"))
    saved = whole / "checkpoints/last/pretrained_model"
    assert "loss_type" not in json.loads((saved / "config.json").read_text())
    theirs = json.loads((saved / "train_config.json").read_text())
    assert "loss_type" not in theirs["policy"]
    assert theirs["dataloader_multiprocessing_context"].endswith("LeRobot lacks --policy.loss_type")

    cut = run(flags(data, tmp_path / "cut", L1, "--save_freq=3", kind="diffusion"))
    (cut / "checkpoints/000006").rename(tmp_path / "aside")
    first = cut / "checkpoints/000003/pretrained_model/train_config.json"
    assert_identical(run([f"--config_path={first}", "--resume=true"]), whole)

    tuning = [f"--policy.path={whole}", f"--dataset.root={data}", "--steps=1", "--policy.device=cpu"]
    assert "loss/l1" in metrics(run([*tuning, f"--output_dir={tmp_path / 'tuned'}"]))[-1]
    assert paceline.load_config(whole, loss_type="mse").loss_type == "mse"
