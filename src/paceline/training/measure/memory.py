"""How much memory a rank uses, and what to do when there isn't enough."""

import resource
import sys

import torch

from paceline.errors import UserError
from paceline.optim.presets import suits_bf16_moments
from paceline.training.context import RunContext


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9  # it keeps what it once needed
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, cuDNN and cuBLAS have no exception class of their own for it.
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "std::bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def out_of_memory(context: RunContext) -> UserError:
    device, batching, layout = context.world.device, context.batching, context.layout
    on_gpu = device.type == "cuda"
    in_use = f"{peak_memory_gb(device):.1f} GB at the peak"
    if on_gpu:
        free, total = torch.cuda.mem_get_info(device)
        others = max(0, total - free - torch.cuda.memory_reserved(device))
        in_use += f", of {total / 1e9:.1f} GB; other programs and CUDA itself hold {others / 1e9:.1f} GB"
    smaller = next((size for size in range(batching.size // 2, 0, -1) if batching.size % size == 0), 0)
    accumulation = batching.accumulation * batching.size // max(1, smaller)
    split = f"--batch_size={smaller} --accelerator.gradient_accumulation.steps={accumulation}"
    optimizer, recompute = context.config.optimizer, "--accelerator.activation_checkpointing.mode=full"
    halve_moments = f"--optimizer.moment_dtype=bfloat16{'' if layout.recompute else f' {recompute}'}"
    remedies = {
        f"{halve_moments}  (fits all of pi0 or pi0.5 in 48 GB)": context.config.policy.large
        and suits_bf16_moments(optimizer)
        and not optimizer.moment_dtype,
        f"{split}  (keeps the global batch of {batching.total})": smaller,
        f"{recompute}  (recomputes activations)": not layout.recompute,
        "--parallelism.dp_shard=-1  (splits weights and optimizer over all ranks)": layout.replicas > 1,
        "--accelerator.fsdp.reshard_after_forward=true  (frees weights sooner)": not layout.reshard_after_forward,
        "--accelerator.mixed_precision=bf16  (halves the activations)": context.precision.name == "no",
        "--accelerator.fsdp.cpu_offload=true  (keeps weights on the host)": on_gpu and not layout.cpu_offload,
        "--accelerator.resident_gb=0  (keeps cached frames on the host)": on_gpu,
        "--accelerator.cuda_graphs=false  (lets steps and evaluation share memory)": layout.graphs,
        "--optimizer.freeze='[PATTERN]'  (trains fewer parameters)": True,
    }
    lines = [f"  {remedy}" for remedy, applies in remedies.items() if applies]
    return UserError(
        f"Out of memory on {device}, with {in_use}.\n"
        f"In use: {layout}; {context.precision}; batch {batching}. Any of these would help:\n"
        + "\n".join(lines)
    )
