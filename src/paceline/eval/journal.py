"""The finished episodes of an evaluation that is under way, so that a stopped one goes on where it was."""

import contextlib
import json
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
import xxhash

from paceline.config.serialization import encode
from paceline.envs.interface import EpisodeStart
from paceline.envs.player import Episode
from paceline.inference.interface import Predictor

FOLDER = "episodes"


def fingerprint(predictor: Predictor, settings: Mapping[str, Any]) -> str:
    """Of all that decides an episode besides its start. By content, since `checkpoints/last` moves on."""
    device = predictor.device.type
    with predictor.autocast():
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    policy = encode(predictor.policy.config) | {"pretrained_path": None}
    facts = [settings, policy, device, precision, torch.__version__]
    digest = xxhash.xxh3_128(json.dumps(facts, default=repr).encode())
    for name, tensor in predictor.policy.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    for key, statistics in sorted(predictor.processor.stats.items()):
        for name, values in sorted(statistics.items()):
            digest.update(f"{key}/{name}".encode() + np.asarray(values, np.float32).tobytes())
    return digest.hexdigest()


class Journal:
    """Each process appends to a file of its own, named by the fingerprint. No other evaluation's is ever read."""

    def __init__(self, folder: Path, key: str, earlier: Path | None = None) -> None:
        """`earlier` holds the default folders, in one of which the same command may have been stopped."""
        self._file = folder / FOLDER / f"{key}.{secrets.token_hex(4)}"
        pattern = f"{FOLDER}/{key}.*"
        self._found = {*folder.glob(pattern)}
        if earlier is not None:
            self._found |= {*earlier.glob(f"*/*/{pattern}"), *earlier.glob(f"*/*/*/{pattern}")}

    def read(self) -> list[Episode]:
        return [episode for file in sorted(self._found) for episode in _entries(file)]

    def add(self, episode: Episode) -> None:
        actions = episode.actions
        entry = {name: getattr(episode, name) for name in ("start", "prompt", "rewards", "success", "fault")}
        entry["actions"] = (actions.tobytes(), actions.dtype.str, actions.shape)
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            file.write(msgpack.packb(entry, default=lambda number: number.item()))

    def discard(self) -> None:
        """Once the results are written. Code may change, so a finished evaluation is played anew."""
        for file in (self._file, *self._found):
            with contextlib.suppress(OSError):
                file.unlink()
                file.parent.rmdir()


def _entries(file: Path) -> Iterator[Episode]:
    """Up to the first that a kill has cut short."""
    with (
        contextlib.suppress(OSError, ValueError, TypeError, KeyError, msgpack.UnpackException),
        file.open("rb") as stream,
    ):
        for entry in msgpack.Unpacker(stream):
            content, dtype, shape = entry["actions"]
            actions = np.frombuffer(content, dtype).reshape(shape).copy()
            yield Episode(**entry | {"start": EpisodeStart(*entry["start"]), "actions": actions})
