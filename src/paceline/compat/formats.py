"""How a policy is read from a checkpoint and written to one. Its config's `implementation` names the class."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.compat.pretrained import Pretrained, save_pretrained
from paceline.config.policy import PolicyConfig
from paceline.features import Stats
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.pretrained import pack_tokenizer
from paceline.policies.interface import Policy
from paceline.policies.processor import Processor


def format_of(config: PolicyConfig) -> "Format":
    return pkgutil.resolve_name(config.implementation.format)()


class Format:
    """LeRobot's pretrained_model folder, as Paceline writes it."""

    def weights(
        self, saved: Pretrained, policy: Policy, restart_resized: bool = False
    ) -> Mapping[str, Tensor]:
        """From anyone's checkpoint, with names and shapes checked."""
        return saved.weights(policy, restart_resized=restart_resized)

    def processor_files(self, config: Any, start: Pretrained | None, keep_stats: bool, resumes: bool) -> Any:
        """What a run's processor needs besides statistics. Rank 0 reads it, and sends it to the others."""
        return None

    def processor(self, config: Any, stats: Stats, files: Any) -> Processor:
        return config.build_processor(stats)

    def load_processor(self, saved: Pretrained, config: Any, device: str) -> Processor:
        """For inference. Its `config` is the one to build the model from."""
        return config.build_processor(saved.stats)

    def save(self, folder: Path, policy: Any, weights: Mapping[str, Tensor], processor: Any) -> None:
        save_pretrained(folder, policy.config, weights, processor.stats)


class TokenizerFormat(Format):
    """With a copy of the tokenizer."""

    def processor_files(self, config: Any, start: Pretrained | None, keep_stats: bool, resumes: bool) -> Any:
        return pack_tokenizer(with_tokenizer(start, config) if start else config)

    def processor(self, config: Any, stats: Stats, files: Any) -> Processor:
        config.tokenizer_files = files  # in place, since the evaluator shares this config
        return config.build_processor(stats)

    def load_processor(self, saved: Pretrained, config: Any, device: str) -> Processor:
        return with_tokenizer(saved, config).build_processor(saved.stats)


def with_tokenizer(saved: Pretrained, config: FlowConfig) -> FlowConfig:
    """`config` with the tokenizer that the checkpoint carries, unless it names another."""
    if not isinstance(theirs := saved.config, FlowConfig):
        return config
    files = theirs.tokenizer_files if config.tokenizer == theirs.tokenizer else None
    return replace(config, tokenizer_files=files)
