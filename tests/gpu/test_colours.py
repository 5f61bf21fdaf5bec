"""Planes become on the device the colours that the table lists."""

from unittest import mock

import numpy as np
import torch

from paceline.data.cache.colours import DeviceColours


def test_each_pixel_takes_its_own_luma_and_its_blocks_chroma(world):
    table = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(-1, 4)[:, :3].copy()  # Y, V and U themselves
    planes = mock.Mock(height=48, width=64, size=48 * 64 * 3 // 2, colour_table=lambda: table)
    rows = torch.randint(256, (5, 2, planes.size), dtype=torch.uint8, generator=torch.manual_seed(0))
    got = DeviceColours({"top": planes}, world.device)({"top": rows.to(world.device)})["top"]
    y, u, v = rows.split([48 * 64, 24 * 32, 24 * 32], dim=-1)
    u, v = (each.reshape(5, 2, 24, 32).repeat_interleave(2, 2).repeat_interleave(2, 3) for each in (u, v))
    assert got.cpu().equal(torch.stack([y.reshape(5, 2, 48, 64), v, u], dim=2))
