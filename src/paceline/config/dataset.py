"""Which data to train on, and how to read it."""

from dataclasses import dataclass, field
from typing import Any

from paceline.config.fields.properties import flag, needs_on, needs_other, needs_type
from paceline.config.fields.section import Section, at_least
from paceline.errors import UserError

REPO_ID = r"(\w[\w.-]*/)?\w[\w.-]*"
_STRETCHES = "Give [[episode, first frame, frame after the last, weight], …], with weights of 0 or more."
_RABC = needs_type("sample_weighting.type", "rabc")
_STREAMS = needs_on("dataset.streaming")


@dataclass
class ImageTransformConfig(Section, prefix="dataset.image_transforms.tfs."):
    weight: float = 1.0
    """How likely this transform is to be chosen, against the others; 0 turns it off."""
    type: str = "Identity"
    """The name of the transform in torchvision or LeRobot, such as ColorJitter."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Its arguments."""


def _default_transforms() -> dict[str, ImageTransformConfig]:
    def jitter(kind: str, **kwargs: list[float]) -> ImageTransformConfig:
        return ImageTransformConfig(type=kind, kwargs=kwargs)

    return {
        "brightness": jitter("ColorJitter", brightness=[0.8, 1.2]),
        "contrast": jitter("ColorJitter", contrast=[0.8, 1.2]),
        "saturation": jitter("ColorJitter", saturation=[0.5, 1.5]),
        "hue": jitter("ColorJitter", hue=[-0.05, 0.05]),
        "sharpness": jitter("SharpnessJitter", sharpness=[0.5, 1.5]),
        "affine": jitter("RandomAffine", degrees=[-5.0, 5.0], translate=[0.05, 0.05]),
    }


@dataclass
class ImageTransformsConfig(Section, prefix="dataset.image_transforms."):
    enable: bool = False
    """Augment the training images."""
    max_num_transforms: int = flag(3, min=0)
    """How many of the transforms each image gets."""
    random_order: bool = False
    """Apply them in the order in which they were drawn, not in the order of tfs."""
    tfs: dict[str, ImageTransformConfig] = field(default_factory=_default_transforms)
    """The transforms to draw from, by name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, transform in self.tfs.items():
            at_least(0, transform, f"dataset.image_transforms.tfs.{name}.", "weight")


@dataclass
class SourceConfig(Section, prefix="dataset."):
    """One dataset, and what to take from it."""

    repo_id: str | None = flag(None, may_change=True, locates_data=True)
    """The dataset's name on the Hub. Only the episodes in use are downloaded."""
    root: str | None = flag(None, may_change=True, locates_data=True)
    """The dataset's folder. Without it, repo_id is looked for under $HF_LEROBOT_HOME, and on the Hub."""
    revision: str | None = flag(None, may_change=True)
    """The Hub branch, tag or commit; by default the newest of the tags v3.0, v2.1 and v2.0, or else main."""
    episodes: list[int] | None = None
    """Use these episodes alone."""
    exclude_episodes: list[int] | None = None
    """Leave these episodes out."""
    eval_episodes: list[int] | None = flag(None, instead_of="dataset.eval_split", lerobot_can_omit=True)
    """Hold these episodes out for validation, in place of eval_split's choice."""
    drop_features: list[str] = flag(list, lerobot_can_omit=True)
    """Names or patterns of features to leave out, such as ["observation.images.wrist*"]."""
    concat_features: dict[str, list[str]] = field(default_factory=dict)
    """Features to make by joining columns, such as {"action": ["action.arm", "action.gripper"]}."""
    joint_map: dict[str, str] = flag(dict, may_change=True)
    """Names of joints in the data -> their names in the checkpoint or in the first of several datasets."""
    new_robot: bool = flag(False, may_change=True, lerobot_can_omit=True)
    """The data is from another robot than the checkpoint's or the first dataset's: its joints go by position."""
    trim_idle: bool = False
    """Take no samples from the frames before the robot sets off, or long after it has come to rest."""
    episode_weights: dict[int, float] = field(default_factory=dict)
    """How often episodes' frames are drawn, against 1 for the others, such as {"3": 0.5, "7": 2}."""
    frame_weights: list[tuple[int, int, int, float]] | str | None = None
    """The same for frames: [[episode, first frame, frame after the last, weight], …], or a Parquet file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("episodes", "eval_episodes"):
            if getattr(self, name) == []:
                raise UserError(
                    f"--dataset.{name}=[] selects nothing. List some episodes, or leave the flag out."
                )
        for episode, weight in self.episode_weights.items():
            if not 0 <= weight < float("inf"):
                raise UserError(f"--dataset.episode_weights gives episode {episode} {weight}. Use 0 or more.")
        if isinstance(self.frame_weights, str) and self.frame_weights.startswith("["):
            raise UserError(f"--dataset.frame_weights={self.frame_weights[:80]} is not valid. {_STRETCHES}")
        for each in self.frame_weights if isinstance(self.frame_weights, list) else ():
            if len(each) != 4 or not (0 <= each[1] < each[2] and 0 <= each[3] < float("inf")):
                raise UserError(f"{list(each)} in --dataset.frame_weights is not valid. {_STRETCHES}")


@dataclass
class MixedSourceConfig(SourceConfig, prefix="dataset.sources."):
    """One of several datasets."""

    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in this dataset -> names that all the datasets share."""
    weight: float | None = None
    """This dataset's share of the samples, against the others'. Without weights, shares follow sizes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight is not None and not 0 < self.weight < float("inf"):
            raise UserError(
                f"A weight of {self.weight} in --dataset.sources is out of range. Use more than 0."
            )


@dataclass
class DatasetConfig(SourceConfig, prefix="dataset."):
    sources: list[MixedSourceConfig] = flag(list, locates_data=True)
    """Several datasets in place of root, such as [{"root": "a", "weight": 3}, {"root": "b", "weight": 1}]."""
    eval_split: float = 0.0
    """The share of each task's episodes to hold out for validation, taken from the end. A resume keeps them."""
    image_size: tuple[int, int] | None = None
    """Resize every camera to this height and width. A fine-tune takes the checkpoint's by default."""
    use_imagenet_stats: bool = flag(True, needs_other("finetune.stats", "checkpoint"), chooses_stats=True)
    """Normalize images with ImageNet's mean and deviation, not the dataset's."""
    image_transforms: ImageTransformsConfig = flag(
        ImageTransformsConfig, needs_on("dataset.image_transforms.enable")
    )
    state_noise: float = flag(0.0, min=0)
    """Add Gaussian noise to observation.state in training, as a share of each joint's standard deviation."""
    cache_dir: str | None = flag(None, may_change=True, lerobot_can_omit=True)
    """Where decoded frames and a stream's files are kept; by default under $XDG_CACHE_HOME/paceline."""
    cache_gb: float = flag(50.0, min=0, may_change=True, lerobot_can_omit=True)
    """The most that frames may take in cache_dir. Those that don't fit are decoded when needed; 0 caches none."""
    streaming: bool = False
    """Download the cameras' files during training, and delete them again, to train on more than the disk holds."""
    streaming_byte_budget_gb: float = flag(8.0, _STREAMS, min=1e-9, may_change=True, lerobot_can_omit=True)
    """The most disk that the stream takes, for all the ranks of a machine together."""
    streaming_episode_pool_size: int | None = flag(None, _STREAMS, min=1, lerobot_can_omit=True)
    """How many episodes are shuffled together; by default as many as half of the budget holds."""
    video_backend: str | None = flag(None, may_change=True)
    """Accepted for LeRobot's sake. PyAV always decodes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.eval_split < 1:
            raise UserError(f"--dataset.eval_split={self.eval_split} is out of range. It must lie in [0, 1).")
        if self.image_size is not None and min(self.image_size) < 1:
            raise UserError(f"--dataset.image_size={list(self.image_size)} is out of range. Use 1 or more.")
        if self.sources:
            self._check_sources()
        if self.eval_split and any(source.eval_episodes for source in self.each_source()):
            raise UserError(
                "--dataset.eval_split and eval_episodes both choose the held-out episodes. Leave one out."
            )

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_split) or any(source.eval_episodes for source in self.each_source())

    def each_source(self) -> list[SourceConfig]:
        return [*self.sources] or [self]

    def _check_sources(self) -> None:
        own = "repo_id root revision episodes exclude_episodes eval_episodes episode_weights frame_weights"
        for name in own.split():
            if getattr(self, name) not in (None, {}):
                raise UserError(
                    f"--dataset.{name} doesn't go with --dataset.sources. Give it in each source."
                )
        if len({source.weight is None for source in self.sources}) > 1:
            raise UserError("Only some of --dataset.sources have a weight. Give one to all, or to none.")


@dataclass
class SampleWeightingConfig(Section, prefix="sample_weighting."):
    """LeRobot's weights on each sample's loss."""

    type: str = flag("rabc", choices=("rabc", "uniform"))
    """rabc weights a sample by the progress that its chunk makes; uniform gives each the weight 1."""
    score_name: str | None = flag(None, _RABC)
    """The score that holds the progress: scores/NAME.parquet in the dataset, as `lerobot-score` writes it."""
    signal_name: str | None = flag(None, _RABC)
    """Its column, such as sarm.sparse_progress."""
    kappa: float = flag(0.01, _RABC)
    """More progress than this gets the full weight. Less gets a part, and going backwards none."""
    epsilon: float = flag(1e-6, _RABC, min=1e-30)
    """Keeps divisors from zero."""
    extra_params: dict[str, float] = flag(dict, _RABC)
    """{"fallback_weight": 1} sets the weight of frames that have no score."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extra_params.keys() - {"fallback_weight"} or not self.fallback_weight >= 0:
            raise UserError("--sample_weighting.extra_params takes only fallback_weight, of 0 or more.")

    @property
    def fallback_weight(self) -> float:
        return self.extra_params.get("fallback_weight", 1.0)
