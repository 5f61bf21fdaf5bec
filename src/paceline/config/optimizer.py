"""Optimizer, schedule and EMA. A field left at None takes its value from the policy's preset."""

from dataclasses import dataclass, field, fields

from paceline.config.fields.properties import Needs, flag, needs_other
from paceline.config.fields.section import Section, at_least
from paceline.errors import UserError

OPTIMIZERS = ("adam", "adamw", "sgd", "muon")
SCHEDULERS = (
    "constant",
    "constant_with_warmup",
    "cosine_annealing_with_warmup",
    "cosine_decay_with_warmup",
    "diffuser",
    "frozen_warmup_constant",
    "vqbet",
    "warmup_stable_decay",
)
DIFFUSER_SHAPES = (
    "cosine",
    "linear",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "polynomial",
)
RAMPS = ("linear", "cosine", "1-sqrt")
EMA_TYPES = {
    "warmup": ("inv_gamma", "power", "min_decay", "max_decay"),
    "constant": ("decay",),
    "power": ("sigma_rel",),
}
"""Each with the settings that it alone has."""
WARMS_UP = (needs_other("scheduler.name", "constant"), needs_other("policy.scheduler_name", "constant"))
_NO_DECAY = Needs("ema.decay", "Drop --ema.decay", lambda decay: decay is None, "always")


@dataclass
class OptimizerConfig(Section, prefix="optimizer."):
    type: str | None = flag(None, choices=OPTIMIZERS)
    """adam, adamw, sgd or muon. Muon leaves what isn't a matrix to AdamW."""
    lr: float | None = flag(None, min=0)
    """Peak learning rate."""
    weight_decay: float | None = flag(None, min=0)
    """Decoupled for adamw and muon, added to the gradient for adam and sgd."""
    grad_clip_norm: float | None = flag(None, min=0)
    """Largest gradient norm; 0 turns clipping off."""
    betas: tuple[float, float] | None = None
    """Adam's decay rates."""
    eps: float | None = flag(None, min=0)
    """Adam's epsilon."""
    moment_dtype: str | None = flag(None, choices=("float32", "bfloat16"))
    """For adam and adamw: how the moments are stored. bfloat16 saves 4 bytes a weight, and needs betas up to 0.98."""
    momentum: float | None = flag(None, min=0)
    """For sgd and muon."""
    dampening: float | None = flag(
        None, Needs("optimizer.momentum", "Add --optimizer.momentum"), min=0, neutral=0
    )
    """For sgd."""
    nesterov: bool | None = None
    """For sgd and muon."""
    include_convolutions: bool | None = flag(None, neutral=False)
    """For muon: also update the kernels of convolutions, each flattened to a matrix."""
    lr_by_name: dict[str, float] | None = None
    """Peak rates by pattern of parameter names, such as {"backbone.*": 1e-6}. The first match applies."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of the names of parameters that don't train, such as ["backbone.*"]."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.betas is not None and not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"--optimizer.betas={list(self.betas)} is out of range. Each must lie in [0, 1).")
        if not all(rate >= 0 for rate in (self.lr_by_name or {}).values()):
            raise UserError(f"--optimizer.lr_by_name={self.lr_by_name} is out of range. Use 0 or more.")


@dataclass
class SchedulerConfig(Section, prefix="scheduler."):
    type: str | None = flag(None, choices=SCHEDULERS)
    """constant, diffuser, vqbet, warmup_stable_decay, frozen_warmup_constant, or
    {constant,cosine_annealing,cosine_decay}_with_warmup."""
    num_warmup_steps: int | None = flag(None, *WARMS_UP, min=0)
    """Steps over which the rate rises to its peak."""
    name: str | None = flag(None, choices=DIFFUSER_SHAPES)
    """For diffuser: cosine, linear, constant, constant_with_warmup, cosine_with_restarts or polynomial."""
    num_decay_steps: int | None = None
    """For cosine_decay_with_warmup: the step at which the rate reaches decay_lr. For warmup_stable_decay: the
    length of the decay."""
    peak_lr: float | None = flag(None, min=0)
    """For cosine_decay_with_warmup: the schedule ends at decay_lr / peak_lr of the optimizer's rate."""
    decay_lr: float | None = flag(None, min=0)
    """For cosine_decay_with_warmup: the final rate."""
    num_vqvae_training_steps: int | None = flag(None, min=0)
    """For vqbet: steps at the full rate before the warm-up."""
    num_cycles: float | None = flag(None, needs_other("scheduler.decay_type", "linear", "1-sqrt"))
    """For vqbet and warmup_stable_decay: periods of the cosine."""
    num_stable_steps: int | None = flag(None, min=0)
    """For warmup_stable_decay: steps at the peak; by default all that warm-up and decay leave."""
    warmup_type: str | None = flag(None, choices=RAMPS)
    """For warmup_stable_decay: linear, cosine or 1-sqrt."""
    decay_type: str | None = flag(None, choices=RAMPS)
    """For warmup_stable_decay: cosine, linear or 1-sqrt."""
    min_lr_ratio: float | None = flag(None, min=0)
    """For warmup_stable_decay: the first and the final rate, as a share of the peak."""
    freeze_steps: int | None = flag(None, min=0)
    """For frozen_warmup_constant: steps at a rate of 0 before the warm-up."""
    decay_steps: int | None = flag(None, min=0)
    """For frozen_warmup_constant: steps after those in which the rate falls to 0; 0 for no decay."""
    cooldown_steps: int | None = flag(None, min=0)
    """For frozen_warmup_constant: the last steps of the run, in which the rate falls to 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(0 if self.type == "warmup_stable_decay" else 1, self, "scheduler.", "num_decay_steps")


@dataclass
class EmaConfig(Section, prefix="ema."):
    enable: bool | None = None
    """Keep a moving average of the weights, saved as pretrained_model_ema. Any setting of it turns it on."""
    type: str | None = flag(None, choices=EMA_TYPES, may_change=True)
    """How the decay grows: warmup, 1 - (1 + step / inv_gamma) ** -power, by default; constant; or power."""
    decay: float | None = flag(None, min=0)
    """For constant, which it implies: the decay, 0.999 by default."""
    sigma_rel: float | None = flag(None, min=1e-9)
    """For power, which it implies: the width of the averaged window against the run so far, 0.1 by default."""
    update_after_step: int = flag(0, min=0)
    """Until this step the average copies the weights."""
    inv_gamma: float = flag(1.0, _NO_DECAY, min=1e-9)
    """Time scale of the warm-up."""
    power: float = flag(0.75, _NO_DECAY, min=0)
    """Exponent of the warm-up."""
    min_decay: float = flag(0.0, _NO_DECAY, min=0)
    """Lower bound of the warm-up's decay."""
    max_decay: float = flag(0.9999, _NO_DECAY, min=0)
    """Upper bound of the warm-up's decay."""
    use_for_eval: bool = flag(True, may_change=True)
    """Evaluate and validate the average during training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.decay or 0, self.min_decay, self.max_decay) > 1:
            raise UserError("--ema.decay, --ema.min_decay and --ema.max_decay must lie in [0, 1].")
        if (self.sigma_rel or 0) > 12**-0.5:  # the width of a plain mean
            raise UserError(f"--ema.sigma_rel={self.sigma_rel} is out of range. Use 0.2886 or less.")
        changed = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        # Otherwise it stays open until training starts, since Python code may yet assign a setting.
        if self.enable is None and changed - {"use_for_eval"}:
            self.enable = True
        if self.type or self.sigma_rel:
            self._check_type(changed)
        if self.type == "constant" and self.decay is None:
            self.decay = 0.999
        if self.type == "power" and self.sigma_rel is None:
            self.sigma_rel = 0.1

    @property
    def kind(self) -> str:
        """The type, named or implied."""
        return self.type or ("power" if self.sigma_rel else "warmup" if self.decay is None else "constant")

    def _check_type(self, changed: set[str]) -> None:
        if not self.enable:
            raise UserError(
                f"An --ema.type of {self.kind} means nothing with --ema.enable=false. Change one."
            )
        for kind, names in EMA_TYPES.items():
            if kind != self.kind and (stray := changed.intersection(names)):
                raise UserError(
                    f"--ema.{min(stray)} means nothing to the average {self.kind}. "
                    f"Leave it out, or set --ema.type to {kind}."
                )
        if self.min_decay > self.max_decay:
            raise UserError("--ema.min_decay is above --ema.max_decay. Lower the first, or raise the second.")
