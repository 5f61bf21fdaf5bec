"""Starting from a checkpoint that was trained on another robot or other data."""

from dataclasses import dataclass

from paceline.config.checks import one_of
from paceline.config.section import Section


@dataclass
class FinetuneConfig(Section):
    stats: str = "dataset"
    """Whose statistics normalize the features: the dataset's, as in LeRobot, or the checkpoint's."""
    restart_resized: bool = False
    """Start afresh the tensors whose shape must change, as for another state or action size."""
    allow_new_fps: bool = False
    """Train on data of another frame rate than the checkpoint's, which the policy then takes on."""

    def __post_init__(self) -> None:
        one_of(("dataset", "checkpoint"), self, "finetune.", "stats")
