"""Everything that `paceline train` takes."""

from dataclasses import dataclass, field

from paceline.config.checks import at_least
from paceline.config.dataset import DatasetConfig
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.config.finetune import FinetuneConfig
from paceline.config.optimizer import EmaConfig, OptimizerConfig, SchedulerConfig
from paceline.config.parallel import AcceleratorConfig, ParallelismConfig, ProfilerConfig
from paceline.config.peft import PeftConfig
from paceline.config.policy import PolicyConfig
from paceline.config.section import Section, check_sections
from paceline.config.tracking import TensorBoardConfig, TrackioConfig, WandbConfig
from paceline.errors import UserError


@dataclass
class ValidationConfig(Section):
    at_start: bool | None = None
    """Also validate and evaluate before the first step. A fine-tune does by default: its start may be the best."""
    best_metric: str | None = None
    """What checkpoints/best follows: by default eval/pc_success or, with no simulator, val/action_error."""
    patience: int = 0
    """Stop after this many scores in a row that don't improve best_metric; 0 never stops."""

    def __post_init__(self) -> None:
        at_least(0, self, "validation.", "patience")


@dataclass
class TrainConfig(Section):
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names in the dataset and simulator -> names that the policy uses."""
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    output_dir: str | None = None
    """The run's folder. A run that is already there resumes. By default a new one under outputs/train."""
    job_name: str | None = None
    """The run's name in trackers and in the default output_dir."""
    dry_run: bool = False
    """Check the run, fetch what it needs and estimate the memory of each of nproc ranks, without training."""
    seed: int = 1000
    """With the settings and the data, this decides the whole run."""

    steps: int | None = None
    """Optimizer updates in all; 100,000 unless epochs is given."""
    epochs: float | None = None
    """The length in passes over the data, in place of steps."""
    batch_size: int | None = None
    """Samples in each forward pass of each rank; 8 unless global_batch_size is given."""
    global_batch_size: int | None = None
    """Samples in each update, on any number of ranks. With batch_size, accumulation makes up the rest."""

    use_policy_training_preset: bool = True
    """Take what --optimizer.* and --scheduler.* leave out from the policy's preset."""
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    peft: PeftConfig | None = None
    max_skipped_steps: int = 10
    """Stop after this many non-finite gradients in a row."""

    nproc: int = 1
    """Ranks to start on this machine."""
    max_restarts: int = 0
    """How often --nproc starts the ranks again after one has failed."""
    parallelism: ParallelismConfig = field(default_factory=ParallelismConfig)
    accelerator: AcceleratorConfig = field(default_factory=AcceleratorConfig)
    cudnn_deterministic: bool = False
    """Use deterministic GPU kernels only, so that a resume is bit for bit there too."""
    tf32: bool = True
    """Let a GPU round fp32's matrix products and convolutions to TF32, which is faster."""
    num_workers: int = 4
    """Threads that load batches ahead of each rank; 0 loads them in the loop."""
    prefetch_factor: int = 4
    """Batches that each of those threads may have ready."""
    tolerance_s: float = 1e-4
    """How far a video frame's time may lie from its row's."""

    save_checkpoint: bool = True
    """False writes no checkpoint at all, not even on a signal."""
    save_freq: int = 20_000
    """Steps between checkpoints; 0 for none but the last step's."""
    save_epochs: float | None = None
    """Epochs between checkpoints, in place of save_freq."""
    save_minutes: float | None = None
    """Also save whenever this long has passed since the last checkpoint."""
    keep_last: int = 0
    """Delete all but this many of the newest checkpoints, and the best; 0 keeps all."""
    resume: bool = False
    """Insist on resuming: refuse to start afresh if output_dir has no checkpoint."""
    allow_changes: bool = False
    """Let a resume go on with settings that differ from the run's. They take effect."""

    log_freq: int = 200
    """Steps between logged lines; 0 for none but the last step's."""
    trackio: TrackioConfig = field(default_factory=TrackioConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
    profiler: ProfilerConfig = field(default_factory=ProfilerConfig)

    env: EnvConfig | None = None
    eval: EvalConfig = field(default_factory=EvalConfig)
    env_eval_freq: int = 20_000
    """Steps between evaluations in the simulator; 0 for none."""
    eval_steps: int = 0
    """Steps between validations on the held-out episodes; 0 validates whenever save_freq saves."""
    eval_epochs: float | None = None
    """Epochs between validations, in place of eval_steps."""
    max_eval_samples: int = 0
    """Validate on this many evenly spaced samples; 0 for all."""
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    def __post_init__(self) -> None:
        check_sections(self)
        at_least(1, self, "", "steps", "batch_size", "global_batch_size", "nproc", "prefetch_factor")
        at_least(1, self, "", "max_skipped_steps")
        at_least(0, self, "", "seed", "max_restarts", "num_workers", "tolerance_s", "save_freq", "keep_last")
        at_least(0, self, "", "log_freq", "env_eval_freq", "eval_steps", "max_eval_samples")
        at_least(1e-6, self, "", "epochs", "save_epochs", "eval_epochs", "save_minutes")
        if self.finetune != FinetuneConfig() and self.policy.pretrained_path is None:
            raise UserError("--finetune.* needs a policy to start from. Add --policy.path, or leave it out.")
        if self.peft is not None and self.policy.pretrained_path is None:
            raise UserError("--peft adapts a trained policy. Name one with --policy.path.")
        if self.peft is not None and self.finetune.restart_resized:
            raise UserError(
                "--peft would freeze the random tensors that --finetune.restart_resized makes. Leave one out."
            )
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both give the run's length. Leave one of them out.")
