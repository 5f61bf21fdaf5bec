"""What the settings of every policy share. Field names are those of LeRobot's config.json."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.features import Feature, FeatureType, Windows

if TYPE_CHECKING:
    from paceline.features import Stats
    from paceline.policies.interface import Policy
    from paceline.policies.processor import Processor


@dataclass
class PolicyConfig:
    type: ClassVar[str]
    """The name after --policy.type."""
    large: ClassVar[bool] = False
    """Whether to skip allocating and initializing weights that a checkpoint is about to replace."""

    n_obs_steps: int = 1
    """Frames of history that the policy sees."""
    n_action_steps: int = 1
    """Actions executed from each predicted chunk."""
    input_features: dict[str, Feature] = field(default_factory=dict)
    """What the policy reads; by default every observation in the dataset."""
    output_features: dict[str, Feature] = field(default_factory=dict)
    """What the policy predicts; taken from the dataset."""
    normalization_mapping: dict[str, str] = field(default_factory=dict)
    """For each type of feature: MEAN_STD, MIN_MAX, QUANTILES, QUANTILE10 or IDENTITY."""
    device: str | None = None
    """cuda or cpu; by default cuda where there is one."""
    use_amp: bool = False
    """Mixed precision: fp16 on a GPU, as in LeRobot, and bf16 on a CPU."""
    push_to_hub: bool = False
    """Upload the final policy to repo_id."""
    repo_id: str | None = None
    """The Hub repository to upload to."""
    private: bool | None = None
    """Create that repository as private."""
    tags: list[str] | None = None
    """Tags for the model card."""
    license: str | None = None
    """Licence for the model card."""
    pretrained_path: str | None = None
    """Where the first weights come from. --policy.path sets this, and takes the settings from there too."""
    pretrained_revision: str | None = None
    """The Hub revision of pretrained_path."""

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.input_features.items() if feature.type is FeatureType.VISUAL]

    def windows(self) -> Windows:
        """The features and frames that one training sample holds."""
        raise NotImplementedError

    def optimizer_preset(self) -> OptimizerConfig:
        return OptimizerConfig(type="adamw", lr=1e-4)

    def scheduler_preset(self) -> SchedulerConfig:
        return SchedulerConfig(type="constant")

    def build(self) -> "Policy":
        """A randomly initialized policy, with no download of weights. The features must have been set."""
        raise NotImplementedError

    def build_processor(self, stats: "Stats") -> "Processor":
        from paceline.policies.processor import Processor

        return Processor(self, stats)
