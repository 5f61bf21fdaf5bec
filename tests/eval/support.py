"""Tiny untrained policies that fit the test simulators, in memory and as checkpoints."""

import numpy as np
import torch

from paceline.config.evaluation import EnvConfig
from paceline.features import ENV_STATE
from paceline.inference.predictor import PolicyPredictor
from tests.policies.tiny import make_config, make_features, make_stats, set_rename_map

# Its reward is a function of every action so far, so that any difference in them shows.
DRIFT = EnvConfig("gym", task="tests.envs.toy_envs:Drift-v0", episode_length=11)
DRIFT_NAMES = {"observation.goal.pose": ENV_STATE}
DRIFT_FEATURES = make_features(state=2, env_state=6)
KEYPOINT_FEATURES = make_features(state=2, env_state=16)


def pusht_stats(features):
    """Statistics with which an untrained policy sweeps the table, and so touches the block."""
    spread = {"min": 140, "max": 370, "mean": 256, "std": 150}
    vectors = {
        key: {name: np.full(feature.shape, value, np.float32) for name, value in spread.items()}
        for key, feature in features.items()
        if len(feature.shape) == 1
    }
    return make_stats(features) | vectors


def make_predictor(kind, features=DRIFT_FEATURES, stats=None, seed=0, **fields):
    config = make_config(kind, features, **fields)
    torch.manual_seed(seed)
    processor = config.build_processor(stats or make_stats(features))
    return PolicyPredictor(config.build(), processor, torch.device("cpu"))


def save(predictor, folder, rename_map=None):
    from paceline.compat.pretrained import save_pretrained

    policy = predictor.policy
    save_pretrained(folder, policy.config, policy.state_dict(), predictor.processor.stats)
    set_rename_map(folder, rename_map or {})
    return folder
