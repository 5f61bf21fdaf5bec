"""How much memory a rank uses, and what to do when there isn't enough."""

import resource
import sys

import torch

from paceline.errors import UserError
from paceline.optim.presets import suits_bf16_moments
from paceline.training.context import RunContext
from paceline.training.setup.model import build_trainable

_USABLE = 0.97
"""CUDA itself and the smallest step take the rest of a GPU."""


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


def gpu_gb(device: torch.device) -> float | None:
    return torch.cuda.get_device_properties(device).total_memory / 1e9 if device.type == "cuda" else None


def check_state_fits(context: RunContext) -> None:
    """Before a VLA takes minutes to download and load."""
    config, device = context.config, context.world.device
    if not (config.policy.large and config.policy.builtin) or (room_gb := gpu_gb(device)) is None:
        return
    from paceline.training.measure.footprint import state_footprint

    policy = build_trainable(config, context.precision, meta=True)
    if (needed_gb := sum(state_footprint(context, policy).on_device.values()) / 1e9) > _USABLE * room_gb:
        raise UserError(
            f"Weights, gradients and the optimizer need {needed_gb:.1f} GB, too much for the {room_gb:.1f} GB of "
            f"{device}. {remedies(context, only_state=True)}"
        )


def out_of_memory(context: RunContext) -> UserError:
    device = context.world.device
    in_use = f"{peak_memory_gb(device):.1f} GB at the peak"
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        others = max(0, total - free - torch.cuda.memory_reserved(device))
        in_use += f", of {total / 1e9:.1f} GB; other programs and CUDA itself hold {others / 1e9:.1f} GB"
    return UserError(
        f"Out of memory on {device}, with {in_use}.\n"
        f"In use: {context.layout}; {context.precision}; batch {context.batching}. {remedies(context)}"
    )


def remedies(context: RunContext, only_state: bool = False) -> str:
    """With `only_state`, those that help however small the batch is."""
    config, batching, layout = context.config, context.batching, context.layout
    on_gpu, recompute = (
        context.world.device.type == "cuda",
        "--accelerator.activation_checkpointing.mode=full",
    )
    smaller = batching.split()
    halve_moments = f"--optimizer.moment_dtype=bfloat16{'' if layout.recompute else f' {recompute}'}"
    gentle = {
        f"{halve_moments}  (fits all of pi0 or pi0.5 in 48 GB)": config.policy.large
        and suits_bf16_moments(config.optimizer)
        and not config.optimizer.moment_dtype,
        "--parallelism.dp_shard=-1  (splits weights and optimizer over all ranks)": layout.replicas > 1,
    }
    for_steps = {
        f"--batch_size={smaller.size} --accelerator.gradient_accumulation.steps={smaller.accumulation}  "
        f"(keeps the global batch of {batching.total})": smaller != batching,
        f"{recompute}  (recomputes activations)": not layout.recompute,
        "--accelerator.fsdp.reshard_after_forward=true  (frees weights sooner)": not layout.reshard_after_forward,
        "--accelerator.mixed_precision=bf16  (halves the activations)": context.precision.name == "no",
        "--accelerator.resident_gb=0  (keeps cached frames on the host)": on_gpu,
        "--accelerator.cuda_graphs=false  (lets steps and evaluation share memory)": layout.graphs,
    }
    drastic = {
        "--accelerator.fsdp.cpu_offload=true  (keeps weights on the host)": on_gpu and not layout.cpu_offload,
        "--optimizer.freeze='[PATTERN]'  (trains fewer parameters)": True,
    }
    listed = gentle | ({} if only_state else for_steps) | drastic
    return "Any of these would help:" + "".join(
        f"\n  {flags}" for flags, applies in listed.items() if applies
    )
