"""What a rollout needs of a simulator. Unlike Gymnasium's, its step neither observes nor renders."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from paceline.config.evaluation import EnvConfig
from paceline.features import Feature, FeatureType, Observation

if TYPE_CHECKING:  # this is imported while the flags are read
    import numpy as np

SUITE_SETTINGS = (
    *("task_ids", "observation_height", "observation_width", "camera_name", "camera_name_mapping"),
    *("init_states", "hard_reset", "control_mode"),
)
GYM_SETTINGS = ("task", "obs_type", "visualization_width", "visualization_height", "kwargs")
OPTIONAL_SETTINGS = (*GYM_SETTINGS, *SUITE_SETTINGS)


class Task(NamedTuple):
    name: str
    episode_length: int
    instruction: str | None = None
    group: str | None = None
    """The suite that eval_info.json counts it under. By default --env.type."""
    id: int | None = None
    """Its task_id there. By default its place among the simulator's tasks."""
    start_states: int | None = None
    """How many there are, if the suite fixes them. More episodes than that are refused."""


@dataclass(frozen=True)
class SimulatorSpec:
    tasks: Sequence[Task]
    """Each plays --eval.n_episodes episodes."""
    features: dict[str, Feature]
    """The observations on offer, and the action."""
    fps: float | None = None
    """Actions a second, if that is known."""
    video_fps: float | None = None
    """By default `fps`, or else 30."""
    can_film: bool = True
    gives_prompts: bool = False
    """Whether `reset` returns instructions."""
    usual_prompt: str | None = None
    """The task of the public dataset that was recorded here, which is LeRobot's default prompt."""
    size_kwargs: Sequence[str] = ()
    """The keys of --env.kwargs that set a camera's height and width."""
    joints: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of each vector's numbers, for the datasets that are recorded here."""
    video_stride: int = 1
    """A video shows every n-th step, in real time still."""
    version: str = ""
    """Of the physics. A stopped evaluation goes on only with the same."""


class EpisodeStart(NamedTuple):
    """All that may decide an episode. Any slot of any rank may play it, after any other."""

    seed: int
    task: int = 0
    """The place in `SimulatorSpec.tasks`."""
    number: int = 0
    """From 0 in each task, for a suite that fixes its start states."""
    in_training: bool = False
    """Whether the score chooses a checkpoint. Such episodes should start otherwise than the reported ones."""


class Outcome(NamedTuple):
    reward: float
    done: bool
    success: bool | None
    """None if the simulator has no notion of success."""


class Simulator(Protocol):
    """Subclass this, and name the class in an entry point of the group `paceline.envs`."""

    settings: ClassVar[Collection[str]] = ()
    """Those of `OPTIONAL_SETTINGS` that it reads from its config. The others are refused."""
    in_process: ClassVar[bool] = False
    """True if it needs no OpenGL, and steps so fast that worker processes wouldn't pay."""
    spec: SimulatorSpec

    @classmethod
    def prepare(cls, config: EnvConfig) -> None:
        """Fetch what all instances need. Its first call comes before any worker starts, and has no time limit."""

    @classmethod
    def instructions(cls, tasks: Sequence[Task], trained: Sequence[str]) -> Sequence[str | None]:
        """Each task's, for a policy whose data had those in `trained`. That is empty if the checkpoint doesn't say."""
        return [task.instruction for task in tasks]

    def __init__(self, config: EnvConfig) -> None: ...

    @abstractmethod
    def reset(self, start: EpisodeStart) -> str | None:
        """Start an episode. An instruction that this returns replaces the task's."""

    @abstractmethod
    def step(self, action: "np.ndarray") -> Outcome: ...

    @abstractmethod
    def observe(self, keys: Collection[str]) -> Observation:
        """The present values of these features, in arrays that later steps leave alone."""

    def film(self) -> "np.ndarray":
        """The present frame of the episode's video, uint8 (H, W, 3)."""
        raise NotImplementedError("it has no method film")

    def expert_action(self) -> "np.ndarray":
        """What a scripted expert does now. `paceline record` needs it."""
        raise NotImplementedError("it has no method expert_action")

    def close(self) -> None:
        return None


def camera(height: int, width: int, channels: int = 3) -> Feature:
    return Feature(FeatureType.VISUAL, (channels, height, width))
