"""Adding noise, and removing it by DDPM (Ho et al., 2020) or DDIM (Song et al., 2021)."""

from collections.abc import Callable
from math import sqrt

import numpy as np
import torch
from torch import Tensor, nn

from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.interface import Draws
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

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.config = config
        shares = signal_shares(config)
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        steps = config.num_inference_steps or config.num_train_timesteps
        self.levels = [step * (config.num_train_timesteps // steps) for step in reversed(range(steps))]
        # On the host, so that sampling never waits for the device. The last step ends at pure signal.
        self._path = [*shares[self.levels].tolist(), 1.0]

    def add_noise(self, clean: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        share = self.shares[levels][:, None, None]
        return share.sqrt() * clean + (1 - share).sqrt() * noise

    def sample_draws(self, shape: tuple[int, ...]) -> dict[str, Draw]:
        draws = {"noise": Draw("normal", shape)}
        if self.config.noise_scheduler_type == "DDPM" and len(self.levels) > 1:
            draws["step_noise"] = Draw("normal", (len(self.levels) - 1, *shape))
        return draws

    def sample(self, denoiser: Callable[[Tensor, Tensor], Tensor], draws: Draws) -> Tensor:
        """Walk from pure noise to a clean sample. `denoiser` takes the sample and its level (B,)."""
        x = draws["noise"]
        for step, level in enumerate(self.levels):
            now, then = self._path[step : step + 2]
            clean, noise = self._separate(x, denoiser(x, torch.full((len(x),), level, device=x.device)), now)
            if step == len(self.levels) - 1:
                x = clean
            elif self.config.noise_scheduler_type == "DDIM":
                x = sqrt(then) * clean + sqrt(1 - then) * noise
            else:
                beta = 1 - now / then
                mean = (sqrt(then) * beta * clean + sqrt(1 - beta) * (1 - then) * x) / (1 - now)
                x = mean + sqrt(beta * (1 - then) / (1 - now)) * draws["step_noise"][:, step]
        return x

    def _separate(self, x: Tensor, prediction: Tensor, share: float) -> tuple[Tensor, Tensor]:
        """The clean sample and the noise that `x` is made of, according to the denoiser."""
        if self.config.prediction_type == "epsilon":
            clean, noise = (x - sqrt(1 - share) * prediction) / sqrt(share), prediction
        else:
            clean, noise = prediction, (x - sqrt(share) * prediction) / sqrt(1 - share)
        bound = self.config.clip_sample_range
        return clean.clamp(-bound, bound) if self.config.clip_sample else clean, noise
