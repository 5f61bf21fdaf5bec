"""The cheapest real policies, and features, statistics and batches to run them on."""

import json

import numpy as np

from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, pad_key

TINY_ACT = {
    "chunk_size": 6,
    "n_action_steps": 4,
    "dim_model": 16,
    "n_heads": 2,
    "dim_feedforward": 32,
    "n_encoder_layers": 1,
    "n_vae_encoder_layers": 1,
    "latent_dim": 4,
    "dropout": 0.0,
    "pretrained_backbone_weights": None,
}
TINY_DIFFUSION = {
    "horizon": 8,
    "n_action_steps": 4,
    "drop_n_last_frames": 1,
    "down_dims": (8, 16),
    "n_groups": 2,
    "diffusion_step_embed_dim": 8,
    "num_train_timesteps": 10,
    "num_inference_steps": 2,
    "spatial_softmax_num_keypoints": 4,
    "use_group_norm": True,
    "use_separate_rgb_encoder_per_camera": False,
    "pretrained_backbone_weights": None,
}
TINY = {"act": TINY_ACT, "diffusion": TINY_DIFFUSION}


def make_features(*, cameras=(), size=(40, 72), state=3, env_state=5, action=2):
    features = {STATE: Feature(FeatureType.STATE, (state,))} if state else {}
    features |= {f"observation.images.{name}": Feature(FeatureType.VISUAL, (3, *size)) for name in cameras}
    if env_state:
        features[ENV_STATE] = Feature(FeatureType.ENV, (env_state,))
    return features | {ACTION: Feature(FeatureType.ACTION, (action,))}


def make_config(kind, features=None, **fields):
    from paceline.config.registry import config_class
    from paceline.policies.features import bind_features

    return bind_features(config_class(kind)(**TINY[kind] | fields), features or make_features())


def set_rename_map(folder, rename_map):
    """As lerobot-train --rename_map leaves a checkpoint."""
    path = folder / "policy_preprocessor.json"
    pipeline = json.loads(path.read_text())
    pipeline["steps"][0]["config"]["rename_map"] = rename_map
    path.write_text(json.dumps(pipeline))


def make_stats(features, seed=0):
    rng = np.random.default_rng(seed)
    stats = {}
    for key, feature in features.items():
        if feature.type is FeatureType.VISUAL:
            mean, std = rng.uniform(0.4, 0.6, (3, 1, 1)), rng.uniform(0.2, 0.3, (3, 1, 1))
        else:
            mean, std = rng.uniform(-2, 2, feature.shape), rng.uniform(0.5, 2, feature.shape)
        spreads = {"min": -3, "q01": -2.3, "q10": -1.3, "mean": 0, "q90": 1.2, "q99": 2.2, "max": 2.8}
        values = {name: mean + spread * std for name, spread in spreads.items()} | {"std": std}
        stats[key] = {name: value.astype(np.float32) for name, value in values.items()}
    return stats


def make_batch(config, size=3, seed=0):
    """A raw batch in which sample i has its last i actions padded."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    batch = {"task": ["push"] * size}
    for key, offsets in config.windows().offsets.items():
        feature = config.features[key]
        shape = (size, *([len(offsets)] if offsets else []), *feature.shape)
        if feature.type is FeatureType.VISUAL:
            batch[key] = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        else:
            batch[key] = 2 * torch.randn(shape, generator=generator)
        if offsets:
            batch[pad_key(key)] = torch.zeros(size, len(offsets), dtype=torch.bool)
    length = batch[ACTION].shape[1]
    batch[pad_key(ACTION)] = torch.arange(length) >= length - torch.arange(size)[:, None]
    return batch


def mean_loss(policy, batch, draws):
    """The loss of one batch, from the sums and the terms that the policy declares."""
    sums, loss = policy(batch, draws), 0
    for name, term in policy.loss_terms().items():
        count = (~batch[pad_key(term.unpadded)]).sum() if term.unpadded else len(batch[ACTION])
        loss = loss + term.weight * sums.get(name, 0) / (count * term.elements)
    return loss
