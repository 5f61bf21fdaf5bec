"""The one resizing of frames, for training and for the robot."""

import numpy as np


def resize(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Bilinear with antialiasing, as torchvision's `resize` does it. Both sides are uint8 (H, W, 3)."""
    import torch

    image = torch.tensor(pixels)[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
