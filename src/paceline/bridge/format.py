"""A pretrained_model folder that LeRobot's own config, pipelines and loader write and read."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.bridge.config import refusals
from paceline.bridge.policy import BridgedPolicy
from paceline.bridge.processor import BridgedProcessor, read_pipelines
from paceline.compat.formats import Format
from paceline.compat.pretrained import Pretrained
from paceline.compat.robot import POSTPROCESSOR, PREPROCESSOR
from paceline.compat.weights import tied_names, write_weights
from paceline.errors import UserError
from paceline.features import Stats
from paceline.formatting import abridge
from paceline.policies.processor import Processor

logger = logging.getLogger(__name__)

_LOADERS = {"from_pretrained", "_load_checkpoint"}


class BridgedFormat(Format):
    def weights(self, saved: Pretrained, policy: Any, restart_resized: bool = False) -> Mapping[str, Tensor]:
        """X-VLA's published checkpoints, for one, have older names, which only its `from_pretrained` knows."""
        saved.fetch_tensors()  # a failed checksum is no matter of names
        try:
            return super().weights(saved, policy, restart_resized)
        except UserError as error:
            if not _LOADERS & vars(type(policy.module)).keys():
                raise
            return _through_own_loader(saved, policy, error)

    def processor_files(self, config: Any, start: Pretrained | None, keep_stats: bool, resumes: bool) -> Any:
        return read_pipelines(start, keep_stats, resumes) if start else None

    def processor(self, config: Any, stats: Stats, files: Any) -> Processor:
        return BridgedProcessor(config, stats, files)

    def load_processor(self, saved: Pretrained, config: Any, device: str) -> Processor:
        pipelines = read_pipelines(saved, keep_stats=True)
        return BridgedProcessor(replace(config, device=device), saved.stats, pipelines)

    def save(self, folder: Path, policy: Any, weights: Mapping[str, Tensor], processor: Any) -> None:
        policy.module.config.save_pretrained(folder)
        repeats = {name for names in tied_names(policy) for name in names[1:]}
        write_weights(folder, policy.config, {k: v for k, v in weights.items() if k not in repeats})
        processor.before.save_pretrained(folder, config_filename=f"{PREPROCESSOR}.json")
        processor.after.save_pretrained(folder, config_filename=f"{POSTPROCESSOR}.json")


def _through_own_loader(saved: Pretrained, policy: BridgedPolicy, misfit: UserError) -> dict[str, Tensor]:
    """Such loaders only warn of what they miss, so they fill a model of NaNs, where that shows."""
    plain: Any = type(policy.module)

    class Blank(plain):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            for tensor in filter(torch.is_floating_point, self.state_dict().values()):
                tensor.fill_(torch.nan)

    try:
        with refusals(policy.config.type):
            weights = Blank.from_pretrained(saved.folder, config=policy.config.theirs()).state_dict()
    except RuntimeError as error:  # torch's, for names and shapes
        raise misfit from error
    if unset := [name for name, tensor in weights.items() if tensor.isnan().any()]:
        raise UserError(
            f"LeRobot's loader finds no values in {saved.folder} for {abridge(unset)}. "
            "Use a whole checkpoint, and leave the policy's architecture as it was saved."
        )
    logger.info("The checkpoint has older names, which LeRobot has translated. Every tensor got a value.")
    return weights
