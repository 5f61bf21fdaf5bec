"""Everything that `paceline train` takes."""

from dataclasses import dataclass, field
from typing import Any

from paceline.config.dataset import DatasetConfig, SampleWeightingConfig
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.config.fields.properties import Needs, flag, needs_on, switch_for
from paceline.config.fields.schema import hidden
from paceline.config.fields.section import Section, check_sections
from paceline.config.finetune import FinetuneConfig, PeftConfig
from paceline.config.optimizer import EmaConfig, OptimizerConfig, SchedulerConfig
from paceline.config.parallel import AcceleratorConfig, ParallelismConfig, ProfilerConfig
from paceline.config.policy import PolicyConfig
from paceline.config.tracking import TensorBoardConfig, TrackioConfig, WandbConfig
from paceline.errors import UserError

DEFAULT_BATCH_SIZE = 8
_SIMULATOR = Needs("env.type", "Add --env.type", refuse="never")
_ROLLOUTS = Needs("env_eval_freq", "Raise --env_eval_freq", refuse="never")
_THREADS = Needs("num_workers", "Raise --num_workers", refuse="never")


@dataclass
class ValidationConfig(Section, prefix="validation."):
    at_start: bool | None = None
    """Also validate and evaluate before the first step. A fine-tune does by default: its start may be the best."""
    best_metric: str | None = None
    """What checkpoints/best follows: by default eval/pc_success or, with no simulator, val/action_error."""
    patience: int = flag(0, min=0)
    """Stop after this many scores in a row that don't improve best_metric; 0 never stops."""


@dataclass
class TrainConfig(Section, prefix=""):
    policy: PolicyConfig = flag(PolicyConfig, group="Policy")
    dataset: DatasetConfig = flag(DatasetConfig, group="Data")
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in the dataset and simulator -> names that the policy uses."""
    sample_weighting: SampleWeightingConfig | None = None
    finetune: FinetuneConfig = flag(FinetuneConfig, group="Run")
    output_dir: str | None = flag(None, may_change=True, aliases=["out_dir"])
    """The run's folder. A run that is already there resumes. By default a new one under outputs/train."""
    job_name: str | None = flag(None, may_change=True)
    """The run's name in trackers and in the default output_dir."""
    dry_run: bool = flag(False, may_change=True)
    """Check the run, fetch what it needs and estimate the memory of each of nproc ranks, without training."""
    seed: int = flag(1000, min=0)
    """With the settings and the data, this decides the whole run."""

    steps: int | None = flag(None, min=1, may_change=True, aliases=["offline.steps"])
    """Optimizer updates in all; 100,000 unless epochs is given."""
    epochs: float | None = flag(None, min=1e-6, may_change=True, instead_of="steps")
    """The length in passes over the data, in place of steps."""
    batch_size: int | None = flag(None, min=1, may_change=True)
    """Samples in each forward pass of each rank; 8 unless global_batch_size is given."""
    global_batch_size: int | None = flag(None, min=1, instead_of="batch_size")
    """Samples in each update, on any number of ranks. With batch_size, accumulation makes up the rest."""

    use_policy_training_preset: bool = flag(True, group="Optimization", may_change=True)
    """Take what --optimizer.* and --scheduler.* leave out from the policy's preset."""
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    ema: EmaConfig = flag(EmaConfig, needs_on("ema.enable", "never"))
    extra_losses: dict[Any, float] = field(default_factory=dict)
    """Losses to add to a built-in policy's own, with their weights, such as {my_module:smoothness: 0.1}."""
    given_losses: dict[str, Any] | None = hidden(None)  # noqa: RUF009
    """By name, those that Python code gave as functions or classes."""
    peft: PeftConfig | None = None
    max_skipped_steps: int = flag(10, min=1, may_change=True)
    """Stop after this many non-finite gradients in a row."""

    nproc: int = flag(1, min=1, group="Ranks and precision", may_change=True)
    """Ranks to start on this machine."""
    max_restarts: int = flag(0, min=0, may_change=True)
    """How often --nproc starts the ranks again after one has failed."""
    parallelism: ParallelismConfig = flag(ParallelismConfig, may_change=True)
    accelerator: AcceleratorConfig = field(default_factory=AcceleratorConfig)
    cudnn_deterministic: bool = flag(False, may_change=True)
    """Use deterministic GPU kernels only, so that a resume is bit for bit there too."""
    tf32: bool = True
    """Let a GPU round fp32's matrix products and convolutions to TF32, which is faster."""
    num_workers: int = flag(4, min=0, group="Data", may_change=True)
    """Threads that load batches ahead of each rank; 0 loads them in the loop."""
    prefetch_factor: int = flag(4, _THREADS, min=1, may_change=True)
    """Batches that each of those threads may have ready."""
    tolerance_s: float = flag(1e-4, min=0, may_change=True)
    """How far a video frame's time may lie from its row's."""

    save_checkpoint: bool = flag(True, group="Checkpoints", may_change=True)
    """False writes no checkpoint at all, not even on a signal."""
    save_freq: int = flag(20_000, switch_for("save_epochs"), min=0, may_change=True, negative_is_off=True)
    """Steps between checkpoints; 0 for none but the last step's."""
    save_epochs: float | None = flag(None, min=1e-6, may_change=True, instead_of="save_freq")
    """Epochs between checkpoints, in place of save_freq."""
    save_minutes: float | None = flag(None, needs_on("save_checkpoint", "never"), min=1e-6, may_change=True)
    """Also save whenever this long has passed since the last checkpoint."""
    keep_last: int = flag(0, needs_on("save_checkpoint", "never"), min=0, may_change=True)
    """Delete all but this many of the newest checkpoints, and the best; 0 keeps all."""
    resume: bool = flag(False, may_change=True)
    """Insist on resuming: refuse to start afresh if output_dir has no checkpoint."""
    allow_changes: bool = flag(False, may_change=True)
    """Let a resume go on with settings that differ from the run's. They take effect."""

    log_freq: int = flag(200, min=0, group="Tracking", may_change=True, negative_is_off=True)
    """Steps between logged lines; 0 for none but the last step's."""
    trackio: TrackioConfig = flag(TrackioConfig, needs_on("trackio.enable", "never"), may_change=True)
    wandb: WandbConfig = flag(WandbConfig, needs_on("wandb.enable", "never"), may_change=True)
    tensorboard: TensorBoardConfig = flag(TensorBoardConfig, may_change=True)
    profiler: ProfilerConfig = flag(ProfilerConfig, may_change=True)

    env: EnvConfig | None = flag(None, group="Evaluation", may_change=True)
    eval: EvalConfig = flag(EvalConfig, _SIMULATOR, _ROLLOUTS, may_change=True)
    env_eval_freq: int = flag(
        20_000, _SIMULATOR, min=0, may_change=True, negative_is_off=True, neutral=0, aliases=["eval_freq"]
    )
    """Steps between evaluations in the simulator; 0 for none."""
    eval_steps: int = flag(0, switch_for("eval_epochs"), min=0, may_change=True, negative_is_off=True)
    """Steps between validations on the held-out episodes; 0 validates whenever save_freq saves."""
    eval_epochs: float | None = flag(None, min=1e-6, may_change=True, instead_of="eval_steps")
    """Epochs between validations, in place of eval_steps."""
    max_eval_samples: int = flag(0, min=0, may_change=True)
    """Validate on this many evenly spaced samples; 0 for all."""
    validation: ValidationConfig = flag(ValidationConfig, may_change=True)

    # No setting. A command line has had its idle flags settled, which takes knowing what was typed.
    is_parsed = False

    def __post_init__(self) -> None:
        check_sections(self)
        super().__post_init__()
        if self.finetune != FinetuneConfig() and self.policy.pretrained_path is None:
            raise UserError("--finetune.* needs a policy to start from. Add --policy.path, or leave it out.")
        if self.peft is not None and self.policy.pretrained_path is None:
            raise UserError("--peft adapts a trained policy. Name one with --policy.path.")
        if self.peft is not None and self.finetune.restart_resized:
            raise UserError(
                "--peft would freeze the random tensors that --finetune.restart_resized makes. Leave one out."
            )
        if self.sample_weighting is not None and self.dataset.sources:
            raise UserError(
                "--sample_weighting reads one dataset's scores. Leave it or --dataset.sources out."
            )
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both give the run's length. Leave one of them out.")
