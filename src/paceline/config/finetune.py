"""Starting from a checkpoint that was trained on another robot or other data."""

from dataclasses import dataclass

from paceline.config.properties import flag
from paceline.config.section import Section


@dataclass
class FinetuneConfig(Section, prefix="finetune."):
    stats: str = flag("dataset", choices=("dataset", "checkpoint"), chooses_stats=True)
    """Whose statistics normalize the features: the dataset's, as in LeRobot, or the checkpoint's."""
    restart_resized: bool = flag(False, may_change=True)
    """Start afresh the tensors whose shape must change, as for another state or action size."""
    allow_new_fps: bool = flag(False, may_change=True, lerobot_can_omit=True)
    """Train on data of another frame rate than the checkpoint's, which the policy then takes on."""
