"""Layout and precision, under the names that LeRobot gives them.

A field left at None takes its value from the launcher, and then from the default.
"""

from dataclasses import dataclass, field

from paceline.config.checks import at_least, one_of
from paceline.config.section import Section
from paceline.errors import UserError

PRECISIONS = ("no", "bf16", "fp16")


@dataclass
class ParallelismConfig(Section):
    dp_shard: int | None = None
    """Ranks that share one copy of the model (FSDP); -1 takes all that dp_replicate leaves."""
    dp_replicate: int | None = None
    """Copies of the model; by default, as many as dp_shard leaves. With dp_shard above 1 this is HSDP."""
    timeout_s: float = 600.0
    """A rank that keeps the others waiting for this long is named, and the job ends."""

    def __post_init__(self) -> None:
        at_least(1, self, "parallelism.", "timeout_s")
        for name in ("dp_shard", "dp_replicate"):
            if getattr(self, name) != -1:
                at_least(1, self, "parallelism.", name)


@dataclass
class AccumulationConfig(Section):
    steps: int | None = None
    """Micro-batches of batch_size in each optimizer update."""

    def __post_init__(self) -> None:
        at_least(1, self, "accelerator.gradient_accumulation.", "steps")


@dataclass
class GradScalerConfig(Section):
    init_scale: float = 65536.0
    """What fp16 multiplies the loss by at first."""
    growth_factor: float = 2.0
    """What the scale is multiplied by after growth_interval steps without an overflow."""
    backoff_factor: float = 0.5
    """What the scale is multiplied by after an overflow."""
    growth_interval: int = 2000
    """Steps without an overflow after which the scale grows."""

    def __post_init__(self) -> None:
        at_least(2**-10, self, "accelerator.grad_scaler.", "init_scale")
        at_least(1, self, "accelerator.grad_scaler.", "growth_factor", "growth_interval")
        if not 0 < self.backoff_factor < 1:
            raise UserError("--accelerator.grad_scaler.backoff_factor must lie between 0 and 1.")


@dataclass
class FsdpConfig(Section):
    reshard_after_forward: bool | None = None
    """False keeps gathered weights until the backward pass: less traffic, more memory."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and optimizer state in the host's memory."""


@dataclass
class DdpConfig(Section):
    find_unused_parameters: bool = True
    """Allow parameters that get no gradient. Also fixes the order of sums, for exact resumes on 3+ ranks."""
    gradient_as_bucket_view: bool = True
    """Reduce gradients in place, without a second copy."""


@dataclass
class CompileConfig(Section):
    enable: bool | None = None
    """Run torch.compile on each of the policy's blocks."""
    backend: str | None = None
    """The backend of torch.compile; inductor by default."""
    mode: str | None = None
    """The mode of torch.compile."""
    fullgraph: bool | None = None
    """Treat a graph break as an error."""
    dynamic: bool | None = None
    """Compile for varying shapes."""


@dataclass
class ActivationCheckpointingConfig(Section):
    mode: str | None = None
    """full recomputes each block in the backward pass, to save memory; none doesn't."""

    def __post_init__(self) -> None:
        one_of(("none", "full"), self, "accelerator.activation_checkpointing.", "mode")


@dataclass
class AcceleratorConfig(Section):
    mixed_precision: str | None = None
    """no, bf16 or fp16. By default bf16 on a GPU that has it, and no elsewhere."""
    gradient_accumulation: AccumulationConfig = field(default_factory=AccumulationConfig)
    grad_scaler: GradScalerConfig = field(default_factory=GradScalerConfig)
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    ddp: DdpConfig = field(default_factory=DdpConfig)
    compile: CompileConfig = field(default_factory=CompileConfig)
    activation_checkpointing: ActivationCheckpointingConfig = field(
        default_factory=ActivationCheckpointingConfig
    )
    cuda_graphs: bool = False
    """Replay each step, and each prediction in evaluation, as one CUDA graph. Unmeasured."""
    resident_gb: float | None = None
    """The most cached frames to keep on each GPU; by default half the memory that the run leaves free."""

    def __post_init__(self) -> None:
        one_of(PRECISIONS, self, "accelerator.", "mixed_precision")
        at_least(0, self, "accelerator.", "resident_gb")


@dataclass
class ProfilerConfig(Section):
    enable: bool = False
    """Write a PyTorch profiler trace for each rank to traces/ in the run's folder."""
    wait: int = 5
    """Steps before the profiler starts."""
    warmup: int = 2
    """Steps that are profiled and discarded."""
    active: int = 3
    """Steps in the trace."""
    nvtx: bool = False
    """Mark the phases of each step with NVTX ranges, for Nsight Systems."""
    peak_tflops: float | None = None
    """One rank's peak arithmetic rate, for MFU. Known for common GPUs."""

    def __post_init__(self) -> None:
        at_least(0, self, "profiler.", "wait", "warmup")
        at_least(1, self, "profiler.", "active")
        if self.peak_tflops is not None and not self.peak_tflops > 0:
            raise UserError(f"--profiler.peak_tflops={self.peak_tflops} is out of range. Use more than 0.")
