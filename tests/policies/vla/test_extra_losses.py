"""Extra losses on a VLA, beside the cache of frozen outputs and LoRA."""

import pytest
import torch

import paceline
from paceline.features import ACTION
from paceline.rng import draw
from tests.api.test_extra_losses import BOTH, heads
from tests.policies.vla.runs import flags, write_base
from tests.policies.vla.tiny import make_stats, raw_batch, scrambled, tiny_config
from tests.training.support import run, series


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_they_get_the_actions_that_the_velocity_points_to(kind, vlm):
    config = tiny_config(kind, vlm)
    policy, processor = scrambled(config.build()).train(), config.build_processor(make_stats(config))
    batch = processor(processor.on_host(raw_batch(config, size=2)))
    batch["action_is_pad"] = torch.zeros_like(batch["action_is_pad"])
    draws = draw(policy.loss_draws(), seed=0, step=0, first=0, count=2)
    time = draws["time"] ** (1 / policy.time_alpha) * policy.time_scale + policy.time_offset

    def as_velocity(batch, actions, features):
        assert features.shape == (2, config.chunk_size, policy.extra_losses.width)
        return ((actions - batch[ACTION]) / time[:, None, None]).square().sum((1, 2))

    policy.extra_losses.add("again", as_velocity, 1)
    sums = policy(batch, draws)
    assert sums["again"].item() == pytest.approx(sums["loss"].item(), rel=1e-3)


@pytest.mark.slow
def test_a_lora_run_exports_no_head(data, vlm, tmp_path):
    base = write_base(tmp_path / "base", "smolvla", vlm)
    folder = run(flags(data, base, tmp_path / "run", "--steps=3", "--peft.r=2", "--ema.enable=true", BOTH))
    assert len(heads(folder)) == 2
    assert min(series(folder, "loss/FirstAction")) > 0
    for part in ("pretrained_model", "pretrained_adapter"):
        assert paceline.load_policy(folder / "checkpoints/last" / part).config.type == "smolvla"
