"""A pretrained_model folder, written by LeRobot's own config and pipelines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.bridge.processor import BridgedProcessor
from paceline.compat.robot import POSTPROCESSOR, PREPROCESSOR
from paceline.compat.weights import tied_names, write_weights


def save_bridged(
    folder: Path,
    policy: Any,
    weights: Mapping[str, Tensor],
    processor: BridgedProcessor,
) -> None:
    policy.module.config.save_pretrained(folder)
    repeats = {name for names in tied_names(policy) for name in names[1:]}
    write_weights(
        folder, policy.config, {name: value for name, value in weights.items() if name not in repeats}
    )
    processor.before.save_pretrained(folder, config_filename=f"{PREPROCESSOR}.json")
    processor.after.save_pretrained(folder, config_filename=f"{POSTPROCESSOR}.json")
