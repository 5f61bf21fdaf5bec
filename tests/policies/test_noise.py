"""DDPM and DDIM against diffusers."""

from unittest import mock

import pytest
import torch

from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.diffusion.noise import NoiseSchedule
from paceline.rng import draw

SCHEDULES = ("squaredcos_cap_v2", "linear", "scaled_linear")


def denoiser(x, levels):
    return (x * 0.7 + levels[:, None, None] / 100).tanh()


@pytest.mark.parametrize(
    ("sampler", "beta_schedule"),
    [(each, beta) for each in ("DDPM", "DDIM") for beta in SCHEDULES] + [("DDPM", "sigmoid")],
)
@pytest.mark.parametrize("steps", [None, 7, 1])
@pytest.mark.parametrize(
    ("prediction_type", "clip_sample"), [("epsilon", True), ("epsilon", False), ("sample", True)]
)
def test_same_as_diffusers(sampler, beta_schedule, steps, prediction_type, clip_sample):
    diffusers = pytest.importorskip("diffusers")
    shared = {
        "num_train_timesteps": 100,
        "beta_schedule": beta_schedule,
        "prediction_type": prediction_type,
        "clip_sample": clip_sample,
        "clip_sample_range": 0.6,
    }
    ours = NoiseSchedule(DiffusionConfig(noise_scheduler_type=sampler, num_inference_steps=steps, **shared))
    theirs = getattr(diffusers, f"{sampler}Scheduler")(**shared)
    draws = draw(ours.sample_draws((4, 2)), seed=0, step=0, first=0, count=3)
    x, levels = draws["noise"], torch.tensor([0, 50, 99])
    torch.testing.assert_close(ours.add_noise(x.cos(), x, levels), theirs.add_noise(x.cos(), x, levels))

    theirs.set_timesteps(steps or 100)
    noise = draws["step_noise"].unbind(1) if "step_noise" in draws else []
    with mock.patch("torch.randn", side_effect=noise) as randn:
        for level in theirs.timesteps:
            x = theirs.step(denoiser(x, level.expand(3)), level, x).prev_sample
    assert randn.call_count == len(noise)
    torch.testing.assert_close(ours.sample(denoiser, draws), x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sampler", ["DDPM", "DDIM"])
def test_a_temperature_scales_the_spread_of_the_samples(sampler):
    def samples(temperature):
        config = DiffusionConfig(
            noise_scheduler_type=sampler, clip_sample=False, sampling_temperature=temperature
        )
        schedule = NoiseSchedule(config)

        def exact(x, levels):
            """The noise to expect in `x`, where the data is normal with a mean of 3 and a deviation of 1."""
            share = schedule.shares[levels.long()][:, None, None]
            return (1 - share).sqrt() * (x - 3 * share.sqrt())

        return schedule.sample(exact, draw(schedule.sample_draws((4, 2)), seed=0, step=0, first=0, count=200))

    for temperature in (0, 0.3, 1):
        drawn = samples(temperature)
        assert (drawn.mean(), drawn.std()) == pytest.approx((3, temperature), abs=0.08)
