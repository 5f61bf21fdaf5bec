"""From camera frames to a few keypoints' worth of features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.precision import Head
from paceline.policies.resnet.config import feature_map_size
from paceline.policies.resnet.model import ResNet, group_norm


def resize_and_crop(config: DiffusionConfig, frames: Tensor, place: Tensor | None) -> Tensor:
    """Frames are (B, S, 3, H, W). `place` (B, 2), in [0, 1), puts each sample's crop; None centres it."""
    if config.resize_shape:
        resized = F.interpolate(frames.flatten(0, 1), config.resize_shape, mode="bilinear", antialias=True)
        frames = resized.unflatten(0, frames.shape[:2])
    if config.crop is None:
        return frames
    height, width = config.crop
    spare_rows, spare_columns = frames.shape[-2] - height, frames.shape[-1] - width
    crops = frames.unfold(3, height, 1).unfold(4, width, 1)  # a view: (B, S, 3, top, left, height, width)
    if place is None:
        return crops[:, :, :, round(spare_rows / 2), round(spare_columns / 2)]
    top, left = (place[:, 0] * (spare_rows + 1)).long(), (place[:, 1] * (spare_columns + 1)).long()
    return crops[torch.arange(len(frames), device=frames.device), :, :, top, left]


def keypoint_grid(config: DiffusionConfig) -> Tensor:
    """(cells, 2): x and y, in [-1, 1], of each cell of the backbone's feature map."""
    y, x = (
        torch.linspace(-1, 1, count, dtype=torch.float64) for count in feature_map_size(config.encoded_size)
    )
    return torch.cartesian_prod(y, x).flip(1).float()


class ImageEncoder(nn.Module):
    """A ResNet and a spatial softmax (Levine et al., 2016): (N, 3, H, W) -> (N, 2 × keypoints)."""

    grid: Tensor

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        keypoints = config.spatial_softmax_num_keypoints
        self.backbone = ResNet(
            config.vision_backbone, group_norm if config.use_group_norm else nn.BatchNorm2d
        )
        self.heatmaps = Head(self.backbone.channels, keypoints)
        self.register_buffer("grid", keypoint_grid(config), persistent=False)
        self.out = nn.Linear(2 * keypoints, 2 * keypoints)

    def forward(self, images: Tensor) -> Tensor:
        cells = self.backbone(images).flatten(2).transpose(1, 2)  # (N, cells, channels)
        weights = self.heatmaps(cells).softmax(dim=1)
        points = (weights[..., None] * self.grid[:, None]).sum(dim=1)  # (N, keypoints, 2)
        return F.relu(self.out(points.flatten(1)))
