"""Normalization, plus the tokens of each sample's prompt."""

import logging
import threading
from collections.abc import Sequence

import torch

from paceline.errors import UserError
from paceline.features import TASK, Batch, Stats
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.policy import PROMPT, PROMPT_MASK
from paceline.policies.flow.pretrained import read_tokenizer
from paceline.policies.processor import Processor

logger = logging.getLogger(__name__)


class PromptProcessor(Processor):
    """Padding is masked and takes up no positions, so its length changes no result."""

    def __init__(self, config: FlowConfig, stats: Stats) -> None:
        super().__init__(config, stats)
        self.tokenizer = read_tokenizer(config)
        self.prompt_length = config.tokenizer_max_length
        """Prompts are padded to this, or to the longest of their batch if that is more."""
        self._max_length = config.tokenizer_max_length
        self.may_cut_prompts = self._max_length != type(config).tokenizer_max_length  # someone has chosen it
        self._lock = threading.Lock()  # a tokenizer sets its truncation for each call, in place
        self._known: dict[str, list[int]] = {}

    def expect(self, tasks: Sequence[str]) -> None:
        """Pad no further than these tasks need. Every batch of them still has the same shape."""
        longest = max(map(len, self.tokenizer(self.longest_prompts(tasks), verbose=False)["input_ids"]))
        if longest > self._max_length:
            cut = f"Prompts would be cut to {self._max_length} tokens. "
            cut += f"--policy.tokenizer_max_length={longest} keeps them whole."
            if not self.may_cut_prompts:
                raise UserError(cut)
            logger.warning(cut)
        self.prompt_length = min(longest, self._max_length)

    def describe_prompts(self, tasks: Sequence[str]) -> str:
        return repr(self.tokenize(self.longest_prompts(tasks)))

    def on_host(self, batch: Batch) -> Batch:
        rows = self.prompt_tokens(batch)
        length = max(self.prompt_length, *map(len, rows))
        tokens = torch.tensor([row + [0] * (length - len(row)) for row in rows])
        mask = torch.arange(length) < torch.tensor([len(row) for row in rows])[:, None]
        return {**batch, PROMPT: tokens, PROMPT_MASK: mask}

    def longest_prompts(self, tasks: Sequence[str]) -> list[str]:
        return [_with_newline(task) for task in tasks]

    def prompt_tokens(self, batch: Batch) -> list[list[int]]:
        """Each task is tokenized when it is first seen."""
        if unknown := [task for task in dict.fromkeys(batch[TASK]) if task not in self._known]:
            self._known.update(zip(unknown, self.tokenize(list(map(_with_newline, unknown))), strict=True))
        return [self._known[task] for task in batch[TASK]]

    def tokenize(self, prompts: list[str]) -> list[list[int]]:
        with self._lock:
            return self.tokenizer(prompts, truncation=True, max_length=self._max_length)["input_ids"]


def _with_newline(task: str) -> str:
    return task.removesuffix("\n") + "\n"
