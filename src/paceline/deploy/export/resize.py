"""`images.resize` in integer arithmetic that ONNX has. Its own Resize rounds otherwise, which moves the actions."""

import numpy as np
import torch
from torch import Tensor


def resize(frames: Tensor, size: tuple[int, ...]) -> Tensor:
    """uint8 (…, H, W, C), to `size`. Like torch, it rounds to bytes after the columns and again after the rows."""
    for axis, length in ((-2, size[1]), (-3, size[0])):
        if frames.shape[axis] != length:
            lines = frames.transpose(axis, 0)
            frames = _resample(lines.flatten(1), length).unflatten(1, lines.shape[1:]).transpose(0, axis)
    return frames


def _resample(lines: Tensor, length: int) -> Tensor:
    places, weights, bits = _triangle_filter(len(lines), length)
    taps = lines.index_select(0, torch.tensor(places.ravel())).unflatten(0, places.shape)
    # float64 holds these sums exactly, and has a fast product, which integers lack.
    total = (torch.tensor(weights[:, None] / 2**bits) @ taps.double())[:, 0]
    return (total + 0.5).to(torch.uint8)


def _triangle_filter(before: int, after: int) -> tuple[np.ndarray, np.ndarray, int]:
    """For each new pixel the old ones that it reads, and their weights in 16-bit fixed point; that point's place."""
    scale = before / after
    reach, centres = max(scale, 1.0), (np.arange(after)[:, None] + 0.5) * scale
    first, end = ((centres + side * reach + 0.5).astype(int).clip(0, before) for side in (-1, 1))
    places = first + np.arange((end - first).max())
    weights = (1 - abs((places - centres + 0.5) * (1 / reach))).clip(0) * (places < end)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = next((bits for bits in range(22) if int(weights.max() * 2 ** (bits + 1) + 0.5) >= 2**15), 22)
    return places.clip(max=before - 1), np.floor(weights * 2**bits + 0.5), bits
