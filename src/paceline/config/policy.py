"""What the settings of every policy share. Field names are those of LeRobot's config.json."""

import operator
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from paceline.config.capabilities import Capabilities, Implementation
from paceline.config.fields.properties import Needs, Overruled, flag, needs_on, switch_for
from paceline.config.fields.section import Section, one_of
from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.errors import UserError
from paceline.features import ACTION, Feature, FeatureType, Stats, Windows

NORMALIZATION_EPSILON = 1e-8
NORMALIZATION_STATS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
    "IDENTITY": (),
}
"""Each mode of normalization, with the statistics that it needs."""
NEW_WEIGHTS = Needs(
    "policy.pretrained_path", "The checkpoint has those weights. Start a new policy", operator.not_
)
_UPLOADS = needs_on("policy.push_to_hub", "never")
_SAME_PRECISION = Overruled(
    "accelerator.mixed_precision",
    lambda dtype, other: {"bfloat16": "bf16", "float16": "fp16"}.get(dtype, other) == other,
    refuse=False,
)
_DEFINES_MODEL = {"type", "implementation", "build", "build_processor", "windows"}


@dataclass(frozen=True)
class RunFacts:
    """What a policy's settings may take from the run that trains it."""

    joints: list[str]
    device: str
    uses_preset: bool
    resumes: bool
    base: Callable[[], "PolicyConfig | None"]
    """Reads the settings of the checkpoint that is fine-tuned."""


@dataclass
class PolicyConfig(Section, prefix="policy."):
    type: ClassVar[str]
    """The name after --policy.type. A user's class is named module:Class unless it says otherwise."""
    builtin: ClassVar[bool] = False
    """Whether the model is one of Paceline's own, which needs no checks for a newcomer's mistakes."""
    capabilities: ClassVar[Capabilities] = Capabilities()
    implementation: ClassVar[Implementation] = Implementation()
    caveats: ClassVar[dict[str, str]] = {}
    """Rows for the banner."""
    runs_saved_pipelines: ClassVar[bool] = False
    """Whether its processor is a checkpoint's own pipelines, whatever steps they have."""
    preset_has_groups: ClassVar[bool] = False
    """Whether the model sorts its parameters into groups that its optimizer preset doesn't show."""
    takes_any_items: ClassVar[bool] = False
    """Whether a map-style dataset's items reach the model as they are, whatever their form."""
    large: ClassVar[bool] = False
    """Whether to skip allocating and initializing weights that a checkpoint is about to replace."""
    pads_vectors: ClassVar[bool] = False
    """Whether state and action are padded to a fixed size, so that no weight depends on theirs."""
    reads_task: ClassVar[bool] = False
    """Whether the task's text is an input."""

    n_obs_steps: int = flag(1, min=1)
    """Frames of history that the policy sees."""
    n_action_steps: int = flag(1, min=1)
    """Actions executed from each predicted chunk."""
    input_features: dict[str, Feature] = field(default_factory=dict)
    """What the policy reads; by default every observation in the dataset."""
    output_features: dict[str, Feature] = field(default_factory=dict)
    """What the policy predicts; taken from the dataset."""
    normalization_mapping: dict[str, str] = field(
        default_factory=lambda: {"VISUAL": "MEAN_STD", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    )
    """For each type of feature: MEAN_STD, MIN_MAX, QUANTILES, QUANTILE10 or IDENTITY. ENV follows STATE."""
    device: str | None = flag(None, may_change=True, per_run=True, aliases=["device"])
    """cuda, mps or cpu; by default the first of these that is there."""
    dtype: str | None = flag(None, _SAME_PRECISION)
    """bfloat16 or float16 trains in that mixed precision. Weights that train are always kept in float32."""
    use_amp: bool = flag(
        False,
        switch_for("accelerator.mixed_precision", "bf16", "fp16", refuse=False),
        may_change=True,
        per_run=True,
        aliases=["use_amp"],
    )
    """Mixed precision: fp16 on a GPU, as in LeRobot, and bf16 on a CPU."""
    push_to_hub: bool = flag(False, may_change=True, per_run=True, training_only=True)
    """Upload the final policy to repo_id."""
    repo_id: str | None = flag(None, _UPLOADS, may_change=True, per_run=True, training_only=True)
    """The Hub repository to upload to."""
    private: bool | None = flag(None, _UPLOADS, may_change=True, per_run=True, training_only=True)
    """Create that repository as private."""
    tags: list[str] | None = flag(None, _UPLOADS, may_change=True, per_run=True, training_only=True)
    """Tags for the model card."""
    license: str | None = flag(None, _UPLOADS, may_change=True, per_run=True, training_only=True)
    """Licence for the model card."""
    pretrained_path: str | None = None
    """Where the first weights come from. --policy.path sets this, and takes the settings from there too."""
    pretrained_revision: str | None = flag(
        None, Needs("policy.pretrained_path", "Add --policy.path", refuse="always"), aliases=["revision"]
    )
    """The Hub revision of pretrained_path."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        own = vars(cls)
        if own.get("builtin"):
            return
        if cls.__annotations__.keys() - cls.__dataclass_fields__.keys() or own.keys() & _DEFINES_MODEL:
            # Another model, for which its parent's promises needn't hold.
            cls.builtin, cls.capabilities = False, own.get("capabilities", Capabilities())
        # A class that only changes the defaults or presets of one of ours still describes that policy.
        if not cls.builtin:
            cls.type = own.get("type", f"{cls.__module__}:{cls.__qualname__}")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.capabilities.loads_in_lerobot:
            one_of(("float32", "bfloat16", "float16"), self, "policy.", "dtype")
        mapping = self.normalization_mapping
        for kind, mode in mapping.items():
            if kind not in FeatureType.__members__ or mode not in NORMALIZATION_STATS:
                raise UserError(
                    f"--policy.normalization_mapping has the unknown entry {kind}: {mode}. "
                    f"Map {', '.join(FeatureType)} to one of {', '.join(NORMALIZATION_STATS)}."
                )
        reads_env_state = any(feature.type is FeatureType.ENV for feature in self.input_features.values())
        if reads_env_state and "ENV" not in mapping and "STATE" in mapping:
            # LeRobot leaves the environment's state raw, which cripples learning.
            self.normalization_mapping = {**mapping, "ENV": mapping["STATE"]}

    @property
    def display_name(self) -> str:
        return self.type

    @property
    def features(self) -> dict[str, Feature]:
        return {**self.input_features, **self.output_features}

    @property
    def ensembling_coefficient(self) -> float | None:
        """The coefficient of temporal ensembling, for a policy that has that setting and uses it."""
        return getattr(self, "temporal_ensemble_coeff", None)

    @property
    def action_dim(self) -> int:
        if ACTION not in self.output_features:
            raise UserError(
                f"This {type(self).__name__} has no features yet: they come from the data. "
                "Pass it as TrainConfig(policy=…), and training builds the model."
            )
        return self.output_features[ACTION].shape[0]

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.input_features.items() if feature.type is FeatureType.VISUAL]

    @property
    def resizes_images(self) -> bool:
        """Whether cameras of any size will do."""
        return False

    def windows(self) -> Windows:
        """The features and frames that one training sample holds. A single frame has no time axis."""
        history = tuple(range(1 - self.n_obs_steps, 1)) if self.n_obs_steps > 1 else None
        chunk = tuple(range(self.n_action_steps)) if self.n_action_steps > 1 else None
        return Windows({**dict.fromkeys(self.input_features, history), ACTION: chunk})

    def check_features(self) -> None:
        """Refuse input and output features that this policy can't work with."""

    def real_time_chunking(self) -> Any:
        """Its `RTCConfig`, if `predict` can steer a chunk towards what is left of the last."""
        return None

    def optimizer_preset(self) -> OptimizerConfig:
        return OptimizerConfig(type="adamw", lr=1e-4)

    def scheduler_preset(self) -> SchedulerConfig:
        return SchedulerConfig(type="constant")

    def data_renames(self) -> dict[str, str]:
        """For the columns that it needs besides observations and actions, the names under which to load them."""
        return {}

    def with_data(self, dataset: Any) -> Self:
        """These settings for training on `dataset`, before they get its features. Refuses unfit data."""
        if self.reads_task and not dataset.tasks:
            raise UserError(f'{self.type} reads an instruction. Add it to each item, as "task".')
        return self

    def for_run(self, run: RunFacts) -> Self:
        """The settings that the run trains and saves, once they have their features."""
        return self

    def derived_actions(self, dataset: Any) -> Any:
        """Where the processor normalizes other actions than the dataset's: a sample (N, A) for their statistics."""
        return None

    def check_statistics_of(self, saved: "PolicyConfig") -> None:
        """Refuse to normalize by the statistics of a checkpoint that has the settings `saved`."""

    def allow_remote_code(self, allowed: bool) -> None:
        """The user's answer, for a model that would import code that its settings name."""

    def build(self) -> Any:
        """A randomly initialized `Policy`, with no download of weights. The features must have been set."""
        if self.implementation.model is None:
            raise UserError(f"{type(self).__name__} has no method build. Add one that returns its Policy.")
        return pkgutil.resolve_name(self.implementation.model)(self)

    def build_processor(self, stats: Stats) -> Any:
        return pkgutil.resolve_name(self.implementation.processor)(self, stats)
