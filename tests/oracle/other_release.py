"""Run under another release of LeRobot: writes its config files and checkpoints, and the actions that they give."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

STATE, IMAGE = "observation.state", "observation.image"
FIELDS = {
    "act": {"chunk_size": 4, "n_action_steps": 4, "dim_model": 16, "dim_feedforward": 16, "n_heads": 2},
    "diffusion": {"horizon": 8, "n_action_steps": 4, "down_dims": (8, 16), "crop_shape": (44, 44)},
}


def write_train_configs(folder):
    from lerobot.configs.default import DatasetConfig
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.envs.factory import make_env_config
    from lerobot.policies.factory import make_policy_config

    for kind, env in {
        "act": make_env_config("aloha"),
        "diffusion": make_env_config("pusht"),
        "smolvla": None,
        "pi0": None,
        "pi05": None,
    }.items():
        if kind == "pi05" and not find_spec("lerobot.policies.pi05"):
            continue
        policy = make_policy_config(kind, device="cpu", push_to_hub=False)
        config = TrainPipelineConfig(DatasetConfig("me/robot"), env=env, policy=policy, steps=123)
        config.validate()
        config.save_pretrained(folder / f"{kind}_run")


def write_checkpoint(folder, kind):
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies import factory

    config = factory.make_policy_config(kind, device="cpu", pretrained_backbone_weights=None, **FIELDS[kind])
    config.input_features = {
        STATE: PolicyFeature(FeatureType.STATE, (3,)),
        IMAGE: PolicyFeature(FeatureType.VISUAL, (3, 48, 48)),
    }
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
    if kind == "diffusion":
        config.noise_scheduler_type, config.num_inference_steps = "DDIM", 2
    torch.manual_seed(0)
    stats = {
        key: {
            name: torch.rand(shape) + low for name, low in {"mean": 0, "std": 1, "min": -3, "max": 2}.items()
        }
        for key, shape in {STATE: (3,), IMAGE: (3, 1, 1), "action": (2,)}.items()
    }
    seen = {STATE: torch.randn(3), IMAGE: torch.randint(256, (48, 48, 3), dtype=torch.uint8)}
    batch = {STATE: seen[STATE][None], IMAGE: seen[IMAGE].permute(2, 0, 1)[None] / 255}

    if hasattr(factory, "make_pre_post_processors"):
        policy = factory.get_policy_class(kind)(config)
        before, after = factory.make_pre_post_processors(config, dataset_stats=stats)
        before.save_pretrained(folder, config_filename="policy_preprocessor.json")
        after.save_pretrained(folder, config_filename="policy_postprocessor.json")
    else:
        policy = factory.get_policy_class(kind)(config, dataset_stats=stats)
        before = after = lambda value: value
    policy.save_pretrained(folder)
    # Each side draws its noise in its own way, so both start from none.
    with torch.no_grad(), mock.patch("torch.randn", lambda size, **_: torch.zeros(size)):
        actions = torch.cat([after(policy.eval().select_action(before(dict(batch)))) for _ in range(4)])
    save_file(seen | {"action": actions}, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    root = Path(sys.argv.pop())
    # Optional libraries, of which each release needs other versions.
    sys.modules.update(transformers=None, peft=None)
    write_train_configs(root)
    for name in FIELDS:
        write_checkpoint(root / name, name)
