"""Any map-style dataset, in the place of a LeRobot dataset."""

import hashlib
import logging
import math
import zlib
from collections.abc import Container, Iterable
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves
from torch.utils.data import IterableDataset

from paceline.config.dataset import DatasetConfig
from paceline.config.train import TrainConfig
from paceline.data import statistics
from paceline.data.interface import Dataset, Inherited, Sampler, Samples
from paceline.data.map_style.reader import ItemReader
from paceline.data.map_style.translation import robot_of, translate
from paceline.data.sampler import EpochSampler
from paceline.errors import UserError
from paceline.features import (
    ACTION,
    LEAF,
    STRUCTURE,
    TASK,
    Batch,
    Feature,
    FeatureType,
    Stats,
    Windows,
    pad_key,
    vector_type,
)
from paceline.formatting import abridge
from paceline.robot import Robot

logger = logging.getLogger(__name__)

_SURVEYED, _SURVEY_BATCH = 2048, 32


def open_map_style(
    config: TrainConfig, training: Any, held_out: Any, *, opaque: bool, inherited: Inherited
) -> "MapStyleDataset":
    """`opaque` items go to the model as they are. Others are dicts of LeRobot's features."""
    given = [training] if held_out is None else [training, held_out]
    for dataset in given:
        _check_map_style(dataset)
    _check_settings(config, has_held_out=held_out is not None, opaque=opaque)
    size = len(training)
    kept = size - math.ceil(size * config.dataset.eval_split)
    if not kept:
        raise UserError(f"dataset.eval_split={config.dataset.eval_split} holds out every item. Lower it.")
    reader = ItemReader(given, config.num_workers)
    base = inherited.robot if inherited.sets_features and not config.dataset.new_robot else Robot()
    base = replace(base, fps=None) if config.finetune.allow_new_fps else base
    robot = Robot() if opaque else robot_of(reader.read(0, [0], [0]), base, config.rename_map)
    data = MapStyleDataset(config, robot, reader, 0, range(kept), opaque)
    number, rows = (0, range(kept, size)) if held_out is None else (1, range(len(held_out)))
    data.held_out = MapStyleDataset(config, robot, reader, number, rows, opaque) if rows else None
    return data


class MapStyleDataset(Dataset):
    cuts_windows = is_cacheable = False
    held_out: "MapStyleDataset | None"

    def __init__(
        self, config: TrainConfig, robot: Robot, reader: ItemReader, number: int, rows: range, opaque: bool
    ) -> None:
        self._seed, self.rename_map, self.robot = config.seed, config.rename_map, robot
        self._reader, self._number, self._rows = reader, number, rows
        self.opaque = opaque

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, indices: Iterable[int], positions: Iterable[int]) -> Any:
        """Each item's position in the stream of samples seeds whatever is random in it."""
        seeds = [zlib.crc32(f"{self._seed}/item/{position}".encode()) for position in positions]
        batch = self._reader.read(self._number, [self._rows[index] for index in indices], seeds)
        return batch if self.opaque else translate(batch, self.robot)

    @cached_property
    def features(self) -> dict[str, Feature]:  # type: ignore[override]
        first = {} if self.opaque else self.read([0], [0])
        return {
            key: _feature(key, value)
            for key, value in first.items()
            if key == ACTION or (key.startswith("observation.") and not key.endswith(pad_key("")))
        }

    @cached_property
    def tasks(self) -> list[str]:
        """Those of a few items."""
        indices = self._spread(_SURVEY_BATCH)
        return [] if self.opaque else list(dict.fromkeys(self.read(indices, indices).get(TASK, [])))

    @property
    def known_names(self) -> set[str]:
        return {
            *self.features,
            *(name for key in self.features for each in self.robot.origins(key) for name in each.columns),
        }

    def describe(self) -> str:
        held_out = "" if self.held_out is None else f", and {len(self.held_out):,} held out"
        return f"{len(self):,} items{held_out}" + "; nothing is normalized" * self.opaque

    def names(self, key: str) -> list[str]:
        return [str(joint) for joint in range(self.features[key].shape[0])] if key in self.features else []

    def stats_of(self, keys: Iterable[str]) -> Stats:
        """ImageNet's for cameras; for vectors, those of evenly spaced items."""
        keys = list(keys)
        vectors: dict[str, list[Tensor]] = {
            key: [] for key in keys if self.features[key].type is not FeatureType.VISUAL
        }
        indices = self._spread(_SURVEYED if vectors else 0)
        for first in range(0, len(indices), _SURVEY_BATCH):
            batch = self.read(part := indices[first : first + _SURVEY_BATCH], part)
            for key, rows in vectors.items():
                rows.append(batch[key].flatten(0, -2).clone())
        stats = {key: statistics.as_float32(statistics.FULL_RANGE | statistics.IMAGENET) for key in keys}
        for key, rows in vectors.items():
            if not (values := torch.cat(rows).double()).isfinite().all():
                raise UserError(f"{key} has values that aren't finite. Leave those items out.")
            stats[key] = statistics.of_rows(key, values.numpy(), self.names(key), "dataset=")
        return stats

    @cached_property
    def fingerprint(self) -> str:
        """The length and a few items. Their seeds leave out the run's, which is compared by itself."""
        rows = [self._rows[index] for index in self._spread(4)]
        leaves = tree_leaves(self._reader.read(self._number, rows * 2, [0] * 2 * len(rows)))
        tensors = [leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)]
        halves = [
            [half.reshape(-1).view(torch.uint8).numpy().tobytes() for half in t.chunk(2)] for t in tensors
        ]
        digest = hashlib.sha256(repr((len(self), [tuple(each.shape) for each in tensors])).encode())
        if all(first == second for first, second in halves):
            digest.update(b"".join(first for first, _ in halves))
        else:
            logger.warning(
                "The dataset gives other values each time it is read, so no resume will be exact. "
                "Draw its random numbers from the global generator of torch, numpy or random."
            )
        return digest.hexdigest()[:32]

    def samples(self, windows: Windows) -> Samples:
        return MapStyleSamples(self, windows)

    def close(self) -> None:
        self._reader.close()

    def _spread(self, most: int) -> list[int]:
        return np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(int).tolist()


class MapStyleSamples(Samples):
    """An item holds its own windows, which are only checked."""

    def __init__(self, dataset: MapStyleDataset, windows: Windows) -> None:
        self._dataset, self._offsets = dataset, windows.offsets
        # By feature, each item's entries that aren't padding; -1 until it has been read.
        self._unpadded: dict[str, np.ndarray] = {}
        if not dataset.opaque:
            first = dataset.read([0], [0])
            if missing := [key for key in self._offsets if key not in first]:
                raise UserError(f"The policy reads {abridge(missing)}, which the items lack. Add them.")
            masked = [key for key, offsets in self._offsets.items() if offsets and pad_key(key) in first]
            self._unpadded = {key: np.full(len(dataset), -1) for key in masked}
        self.gather(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self._dataset)

    def sampler(self, seed: int) -> Sampler:
        return EpochSampler(len(self), seed)

    def gather(
        self, indices: np.ndarray, position: int | None = None, as_slots: Container[str] = ()
    ) -> Batch:
        positions = indices.tolist() if position is None else range(position, position + len(indices))
        items = self._dataset.read(indices.tolist(), positions)
        batch: Batch = {"index": torch.tensor(indices)}
        if self._dataset.opaque:
            leaves, batch[STRUCTURE] = tree_flatten(items)
            return batch | {f"{LEAF}{number}": leaf for number, leaf in enumerate(leaves)}
        for key, offsets in self._offsets.items():
            batch[key] = self._window(key, items[key])
            if offsets is not None:
                never = torch.zeros(len(indices), len(offsets), dtype=torch.bool)
                batch[pad_key(key)] = items.get(pad_key(key), never).bool().view_as(never)
        for key, counts in self._unpadded.items():
            counts[indices] = (~batch[pad_key(key)]).sum(1).numpy()
        return batch | {TASK: list(items.get(TASK, [""] * len(indices)))}

    def unpadded(self, key: str, indices: np.ndarray) -> int:
        if self._dataset.opaque:
            raise UserError(f"LossTerm(unpadded={key!r}) needs windows. Give the Policy a PolicyConfig.")
        if key not in self._unpadded:
            return len(indices) * len(self._offsets.get(key) or (0,))
        if len(unread := indices[self._unpadded[key][indices] < 0]):
            self.gather(unread)
        return int(self._unpadded[key][indices].sum())

    def describe(self) -> str:
        return "none; each item is read when it is needed"

    def corrections(self) -> list[str]:
        typed, made = self._dataset.rename_map, self._dataset.robot.made
        lost = [pad_key(old) for old in typed if pad_key(old) in made and pad_key(old) not in typed]
        return [f"{key} now follows its feature's new name, and so takes effect" for key in lost]

    def _window(self, key: str, values: Tensor) -> Tensor:
        offsets, shape = self._offsets[key], self._dataset.features[key].shape
        wanted = shape if offsets is None else (len(offsets), *shape)
        if math.prod(values.shape[1:]) != math.prod(wanted):
            frames = "one frame" if offsets is None else f"the frames {offsets[0]} to {offsets[-1]} from now"
            raise UserError(
                f"An item's {key} has the shape {tuple(values.shape[1:])}, and the policy reads {wanted}: "
                f"{frames}. Return that, or change the policy's settings."
            )
        values = values.reshape(len(values), *wanted)
        return values if values.dtype == torch.uint8 and len(shape) == 3 else values.float()


def _feature(key: str, batch: Any) -> Feature:
    if not isinstance(batch, Tensor) or batch.ndim < 2:
        raise UserError(f"An item's {key} must be a tensor or an array with at least one axis.")
    if not key.startswith("observation.image"):
        return Feature(vector_type(key), (batch.shape[-1],))
    if batch.ndim < 4 or batch.shape[-3] != 3 or (batch.dtype != torch.uint8 and batch.max() > 1.001):
        raise UserError(
            f"An item's {key} is {batch.dtype} {tuple(batch.shape[1:])}, up to {batch.max():g}. "
            "Return images as (3, H, W), in uint8 or as floats in [0, 1]."
        )
    return Feature(FeatureType.VISUAL, tuple(batch.shape[-3:]))


def _check_map_style(dataset: Any) -> None:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | IterableDataset) or not is_indexed:
        raise UserError(
            f"A dataset needs len() and items by number, which {type(dataset).__name__} doesn't give. Pass "
            "the Dataset behind a DataLoader. A LeRobot dataset's folder goes into config.dataset.root."
        )
    if not len(dataset):
        raise UserError(f"The {type(dataset).__name__} has no items. Pass a dataset that has some.")


def _check_settings(config: TrainConfig, has_held_out: bool, opaque: bool) -> None:
    defaults = DatasetConfig(eval_split=0.0 if has_held_out else config.dataset.eval_split)
    defaults.new_robot = config.dataset.new_robot
    given = [
        f"config.dataset.{each.name}"
        for each in fields(defaults)
        if getattr(config.dataset, each.name) != getattr(defaults, each.name)
    ]
    if given := given + ["config.rename_map"] * bool(opaque and config.rename_map):
        raise UserError(f"{given[0]} doesn't apply to the datasets that you passed. Leave it out.")
