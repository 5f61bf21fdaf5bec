"""Loss scaling, clipping and the skipping of non-finite steps, all decided on the device."""

import torch
from torch import Tensor

from paceline.config.parallel import GradScalerConfig


class GradientGuard:
    """The norm that it judges is that of the reduced gradient, so all ranks decide alike."""

    def __init__(
        self, clip_norm: float, scales_loss: bool, device: torch.device, scaler: GradScalerConfig
    ) -> None:
        self._clip_norm, self.scales_loss, self._scaler = clip_norm, scales_loss, scaler
        self.scale = torch.full((), float(self._scaler.init_scale) if scales_loss else 1.0, device=device)
        self.skipped, self._streak, self.longest_streak, self._clean = (
            torch.zeros((), dtype=torch.int64, device=device) for _ in range(4)
        )

    @property
    def state(self) -> dict[str, Tensor]:
        scaler = {"loss_scale": self.scale, "steps_at_scale": self._clean} if self.scales_loss else {}
        return {"skipped": self.skipped, "skipped_in_a_row": self._streak, **scaler}

    def assess(self, scaled_norm: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The true norm; what to divide the gradient by; and 1.0 if the step is to be skipped."""
        norm = scaled_norm / self.scale
        bad = ~norm.isfinite()
        excess = ((norm + 1e-6) / self._clip_norm).clamp(min=1) if self._clip_norm else 1.0
        divisor = self.scale * excess
        self.skipped += bad
        # While the scale can still fall, an overflow is part of the search for it, and no sign of divergence.
        self._streak.add_(1).mul_(bad & (self.scale <= 1))
        self.longest_streak.clamp_(min=self._streak)
        if self.scales_loss:
            self._clean.add_(1).mul_(~bad)
            grows = self._clean == self._scaler.growth_interval
            growth, backoff = self._scaler.growth_factor, self._scaler.backoff_factor
            self.scale.mul_(1 + grows * (growth - 1) - bad * (1 - backoff)).clamp_(min=2.0**-10)
            self._clean.mul_(~grows)
        return norm, divisor, bad.float()
