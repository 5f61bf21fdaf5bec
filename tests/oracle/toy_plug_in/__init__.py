"""A LeRobot plug-in whose loader translates older names, and says nothing of what it misses."""

from dataclasses import dataclass, field

import torch
from lerobot.configs import NormalizationMode, PreTrainedConfig
from lerobot.optim import AdamConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.act.processor_act import make_act_pre_post_processors
from safetensors.torch import load_file

make_toy_pre_post_processors = make_act_pre_post_processors


@PreTrainedConfig.register_subclass("toy")
@dataclass
class ToyConfig(PreTrainedConfig):
    normalization_mapping: dict[str, NormalizationMode] = field(default_factory=dict)
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def get_optimizer_preset(self):
        return AdamConfig()

    def get_scheduler_preset(self):
        return None

    def validate_features(self):
        pass


class ToyPolicy(PreTrainedPolicy):
    config_class, name = ToyConfig, "toy"

    def __init__(self, config, **_):
        super().__init__(config)
        self.linear = torch.nn.Linear(4, 3)
        # As a pretrained tower is, this is frozen and not random, so a new run is accepted.
        self.vision = torch.nn.Parameter(torch.ones(4), requires_grad=False)

    @classmethod
    def from_pretrained(cls, path, *, config):
        policy, stored = cls(config), load_file(f"{path}/model.safetensors")
        policy.load_state_dict(
            {name.removeprefix("old."): value for name, value in stored.items()}, strict=False
        )
        return policy

    def get_optim_params(self):
        return self.parameters()

    def reset(self):
        pass

    def forward(self, batch):
        return (self.select_action(batch) - batch["action"]).abs().mean(), None

    def select_action(self, batch):
        return self.linear(self.vision * batch["observation.state"])

    predict_action_chunk = select_action
