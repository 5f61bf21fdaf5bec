"""LeRobot's side of the comparisons of ACT and Diffusion."""

from contextlib import contextmanager
from unittest import mock

import torch

from paceline.compat.policy_config import write_policy_fields
from paceline.features import ACTION, FeatureType


def lerobot_policy(config, **changes):
    """A policy that LeRobot builds from the same settings, with every tensor moved off its initial value."""
    import draccus
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class

    policy_class = get_policy_class(config.type)
    torch.manual_seed(0)
    policy = policy_class(
        draccus.decode(PreTrainedConfig, write_policy_fields(config) | {"device": "cpu"} | changes)
    )
    for name, tensor in policy.state_dict().items():
        if tensor.ndim == 1:
            tensor.add_(torch.rand_like(tensor) * (0.2 if "running_var" in name else 0.1) - 0.05)
    return policy


def save_with_lerobot(policy, stats, folder):
    from lerobot.policies.factory import make_pre_post_processors

    tensors = {
        key: {name: torch.tensor(value) for name, value in each.items()} for key, each in stats.items()
    }
    processors = make_pre_post_processors(policy.config, dataset_stats=tensors)
    for part in (policy, *processors):
        part.save_pretrained(folder)
    return processors


def load_with_lerobot(folder):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    return policy, *make_pre_post_processors(config, pretrained_path=str(folder))


def lerobot_batch(config, raw):
    images = {key for key, feature in config.features.items() if feature.type is FeatureType.VISUAL}
    return {key: value / 255 if key in images else value for key, value in raw.items()}


@contextmanager
def random_numbers(*values):
    """Make torch's samplers return `values` in turn, and insist that all are used."""
    queue = list(values)

    def take(*args, **kwargs):
        return queue.pop(0)

    with mock.patch.multiple(torch, randn=take, randn_like=take, randint=take):
        yield
    assert not queue


def lerobot_actions(policy, preprocessor, postprocessor, batch, draws):
    noise = [draws["noise"]] if "noise" in draws else []
    noise += draws["step_noise"].unbind(1) if "step_noise" in draws else []
    observation = preprocessor({key: value for key, value in batch.items() if not key.startswith(ACTION)})
    observation.pop(ACTION, None)
    with random_numbers(*noise):
        return postprocessor(policy.eval().predict_action_chunk(observation))
