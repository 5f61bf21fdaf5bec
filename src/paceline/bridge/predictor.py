"""Acting through LeRobot's `select_action`, which keeps the state of one episode in the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.features import TASK, Batch
from paceline.inference.interface import Situation
from paceline.inference.predictor import PolicyPredictor, seed_generators


class BridgedPredictor(PolicyPredictor):
    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        """One action, for the one episode under way. So this is called at every frame, in order."""
        (situation,) = situations
        policy: Any = self.policy
        processor: Any = self.processor
        if situation.step == 0:
            from lerobot.processor import bind_relative_anchor

            # Or each queued action would be added to the state of its own frame, and not to its chunk's.
            bind_relative_anchor(policy.module, processor.before)
            for part in (policy.module, processor.before, processor.after):
                part.reset()
        batch: Batch = {TASK: [situation.prompt]}
        for key, values in situation.history[-1].items():
            frame = torch.tensor(np.ascontiguousarray(values))[None]
            batch[key] = frame.movedim(-1, -3) if key in policy.config.cameras else frame.float()
        seed_generators(f"{situation.seed}/{situation.step}")
        inputs = processor(self.to_device(batch))
        with self.autocast():
            action = policy.module.select_action(inputs)
        return [processor.after(action.float()).cpu().numpy()]
