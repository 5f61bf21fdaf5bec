"""Simulators, rollouts, and everything that `paceline eval` takes."""

from dataclasses import dataclass, field
from typing import Any

from paceline.config.fields.properties import Needs, flag
from paceline.config.fields.schema import hidden
from paceline.config.fields.section import Section
from paceline.config.parallel import PRECISIONS
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError

JOINS = ("auto", "rtc", "blend", "switch", "wait")
_SIMULATOR = Needs("env.type", "Name a simulator with --env.type", refuse="never")
_NO_SIMULATOR = Needs("env.type", "Add --env=null", lambda simulator: simulator is None)


@dataclass
class EnvConfig(Section, prefix="env."):
    """A field left at None takes the simulator's own value."""

    type: str = ""
    """pusht, aloha, metaworld, libero, demo, gym for any Gymnasium id, or one that a package registers."""
    task: str | None = None
    """Such as AlohaTransferCube-v0; for gym an id, or module:id. metaworld takes a list with commas of tasks,
    difficulties, MT10 or MT50, and libero one of suites."""
    task_ids: list[int] | None = None
    """Play only these tasks of each of libero's suites or metaworld's groups."""
    episode_length: int | None = flag(None, min=1)
    """Steps after which an episode is cut off: 300 in pusht and 400 in aloha."""
    obs_type: str | None = None
    """What is observed, such as environment_state_agent_pos. By default what the policy reads."""
    prompt: str | None = flag(None, aliases=["env.instruction"])
    """The instruction for a policy that reads one. By default the simulator's, or else the dataset's."""
    fps: int | None = flag(None, min=1)
    """Frames per second of the videos. In libero also the actions a second: 20."""
    observation_height: int | None = flag(None, min=8)
    """Height of the cameras' pictures: 480 in metaworld and 360 in libero."""
    observation_width: int | None = flag(None, min=8)
    """Their width, with the same defaults."""
    camera_name: str | None = None
    """libero's cameras, with commas: agentview_image,robot0_eye_in_hand_image."""
    camera_name_mapping: dict[str, str] | None = None
    """libero's cameras -> NAME in observation.images.NAME. By default image and image2."""
    init_states: bool | None = None
    """Use libero's fixed start states, and not places drawn by the seed. By default except during training."""
    hard_reset: bool | None = None
    """Build libero's scene anew for each episode. That takes seconds, and gives the same episodes."""
    control_mode: str | None = flag(None, choices=("relative", "absolute"))
    """Whether libero's actions are changes of the hand's pose, which is the default, or poses."""
    # gym-pusht can't draw its marker on a smaller frame.
    visualization_width: int | None = flag(None, min=96, affects_score=False)
    """Width of pusht's and aloha's videos."""
    visualization_height: int | None = flag(None, min=96, affects_score=False)
    """Height of pusht's and aloha's videos."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the simulator's constructor."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.type:
            raise UserError("No simulator is chosen. Pass --env.type; --help names the built-in ones.")


@dataclass
class EvalConfig(Section, prefix="eval."):
    n_episodes: int = flag(50, _SIMULATOR, min=1)
    """Episodes of each task. Episode i starts from seed + i, and during training from 1000000000 + i."""
    batch_size: int = flag(0, min=0)
    """Episodes that each rank plays at once; 0 chooses. This changes the speed, not the scores."""
    use_async_envs: bool | None = flag(None, _SIMULATOR)
    """Step the simulators in processes of their own. By default all do but the demo task."""
    n_videos: int | None = flag(None, _SIMULATOR, min=0)
    """Film this many first episodes of each task. By default the tasks share 10, and during training 4."""
    film_failures: bool | None = flag(None, _SIMULATOR)
    """Film each task's first failure too, by replaying its actions. By default unless n_videos is 0."""
    max_episode_steps: int | None = flag(None, _SIMULATOR, min=1)
    """Cut each episode off after this many steps, unless the simulator's own limit is lower."""


@dataclass
class EvalAcceleratorConfig(Section, prefix="accelerator."):
    mixed_precision: str | None = flag(None, choices=PRECISIONS)
    """no, bf16 or fp16. By default bf16 on a GPU that has it, and no elsewhere."""
    cuda_graphs: bool = False
    """Replay each prediction, with all its denoising steps, as one CUDA graph. Unmeasured."""


@dataclass
class EvalEmaConfig(Section, prefix="ema."):
    use_for_eval: bool | None = None
    """Score the averaged weights. By default wherever a run or a checkpoint has them."""


@dataclass
class LatencyConfig(Section, prefix="latency."):
    steps: int = flag(0, min=0)
    """Steps of the simulator that pass while a chunk is computed."""
    join: str | None = flag(None, choices=JOINS)
    """How a chunk follows the last: rtc, blend, switch, or auto for rtc where the policy has it and else blend.
    With wait, the last command is held while the policy computes. By default auto, or wait with no latency."""


@dataclass
class HeldOutConfig(Section, prefix="dataset."):
    """Where episodes are taken from if there is no simulator. By default the dataset of the training."""

    repo_id: str | None = None
    """The dataset's name on the Hub."""
    root: str | None = None
    """The dataset's folder."""
    revision: str | None = None
    """The Hub branch, tag or commit."""
    episodes: list[int] | None = None
    """Choose among these episodes alone."""
    exclude_episodes: list[int] | None = None
    """Leave these episodes out."""


@dataclass
class EvalRunConfig(Section, prefix=""):
    policy: PolicyConfig
    env: EnvConfig | None = None
    eval: EvalConfig = field(default_factory=EvalConfig)
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in the simulator -> names that the policy uses. They add to the checkpoint's."""
    output_dir: str | None = None
    """Where eval_info.json and the videos go. By default a new folder under outputs/eval."""
    job_name: str | None = None
    """The name in the default output_dir."""
    seed: int = flag(1000, min=0)
    """The first episode's seed."""
    nproc: int = flag(1, min=1)
    """Ranks to start on this machine."""
    tf32: bool = True
    """Let fp32 products use TF32, where the GPU has it."""
    accelerator: EvalAcceleratorConfig = field(default_factory=EvalAcceleratorConfig)
    ema: EvalEmaConfig = field(default_factory=EvalEmaConfig)
    latency: LatencyConfig = field(default_factory=LatencyConfig)
    compare: list[str] = field(default_factory=list)
    """More checkpoints to score on the same episodes, such as '[run_b, run_c]'. Every pair is tested."""
    dataset: HeldOutConfig | None = None
    require_held_out: bool = flag(True, _NO_SIMULATOR)
    """Score only the dataset's episodes that the checkpoints say they weren't trained on."""
    compared: tuple[PolicyConfig, ...] = hidden(())
    """The settings of those in `compare`, if flags have changed them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.env is None and self.latency != LatencyConfig():
            raise UserError("--latency.* has no effect without a simulator. Name one with --env.type.")
        if self.env is not None and self.dataset is not None:
            raise UserError("--env.type and --dataset.* both say what to score the policy on. Leave one out.")
