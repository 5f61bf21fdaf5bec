"""For models that draw random numbers of their own, so that their scores repeat too."""

import zlib

import torch


def seed_generators(key: str) -> None:
    """Only inside `Predictor.evaluating`, which puts them back."""
    seed = zlib.crc32(key.encode())
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
