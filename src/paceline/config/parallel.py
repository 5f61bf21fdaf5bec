"""Layout and precision, under the names that LeRobot gives them.

A field left at None takes its value from the launcher, and then from the default.
"""

from dataclasses import dataclass
from enum import StrEnum

from paceline.config.fields.properties import flag, needs_on, needs_type
from paceline.config.fields.section import Section, at_least
from paceline.errors import UserError

PRECISIONS = ("no", "bf16", "fp16")
_PROFILING = needs_on("profiler.enable", "never")
_COMPILING = needs_on("accelerator.compile.enable", "never")._replace(acts=lambda on: on is not False)


class Auto(StrEnum):
    """A setting that the run decides by measuring. It counts as off until a trial has turned it on."""

    AUTO = "auto"

    def __bool__(self) -> bool:
        return False


AUTO = Auto.AUTO


@dataclass
class ParallelismConfig(Section, prefix="parallelism."):
    dp_shard: int | None = None
    """Ranks that share one copy of the model (FSDP); -1 takes all that dp_replicate leaves."""
    dp_replicate: int | None = None
    """Copies of the model; by default, as many as dp_shard leaves. With dp_shard above 1 this is HSDP."""
    timeout_s: float = flag(600.0, min=1, aliases=["accelerator.init_process_group.timeout"])
    """A rank that keeps the others waiting for this long is named, and the job ends."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dp_shard", "dp_replicate"):
            if getattr(self, name) != -1:
                at_least(1, self, "parallelism.", name)


@dataclass
class AccumulationConfig(Section, prefix="accelerator.gradient_accumulation."):
    steps: int | None = flag(
        None, min=1, aliases=["gradient_accumulation_steps", "policy.gradient_accumulation_steps"]
    )
    """Micro-batches of batch_size in each optimizer update."""


@dataclass
class GradScalerConfig(Section, prefix="accelerator.grad_scaler."):
    init_scale: float = flag(65536.0, min=2**-10)
    """What fp16 multiplies the loss by at first."""
    growth_factor: float = flag(2.0, min=1)
    """What the scale is multiplied by after growth_interval steps without an overflow."""
    backoff_factor: float = 0.5
    """What the scale is multiplied by after an overflow."""
    growth_interval: int = flag(2000, min=1)
    """Steps without an overflow after which the scale grows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.backoff_factor < 1:
            raise UserError("--accelerator.grad_scaler.backoff_factor must lie between 0 and 1.")


@dataclass
class FsdpConfig(Section, prefix="accelerator.fsdp."):
    reshard_after_forward: bool | None = None
    """False keeps gathered weights until the backward pass: less traffic, more memory."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and optimizer state in the host's memory."""


@dataclass
class DdpConfig(Section, prefix="accelerator.ddp."):
    find_unused_parameters: bool = True
    """Allow parameters that get no gradient. Also fixes the order of sums, for exact resumes on 3+ ranks."""
    gradient_as_bucket_view: bool = True
    """Reduce gradients in place, without a second copy."""


@dataclass
class CompileConfig(Section, prefix="accelerator.compile."):
    enable: bool | Auto | None = flag(AUTO, aliases=["accelerator.compile.enabled"])
    """Run torch.compile on each of the policy's blocks. auto does if a trial on this GPU shows that it pays."""
    backend: str | None = None
    """The backend of torch.compile; inductor by default."""
    mode: str | None = None
    """The mode of torch.compile."""
    fullgraph: bool | None = None
    """Treat a graph break as an error."""
    dynamic: bool | None = None
    """Compile for varying shapes."""


@dataclass
class ActivationCheckpointingConfig(Section, prefix="accelerator.activation_checkpointing."):
    mode: str | None = flag(None, choices=("none", "full"))
    """full recomputes each block in the backward pass, to save memory; none doesn't."""


@dataclass
class AcceleratorConfig(Section, prefix="accelerator."):
    mixed_precision: str | None = flag(None, choices=PRECISIONS)
    """no, bf16 or fp16. By default bf16 on a GPU that has it, and no elsewhere."""
    gradient_accumulation: AccumulationConfig = flag(AccumulationConfig, may_change=True)
    grad_scaler: GradScalerConfig = flag(GradScalerConfig, needs_type("accelerator.mixed_precision", "fp16"))
    fsdp: FsdpConfig = flag(FsdpConfig, may_change=True)
    ddp: DdpConfig = flag(DdpConfig, may_change=True)
    compile: CompileConfig = flag(CompileConfig, _COMPILING, may_change=True)
    activation_checkpointing: ActivationCheckpointingConfig = flag(
        ActivationCheckpointingConfig, may_change=True
    )
    cuda_graphs: bool | Auto = flag(AUTO, may_change=True)
    """Replay each step, and each prediction in evaluation, as one CUDA graph. auto does if a trial favours it."""
    resident_gb: float | Auto | None = flag(AUTO, min=0, may_change=True)
    """The most cached frames to keep on each GPU. auto takes half the memory that the run leaves free."""


@dataclass
class ProfilerConfig(Section, prefix="profiler."):
    enable: bool = False
    """Write a PyTorch profiler trace for each rank to traces/ in the run's folder."""
    wait: int = flag(5, _PROFILING, min=0)
    """Steps before the profiler starts."""
    warmup: int = flag(2, _PROFILING, min=0)
    """Steps that are profiled and discarded."""
    active: int = flag(3, _PROFILING, min=1)
    """Steps in the trace."""
    nvtx: bool = False
    """Mark the phases of each step with NVTX ranges, for Nsight Systems."""
    peak_tflops: float | None = None
    """One rank's peak arithmetic rate, for MFU. Known for common GPUs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.peak_tflops is not None and not self.peak_tflops > 0:
            raise UserError(f"--profiler.peak_tflops={self.peak_tflops} is out of range. Use more than 0.")
