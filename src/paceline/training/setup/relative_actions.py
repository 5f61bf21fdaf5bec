"""What pi0's relative actions need of the data: the joints' names, and statistics of the differences."""

import logging
from dataclasses import replace

import numpy as np

from paceline.compat.pretrained import read_pretrained
from paceline.config.dataset import SourceConfig
from paceline.config.policy import PolicyConfig
from paceline.data.findings import Findings
from paceline.data.interface import Dataset
from paceline.data.statistics import bounded, vector_stats
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Stats, Windows, pad_key
from paceline.policies.pi0.config import Pi0Config

logger = logging.getLogger(__name__)

_MOST_CHUNKS = 20_000


def with_joint_names(config: PolicyConfig, dataset: Dataset, resumes: bool) -> PolicyConfig:
    if not isinstance(config, Pi0Config):
        return config
    names, given = dataset.names(ACTION), config.action_feature_names
    if given is not None and given != names and given != getattr(_base(config), "action_feature_names", None):
        if len(given) != len(names):
            raise UserError(
                f"--policy.action_feature_names has {len(given)} names for {len(names)} joints. "
                "Name each, or leave the flag out."
            )
        names = given
    for word in config.relative_exclude_joints if config.use_relative_actions else ():
        if any(word.lower() in name.lower() for name in names):
            continue
        message = (
            f"{word!r} in --policy.relative_exclude_joints matches none of the joints {', '.join(names)}, so it "
            "keeps none absolute. Name the joints there, or rename them with --policy.action_feature_names."
        )
        if not resumes and word not in (_base(config) or Pi0Config()).relative_exclude_joints:
            raise UserError(message)
        logger.warning(message)
    return replace(config, action_feature_names=names)


def _base(config: Pi0Config) -> Pi0Config | None:
    """Its names may describe another robot, and give way to the dataset's."""
    if config.pretrained_path is None:
        return None
    base = read_pretrained(config.pretrained_path, config.pretrained_revision).config
    return base if isinstance(base, Pi0Config) else None


def check_saved_statistics(saved: PolicyConfig, config: PolicyConfig) -> None:
    if not isinstance(saved, Pi0Config) or not isinstance(config, Pi0Config):
        return
    if saved.action_dim == config.action_dim and saved.relative_joints != config.relative_joints:
        raise UserError(
            "Other joints are relative than in the checkpoint, so its statistics don't describe these "
            "actions. Use --finetune.stats=dataset."
        )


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

    names = config.action_feature_names or dataset.names(ACTION)
    absolute = [name for name, relative in zip(names, config.relative_joints, strict=True) if not relative]
    logger.info(
        "Actions are relative to the state. Joints that stay absolute: %s.", ", ".join(absolute) or "none"
    )
    findings = Findings(SourceConfig(root="relative actions"))
    found = bounded(ACTION, vector_stats(differences), names, True, findings)
    findings.report()
    return stats | {ACTION: {name: values.astype(np.float32) for name, values in found.items()}}
