"""The settings that SmolVLA, pi0 and pi0.5 share."""

import operator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from paceline.config.fields.properties import Needs, flag
from paceline.config.fields.schema import hidden
from paceline.config.optimizer import SchedulerConfig
from paceline.config.serialization import decode
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Windows
from paceline.policies.builtin import BuiltinConfig
from paceline.policies.flow.rtc import RTCConfig

WITHOUT_PEFT = Needs("peft.r", "Use --peft.full_training_modules", operator.not_, "never")
_WHOLE_VLM = Needs("policy.train_expert_only", "Add --policy.train_expert_only=false", operator.not_)


@dataclass
class FlowConfig(BuiltinConfig, prefix="policy."):
    builtin = True
    large: ClassVar[bool] = True
    pads_vectors: ClassVar[bool] = True
    reads_task: ClassVar[bool] = True
    resizes_images: ClassVar[bool] = True
    sized_by_vlm: ClassVar[bool] = False
    """Whether the model's sizes come from the config.json that lies beside its tokenizer."""

    tokenizer_files: dict[str, bytes] | None = hidden(None)  # noqa: RUF009
    """A checkpoint's copy of `tokenizer`. In memory, since it may be pruned, and other hosts may not see it."""

    n_obs_steps: int = flag(1, choices=(1,))
    n_action_steps: int = 50
    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    )
    """For STATE and ACTION: MEAN_STD, MIN_MAX, QUANTILES, QUANTILE10 or IDENTITY. VISUAL stays IDENTITY."""
    chunk_size: int = flag(50, min=1)
    """Actions in each predicted chunk."""
    max_state_dim: int = flag(32, min=1)
    """The state is padded with zeros to this size."""
    max_action_dim: int = flag(32, min=1)
    """Actions are padded with zeros to this size."""
    empty_cameras: int = flag(0, min=0, only_pads=True)
    """Masked placeholders after the cameras. Nothing attends to them, so their images are never computed."""
    tokenizer_max_length: int = flag(48, min=1)
    """Prompts are cut to this many tokens."""
    min_period: float = flag(4e-3, min=1e-9, reinterprets_weights=True)
    """The shortest period in the embedding of the flow's time."""
    max_period: float = flag(4.0, min=1e-9, reinterprets_weights=True)
    """The longest period in the embedding of the flow's time."""
    freeze_vision_encoder: bool = flag(False, WITHOUT_PEFT, _WHOLE_VLM, training_only=True, neutral=True)
    """Don't train the vision tower."""
    train_expert_only: bool = flag(False, WITHOUT_PEFT, training_only=True)
    """Don't train any of the vision-language model."""
    rtc_config: dict[str, Any] | None = None
    """Real-time chunking, when a chunk is computed while the last one runs: enabled, execution_horizon,
    max_guidance_weight and prefix_attention_schedule. By default it is on. Training only saves it."""
    compile_model: bool = False
    """The same as --accelerator.compile.enable."""
    compile_mode: str = "max-autotune"
    """The mode of torch.compile, with compile_model."""

    optimizer_lr: float = flag(1e-4, min=0)
    """AdamW's peak learning rate."""
    optimizer_betas: tuple[float, float] = (0.9, 0.95)
    """AdamW's decay rates."""
    optimizer_eps: float = flag(1e-8, min=0)
    """AdamW's epsilon."""
    optimizer_weight_decay: float = flag(1e-10, min=0)
    """AdamW's weight decay."""
    optimizer_grad_clip_norm: float = flag(10.0, min=0)
    """Largest gradient norm."""
    scheduler_warmup_steps: int = flag(1_000, min=0)
    """Steps over which the rate rises to its peak."""
    scheduler_decay_steps: int = flag(30_000, min=1)
    """The step at which the rate reaches scheduler_decay_lr. A shorter run shrinks the schedule to fit."""
    scheduler_decay_lr: float = flag(2.5e-6, min=0)
    """The final learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_chunk(self.chunk_size)
        if self.normalization_mapping.get("VISUAL", "IDENTITY") != "IDENTITY":
            raise UserError(
                f"{self.type} scales images as its vision tower needs. "
                "Map VISUAL to IDENTITY in --policy.normalization_mapping."
            )
        self.real_time_chunking()

    def real_time_chunking(self) -> RTCConfig | None:
        given = self.rtc_config or {}
        rtc = decode(RTCConfig, given, "policy.rtc_config") if given.get("enabled", True) else None
        return rtc if rtc and rtc.enabled else None

    @property
    def tokenizer(self) -> str:
        """The folder of the tokenizer, or its Hub id, which may end in @revision."""
        raise NotImplementedError

    def windows(self) -> Windows:
        return Windows({**dict.fromkeys([STATE, *self.cameras]), ACTION: tuple(range(self.chunk_size))})

    def check_features(self) -> None:
        if not self.cameras or STATE not in self.input_features:
            remedy = (
                "Give a vector that role with --rename_map"
                if 0 < len(self.cameras) < len(self.input_features)
                else "Use --policy.type=act, which needs only one observation"
            )
            raise UserError(
                f"{self.type} needs a camera and {STATE}, and has only {list(self.input_features)}. {remedy}."
            )
        super().check_features()
        for key in self.cameras:
            if (channels := self.input_features[key].shape[0]) != 3:
                raise UserError(
                    f"{self.type} reads RGB images, and {key} has {channels} channels. "
                    f"Leave it out with --dataset.drop_features=[{key}]."
                )
        for key, limit in ((STATE, "max_state_dim"), (ACTION, "max_action_dim")):
            shape = self.features[key].shape
            if len(shape) != 1 or shape[0] > getattr(self, limit):
                raise UserError(
                    f"{key} has the shape {shape}, but must be a vector of at most "
                    f"--policy.{limit}={getattr(self, limit)} values. Raise that, or use fewer joints."
                )

    def scheduler_preset(self) -> SchedulerConfig:
        return SchedulerConfig(
            type="cosine_decay_with_warmup",
            num_warmup_steps=self.scheduler_warmup_steps,
            num_decay_steps=self.scheduler_decay_steps,
            peak_lr=self.optimizer_lr,
            decay_lr=self.scheduler_decay_lr,
        )
