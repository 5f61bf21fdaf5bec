"""What pi0's relative actions need of the data: the joints' names, and statistics of the differences."""

import logging
from dataclasses import replace

import numpy as np

from paceline.config.dataset import SourceConfig
from paceline.config.policy import PolicyConfig
from paceline.data.dataset import Dataset
from paceline.data.findings import Findings
from paceline.data.moments import vector_stats
from paceline.data.statistics import bounded
from paceline.features import ACTION, STATE, Stats, Windows, pad_key
from paceline.policies.pi0.config import Pi0Config

logger = logging.getLogger(__name__)

_MOST_CHUNKS = 20_000


def with_joint_names(config: PolicyConfig, dataset: Dataset) -> PolicyConfig:
    if not isinstance(config, Pi0Config):
        return config
    return replace(config, action_feature_names=dataset.names(ACTION))


def training_statistics(config: PolicyConfig, dataset: Dataset) -> Stats:
    """The dataset's, but for relative actions, which spread far less than the absolute ones that it holds."""
    stats = dataset.stats_of(config.features)
    if not isinstance(config, Pi0Config) or not config.use_relative_actions:
        return stats
    samples = dataset.samples(Windows({STATE: None, ACTION: tuple(range(config.chunk_size))}))
    anchors = np.linspace(0, len(samples) - 1, min(len(samples), _MOST_CHUNKS)).round()
    batch = samples.gather(anchors.astype(np.int64))
    origins = batch[STATE].numpy()[:, None, : config.action_dim] * config.relative_joints
    differences = (batch[ACTION].numpy() - origins)[~batch[pad_key(ACTION)].numpy()]

    names = dataset.names(ACTION)
    absolute = [name for name, relative in zip(names, config.relative_joints, strict=True) if not relative]
    logger.info(
        "Actions are relative to the state. Joints that stay absolute: %s.", ", ".join(absolute) or "none"
    )
    findings = Findings(SourceConfig(root="relative actions"))
    found = bounded(ACTION, vector_stats(differences), names, True, findings)
    findings.report()
    return stats | {ACTION: {name: values.astype(np.float32) for name, values in found.items()}}
