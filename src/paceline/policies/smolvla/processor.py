"""SmolVLA's prompts, and the markers around its images."""

import torch

from paceline.features import TASK, Batch
from paceline.policies.flow.processor import PromptProcessor
from paceline.policies.smolvla.config import SmolVLAConfig
from paceline.policies.smolvla.model import MARKERS


class SmolVLAProcessor(PromptProcessor):
    config: SmolVLAConfig

    def on_host(self, batch: Batch) -> Batch:
        batch = super().on_host(batch)
        if self.config.add_image_special_tokens:
            around, start = self.tokenizer.fake_image_token_id, self.tokenizer.global_image_token_id
            batch[MARKERS] = torch.tensor([[around, start, around]] * len(batch[TASK]))
        return batch
