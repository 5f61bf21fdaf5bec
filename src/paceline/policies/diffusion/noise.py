"""Adding noise, and removing it by DDPM (Ho et al., 2020) or DDIM (Song et al., 2021)."""

from collections.abc import Callable
from itertools import pairwise
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.interface import Draws
from paceline.policies.scan import Column, scan
from paceline.rng import Draw


def signal_shares(config: DiffusionConfig) -> np.ndarray:
    """The papers' ᾱ: the share of the variance that is still signal at each noise level."""
    levels, start, end = config.num_train_timesteps, config.beta_start, config.beta_end
    if config.beta_schedule == "linear":
        betas = np.linspace(start, end, levels)
    elif config.beta_schedule == "scaled_linear":
        betas = np.linspace(sqrt(start), sqrt(end), levels) ** 2
    elif config.beta_schedule == "sigmoid":
        betas = start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, levels)))
    else:
        shares = np.cos((np.linspace(0, 1, levels + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - shares[1:] / shares[:-1], 0.999)
    # Rounded as in diffusers, with which the published checkpoints were trained.
    return np.cumprod(1 - betas.astype(np.float32), dtype=np.float64).astype(np.float32)


class NoiseSchedule(nn.Module):
    shares: Tensor
    step_spreads: Tensor

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.config = config
        shares = signal_shares(config)
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        steps = config.num_inference_steps or config.num_train_timesteps
        self.levels = [step * (config.num_train_timesteps // steps) for step in reversed(range(steps))]
        # On the host, so that sampling never waits for the device. The last step ends at pure signal.
        self._path = [*shares[self.levels].tolist(), 1.0]
        self._is_implicit = config.noise_scheduler_type == "DDIM"
        spreads = [sqrt((1 - now / then) * (1 - then) / (1 - now)) for now, then in pairwise(self._path[:-1])]
        self.register_buffer("step_spreads", torch.tensor(spreads), persistent=False)
        self.scan = scan  # an attribute so that, like a layer, it can be replaced from outside

    def add_noise(self, clean: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        share = self.shares[levels][:, None, None]
        return share.sqrt() * clean + (1 - share).sqrt() * noise

    def estimate(self, noisy: Tensor, prediction: Tensor, levels: Tensor) -> Tensor:
        """The clean sample according to the denoiser, as the sampler would take it."""
        config, share = self.config, self.shares[levels][:, None, None]
        if config.prediction_type == "epsilon":
            prediction = (noisy - (1 - share).sqrt() * prediction) / share.sqrt()
        bound = config.clip_sample_range
        return prediction.clamp(-bound, bound) if config.clip_sample else prediction

    def sample_draws(self, shape: tuple[int, ...]) -> dict[str, Draw]:
        draws = {"noise": Draw("normal", shape)}
        if not self._is_implicit and len(self.levels) > 1:
            draws["step_noise"] = Draw("normal", (len(self.levels) - 1, *shape))
        return draws

    def sample(self, denoiser: Callable[[Tensor, Tensor], Tensor], draws: Draws) -> Tensor:
        """Walk from pure noise to a clean sample. `denoiser` takes the sample and its level (B,)."""
        config = self.config
        if config.sampling_temperature != 1:
            draws = {name: config.sampling_temperature * noise for name, noise in draws.items()}

        def step(x: Tensor, level: float, signal: float, spread: float, *mix: float) -> Tensor:
            prediction = denoiser(x, x.new_ones(len(x)) * level)
            if config.prediction_type == "epsilon":
                clean, noise = (x - spread * prediction) / signal, prediction
            else:
                clean, noise = prediction, (x - signal * prediction) / spread
            if config.clip_sample:
                clean = clean.clamp(-config.clip_sample_range, config.clip_sample_range)
            of_clean, of_rest, *fresh = mix
            mean = of_clean * clean + of_rest * (noise if self._is_implicit else x)
            return mean + fresh[0] if fresh else mean

        rows = [
            (level, sqrt(now), sqrt(1 - now), *self._mix(now, then))
            for level, (now, then) in zip(self.levels, pairwise(self._path), strict=True)
        ]
        columns: list[Column] = list(zip(*rows, strict=True))
        if "step_noise" in draws:
            # The last step adds none.
            fresh = F.pad(draws["step_noise"] * self.step_spreads[:, None, None], (0, 0, 0, 0, 0, 1))
            columns.append(fresh.transpose(0, 1))
        return self.scan(step, draws["noise"], *columns)

    def _mix(self, now: float, then: float) -> tuple[float, float]:
        """The next sample's shares of the clean one, and of the noise (DDIM) or the present one (DDPM)."""
        if self._is_implicit:
            return sqrt(then), sqrt(1 - then)
        beta = 1 - now / then
        return sqrt(then) * beta / (1 - now), sqrt(1 - beta) * (1 - then) / (1 - now)
