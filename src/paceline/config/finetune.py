"""Starting from a checkpoint that was trained on another robot or other data."""

from dataclasses import dataclass

from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section


@dataclass
class FinetuneConfig(Section, prefix="finetune."):
    stats: str = flag("dataset", choices=("dataset", "checkpoint"), chooses_stats=True)
    """Whose statistics normalize the features: the dataset's, as in LeRobot, or the checkpoint's."""
    restart_resized: bool = flag(False, may_change=True)
    """Start afresh the tensors whose shape must change, as for another state or action size."""
    allow_new_fps: bool = flag(False, may_change=True, lerobot_can_omit=True)
    """Train on data of another frame rate than the checkpoint's, which the policy then takes on."""


@dataclass
class PeftConfig(Section, prefix="peft."):
    """Low-rank adapters, under the names that LeRobot gives their settings."""

    method_type: str = flag("LORA", choices=("LORA",))
    """LORA. Any --peft flag turns it on."""
    r: int = flag(16, min=1)
    """The rank of each adapter."""
    lora_alpha: int | None = flag(None, min=1)
    """An adapter's output is multiplied by lora_alpha / r. By default 8."""
    target_modules: list[str] | str | None = None
    """The layers to adapt, by LeRobot's names: a list of endings, a regular expression, or all-linear."""
    full_training_modules: list[str] | None = None
    """Endings of the names of modules that train whole, beside the adapters."""
    init_type: str | None = flag(None, choices=("gaussian",))
    """gaussian, or by default uniform. Either way an adapter starts with no effect."""

    def __post_init__(self) -> None:
        self.method_type = self.method_type.upper()
        super().__post_init__()

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 8
