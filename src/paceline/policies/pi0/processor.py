"""PaliGemma's prompts, which in pi0.5 spell out the state."""

from collections.abc import Sequence

import numpy as np

from paceline.errors import UserError
from paceline.features import STATE, TASK, Batch, Stats
from paceline.policies.flow.processor import PromptProcessor
from paceline.policies.pi0.config import Pi0Config
from paceline.policies.pi0.model import PALIGEMMAS
from paceline.policies.processor import Processor

_LEVELS = np.linspace(-1, 1, 256, endpoint=False)
"""Where each level of a normalized state begins. A value below the first gets the level -1."""


class Pi0Processor(PromptProcessor):
    config: Pi0Config

    def __init__(self, config: Pi0Config, stats: Stats) -> None:
        super().__init__(config, stats)
        *_, vocabulary = PALIGEMMAS[config.paligemma_variant]
        if self.tokenizer.vocab_size > vocabulary:
            raise UserError(
                f"The tokenizer {config.tokenizer_name} has {self.tokenizer.vocab_size} tokens, and "
                f"{config.paligemma_variant} knows {vocabulary}. Name another with --policy.tokenizer_name."
            )


class Pi05Processor(Pi0Processor):
    def __init__(self, config: Pi0Config, stats: Stats) -> None:
        super().__init__(config, stats)
        self._on_cpu = Processor(config, stats)

    def longest_prompts(self, tasks: Sequence[str]) -> list[str]:
        return [_prompt(task, [255] * self.config.input_features[STATE].shape[0]) for task in tasks]

    def prompt_tokens(self, batch: Batch) -> list[list[int]]:
        state = self._on_cpu.normalize(STATE, batch[STATE]).numpy()
        levels = np.searchsorted(_LEVELS, state, side="right") - 1
        return self.tokenize([_prompt(*sample) for sample in zip(batch[TASK], levels.tolist(), strict=True)])


def _prompt(task: str, levels: list[int]) -> str:
    words = task.strip().translate(str.maketrans("_\n", "  "))
    return f"Task: {words}, State: {' '.join(map(str, levels))};\nAction: "
