"""Optimizer, schedule and EMA. A field left at None takes its value from the policy's preset."""

from dataclasses import dataclass, field

from paceline.config.checks import at_least, one_of
from paceline.config.section import Section
from paceline.errors import UserError

OPTIMIZERS = ("adam", "adamw", "sgd", "muon")
SCHEDULERS = (
    "constant",
    "constant_with_warmup",
    "cosine_annealing_with_warmup",
    "cosine_decay_with_warmup",
    "diffuser",
    "vqbet",
)
DIFFUSER_SHAPES = (
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "polynomial",
)


@dataclass
class OptimizerConfig(Section):
    type: str | None = None
    """adam, adamw, sgd or muon. Muon leaves what isn't a matrix to AdamW."""
    lr: float | None = None
    """Peak learning rate."""
    weight_decay: float | None = None
    """Decoupled for adamw and muon, added to the gradient for adam and sgd."""
    grad_clip_norm: float | None = None
    """Largest gradient norm; 0 turns clipping off."""
    betas: tuple[float, float] | None = None
    """Adam's decay rates."""
    eps: float | None = None
    """Adam's epsilon."""
    momentum: float | None = None
    """For sgd and muon."""
    dampening: float | None = None
    """For sgd."""
    nesterov: bool | None = None
    """For sgd and muon."""
    lr_by_name: dict[str, float] | None = None
    """Peak rates by pattern of parameter names, such as {"backbone.*": 1e-6}. The first match applies."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of the names of parameters that don't train, such as ["backbone.*"]."""

    def __post_init__(self) -> None:
        one_of(OPTIMIZERS, self, "optimizer.", "type")
        at_least(
            0, self, "optimizer.", "lr", "weight_decay", "grad_clip_norm", "eps", "momentum", "dampening"
        )
        if self.betas is not None and not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"--optimizer.betas={list(self.betas)} is out of range. Each must lie in [0, 1).")
        if not all(rate >= 0 for rate in (self.lr_by_name or {}).values()):
            raise UserError(f"--optimizer.lr_by_name={self.lr_by_name} is out of range. Use 0 or more.")


@dataclass
class SchedulerConfig(Section):
    type: str | None = None
    """constant, diffuser, vqbet, or {constant,cosine_annealing,cosine_decay}_with_warmup."""
    num_warmup_steps: int | None = None
    """Steps over which the rate rises to its peak."""
    name: str | None = None
    """For diffuser: cosine, linear, constant, constant_with_warmup, cosine_with_restarts or polynomial."""
    num_decay_steps: int | None = None
    """For cosine_decay_with_warmup: the step at which the rate reaches decay_lr."""
    peak_lr: float | None = None
    """For cosine_decay_with_warmup: the schedule ends at decay_lr / peak_lr of the optimizer's rate."""
    decay_lr: float | None = None
    """For cosine_decay_with_warmup: the final rate."""
    num_vqvae_training_steps: int | None = None
    """For vqbet: steps at the full rate before the warm-up."""
    num_cycles: float | None = None
    """For vqbet: periods of the cosine."""

    def __post_init__(self) -> None:
        one_of(SCHEDULERS, self, "scheduler.", "type")
        one_of(DIFFUSER_SHAPES, self, "scheduler.", "name")
        at_least(0, self, "scheduler.", "num_warmup_steps", "peak_lr", "decay_lr", "num_vqvae_training_steps")
        at_least(1, self, "scheduler.", "num_decay_steps")


@dataclass
class EmaConfig(Section):
    enable: bool = False
    """Keep a moving average of the weights, saved as pretrained_model_ema."""
    decay: float | None = None
    """A constant decay, in place of the warm-up 1 - (1 + step / inv_gamma) ** -power."""
    update_after_step: int = 0
    """Until this step the average copies the weights."""
    inv_gamma: float = 1.0
    """Time scale of the warm-up."""
    power: float = 0.75
    """Exponent of the warm-up."""
    min_decay: float = 0.0
    """Lower bound of the warm-up's decay."""
    max_decay: float = 0.9999
    """Upper bound of the warm-up's decay."""
    use_for_eval: bool = True
    """Evaluate and validate the average during training."""

    def __post_init__(self) -> None:
        at_least(0, self, "ema.", "decay", "update_after_step", "power", "min_decay", "max_decay")
        at_least(1e-9, self, "ema.", "inv_gamma")
        if max(self.decay or 0, self.min_decay, self.max_decay) > 1:
            raise UserError("--ema.decay, --ema.min_decay and --ema.max_decay must lie in [0, 1].")
