"""Turns the decoder's planes into RGB on the device, so that half the bytes cross the bus or stay there."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline.config.train import TrainConfig
from paceline.data.interface import Samples
from paceline.features import Batch

if TYPE_CHECKING:
    from paceline.data.media.planes import Planes


def device_planes(config: TrainConfig, samples: Samples, device_type: str) -> Mapping[str, "Planes"]:
    """The cameras to send as planes. A CPU takes them only to keep them, since FFmpeg is faster there."""
    pays = device_type != "cpu" or config.accelerator.resident_gb
    return samples.planes() if pays and config.policy.capabilities.resident_frames else {}


def open_frame_cache(config: TrainConfig, samples: Samples, device_type: str) -> None:
    """In the form that this run reads fastest."""
    samples.with_planes(device_planes(config, samples, device_type)).prepare()


class DeviceColours:
    """Gives the host's very pixels, since each colour is looked up in a table of the host's converter."""

    def __init__(self, cameras: Mapping[str, "Planes"], device: torch.device) -> None:
        tables = {planes: planes.colour_table() for planes in set(cameras.values())}
        self._tables = {
            planes: torch.from_numpy(table).to(device)
            for planes, table in tables.items()
            if table is not None
        }
        self.cameras = {key: planes for key, planes in cameras.items() if planes in self._tables}
        """Those that it converts."""

    def __call__(self, batch: Batch) -> Batch:
        """Rows of planes become images, laid out as the host's are. A batch may have those already."""
        return batch | {
            key: self._to_rgb(batch[key], planes)
            for key, planes in self.cameras.items()
            if batch[key].shape[-1] == planes.size
        }

    def _to_rgb(self, rows: Tensor, planes: "Planes") -> Tensor:
        height, width = planes.height, planes.width
        y = rows[..., : height * width].unflatten(-1, (height // 2, 2, width // 2, 2))
        u, v = rows[..., height * width :].int().unflatten(-1, (2, height // 2, 1, width // 2, 1)).unbind(-5)
        colours = v.add(u, alpha=256).mul_(256) + y
        pixels = self._tables[planes].index_select(0, colours.flatten())
        return pixels.view(*rows.shape[:-1], height, width, 3).movedim(-1, -3)
