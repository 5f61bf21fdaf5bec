"""Choosing a device, and its settings."""

import os

import torch

from paceline.device.heap import keep_heap
from paceline.errors import UserError
from paceline.formatting import counted


def default_device(ranks: int = 1) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if ranks == 1 and torch.backends.mps.is_available() else "cpu"


def take_device(
    requested: str | None, local_rank: int = 0, local_size: int = 1, ranks: int = 1
) -> torch.device:
    kind, _, index = (requested or default_device(ranks)).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not index.isdigit()):
        raise UserError(f"--policy.device={requested} is not supported. Use mps, cuda, cuda:N or cpu.")
    if kind == "cpu":
        keep_heap()
        return torch.device("cpu")
    if kind == "mps":
        if int(index or 0) or not torch.backends.mps.is_available():
            raise UserError(
                f"--policy.device={requested}, but PyTorch sees no such Apple GPU. Leave the flag out."
            )
        if ranks > 1:
            raise UserError(
                f"--policy.device={requested} takes one process, not {ranks}: PyTorch can't exchange its "
                "tensors. Leave out --nproc, or use --policy.device=cpu."
            )
        return torch.device("mps", 0)
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise UserError(
            f"--policy.device={requested}, but PyTorch sees {counted(count, 'GPU')}. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or use --policy.device=cpu."
        )
    if index and local_size > 1:
        raise UserError(
            f"--policy.device={requested} would put all ranks on one GPU. Use --policy.device=cuda, "
            "and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    # Slurm may show each task its own GPU alone. Ranks that really share one are found once they have met.
    device = torch.device("cuda", int(index) if index else local_rank % count)
    torch.cuda.set_device(device)
    return device


def seed_device(device: torch.device, seed: int) -> None:
    """The host's generator, and the device's own."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)


def tune_kernels(deterministic: bool, tf32: bool = True) -> None:
    """GPU settings, as in LeRobot: TF32 and cuDNN's autotuner, unless runs must repeat bit for bit."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = not deterministic
    # An H100 prefers cuDNN's attention, whose masked form gives NaN gradients at some lengths (pytorch#196678).
    # A VLA's length follows its prompts. PyTorch's own two fused kernels remain.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
