"""Real-time chunking: a flow policy's next chunk is steered towards the actions that the robot is still running.

Black et al., "Real-Time Execution of Action Chunking Flow Policies" (2025), with LeRobot's settings.
"""

import math
from dataclasses import dataclass
from typing import Literal

from paceline.config.fields.properties import Retired, flag
from paceline.config.fields.section import Section

LEFT_OVER_WEIGHTS = "left_over_weights"
"""In a batch to predict from: (B, T), how firmly each action is steered to that of the batch's `action`."""

_USUAL_HORIZON = 10


@dataclass
class RTCConfig(Section, prefix="policy.rtc_config."):
    enabled: bool = True
    mode: Literal["guided"] = "guided"
    prefix_attention_schedule: Literal["LINEAR", "EXP", "ONES", "ZEROS"] = "LINEAR"
    max_guidance_weight: float = flag(10.0, min=1e-9)
    execution_horizon: int | None = flag(None, min=1)
    debug = debug_maxlen = Retired("nothing is traced")

    def weights(self, delay: int, left: int, chunk_size: int) -> list[float]:
        """For a chunk that will be `delay` steps late, and follows one that has `left` actions left.

        The actions that pass while it is computed get 1, and those from the horizon on get 0.
        """
        # A horizon that ends before the chunk arrives would leave the very join unguided.
        horizon = min(self.execution_horizon or min(left, max(_USUAL_HORIZON, 2 * delay)), chunk_size)
        fixed = min(delay, horizon)
        fading = [(horizon - place) / (horizon - fixed + 1) for place in range(fixed, horizon)]
        between = {
            "LINEAR": fading,
            "EXP": [each * math.expm1(each) / (math.e - 1) for each in fading],
            "ONES": [1.0] * len(fading),
            "ZEROS": [0.0] * len(fading),
        }
        return [1.0] * fixed + between[self.prefix_attention_schedule] + [0.0] * (chunk_size - horizon)

    def gain(self, time: float) -> float:
        """The strength of the guidance at a `time` of the flow, which runs from noise at 1 to actions at 0."""
        spread = time * (1 - time)
        return min((time**2 + (1 - time) ** 2) / spread if spread else math.inf, self.max_guidance_weight)
