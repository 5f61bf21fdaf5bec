"""--sample_weighting: a frame's loss counts by the progress that its chunk makes (RA-BC, arXiv:2509.25358).

The progress is a signal of one of LeRobot's scores, which `lerobot-score` writes to scores/NAME.parquet.
"""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.dataset import SampleWeightingConfig
from paceline.data.findings import Unreadable, name_episodes
from paceline.data.quality.frame_values import read_frames
from paceline.data.quality.motion import Take
from paceline.data.storage.files import Folder, opened_table
from paceline.errors import UserError
from paceline.formatting import abridge

log = logging.getLogger(__name__)

Progress = tuple[np.ndarray, np.ndarray]
"""An episode's scored frames, and the progress at each."""

_UNSCORED: Progress = np.empty(0, np.int64), np.empty(0)


def read_progress(
    config: SampleWeightingConfig, folder: Folder, takes: Sequence[Take], lengths: Mapping[int, int]
) -> list[Progress]:
    """For each take. `lengths` lists all the dataset's episodes."""
    path = _find(config, folder)
    signal, again = str(config.signal_name), "Score the dataset again with `lerobot-score`."
    signals = _described(path, "info").get("signals", {})
    if signal not in signals:
        choices = abridge(signals, 30) or "none"
        raise UserError(f"--sample_weighting.signal_name={signal} is not in {path}. Its signals: {choices}.")
    if signals[signal].get("greater_is_better") is not True:
        raise UserError(f"RA-BC needs a signal that rises with progress, and {signal} isn't declared so.")
    scores, rows = (read_frames(path, name, "--sample_weighting") for name in (signal, "index"))
    starts = dict(zip(lengths, itertools.accumulate(lengths.values(), initial=0), strict=False))
    scored = _described(path, "dataset")
    has_shrunk = scored.get("total_episodes", 0) > len(lengths)
    for take in takes:
        frames, indices = rows.get(take.index, _UNSCORED)
        if has_shrunk or (frames >= len(take)).any() or (indices != starts[take.index] + frames).any():
            raise UserError(f"{path} doesn't fit episode {take.index}: the episodes have changed. {again}")
    found = [scores.get(take.index, _UNSCORED) for take in takes]
    if any(np.isinf(values).any() for _, values in found):
        raise UserError(f"{signal} is infinite in {path}. {again}")
    if unscored := [take.index for take in takes if take.index not in scores]:
        message = "%s has no scores for %s, whose frames get the weight %g."
        log.warning(message, path, name_episodes(unscored), config.fallback_weight)
    return found


def loss_weights(
    config: SampleWeightingConfig, progress: Sequence[Progress], lengths: Sequence[int], chunk: int
) -> list[np.ndarray]:
    """For each frame of each episode. Those of the scored frames average 1."""
    gains = [_gains(*each, length, chunk) for each, length in zip(progress, lengths, strict=True)]
    known = np.concatenate([each[~np.isnan(each)] for each in gains])
    mean, deviation = (known.mean(), known.std()) if len(known) else (0.0, 0.0)
    mean, deviation = max(float(mean), 0.0), max(float(deviation), config.epsilon)
    weights = []
    for gain in (each.astype(np.float32) for each in gains):  # LeRobot compares with kappa in float32
        ramp = ((gain - (mean - 2 * deviation)) / (4 * deviation + config.epsilon)).clip(0, 1)
        cases = np.isnan(gain), gain > config.kappa, gain >= 0
        weights.append(np.select(cases, (config.fallback_weight, 1, ramp), 0).astype(np.float32))
    scored = np.concatenate([each[frames] for each, (frames, _) in zip(weights, progress, strict=True)])
    if not any(each.any() for each in weights):
        raise UserError(
            f"By {config.signal_name}, no frame makes progress, so nothing would be learned. "
            "Choose another --sample_weighting.signal_name."
        )
    average = max(float(scored.mean()), config.epsilon) if len(scored) else 1.0
    return [each / average for each in weights]


def _gains(frames: np.ndarray, values: np.ndarray, length: int, chunk: int) -> np.ndarray:
    """The progress from each frame to a chunk later, or to the last scored frame. NaN where it is unknown."""
    progress = np.full(length, np.nan)
    progress[frames] = values
    return progress[np.minimum(np.arange(length) + chunk, frames.max(initial=0))] - progress


def _find(config: SampleWeightingConfig, folder: Folder) -> Path:
    names = {Path(name).stem: name for name in sorted(folder.names()) if Path(name).match("scores/*.parquet")}
    if not names:
        raise UserError(f"{folder.root} has no scores for --sample_weighting. Make one with `lerobot-score`.")
    if config.score_name not in names or config.signal_name is None:
        raise UserError(
            "RA-BC needs --sample_weighting.score_name and --sample_weighting.signal_name. "
            f"The scores of {folder.root} are: {abridge(names, 30)}."
        )
    folder.fetch([names[config.score_name]])
    return folder.root / names[config.score_name]


def _described(path: Path, part: str) -> dict[str, Any]:
    try:
        with opened_table(path) as file:
            return dict(json.loads(file.schema_arrow.metadata[f"lerobot.scores.{part}".encode()]))
    except Unreadable as error:
        raise UserError(f"{path} {error}. {error.remedy}.") from None
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is not a score of LeRobot's. Make one with `lerobot-score`.") from None
