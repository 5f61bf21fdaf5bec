"""The weights and statistics that a run starts from: a checkpoint of its own, another's, or none."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from paceline.bridge.processor import BridgedProcessor, SavedPipelines, read_pipelines
from paceline.bridge.weights import checked_weights
from paceline.checkpoint.state import WEIGHTS
from paceline.compat.pretrained import Pretrained, read_pretrained
from paceline.config.train import TrainConfig
from paceline.data.interface import Dataset
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.features import Stats
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.pretrained import pack_tokenizer
from paceline.policies.interface import Policy
from paceline.policies.processor import Processor
from paceline.training.setup.lora import WithFreshAdapters
from paceline.training.setup.model import WeightSource, build_policy
from paceline.training.setup.relative_actions import check_saved_statistics, training_statistics
from paceline.training.setup.resume import Resume

_CHOOSE_STATISTICS = {
    "dataset.use_imagenet_stats",
    "finetune.stats",
    "policy.use_relative_actions",
    "policy.relative_exclude_joints",
    "policy.action_feature_names",
}


def _base(config: TrainConfig) -> Pretrained:
    assert config.policy.pretrained_path is not None
    return read_pretrained(config.policy.pretrained_path, config.policy.pretrained_revision)


def first_weights(config: TrainConfig, resume: Resume | None) -> WeightSource | None:
    plain, peft = _plain_weights(config, resume), config.peft
    if resume is not None and any(name.startswith("peft") for name in resume.changed):
        raise UserError("A resume can't change --peft. Start a new run, with this one as its --policy.path.")
    if plain is None or peft is None:
        return plain
    return lambda policy: WithFreshAdapters(
        plain(build_policy(config.policy, meta=True)), policy, peft, config.seed
    )


def _plain_weights(config: TrainConfig, resume: Resume | None) -> WeightSource | None:
    if resume is not None:
        return partial(_resumed_weights, resume)
    if config.policy.pretrained_path is None:
        return None
    return lambda policy: checked_weights(_base(config), policy, config.finetune.restart_resized)


def _resumed_weights(resume: Resume, policy: Policy) -> Mapping[str, Tensor]:
    try:
        return read_pretrained(resume.checkpoint / WEIGHTS).weights(policy)
    except UserError as error:
        if not resume.changed:
            raise
        raise UserError(
            f"The changes give the policy other tensors than {resume.checkpoint} holds, so they can't apply "
            "to this run. Restore them, or choose another --output_dir."
        ) from error


def first_processor(config: TrainConfig, dataset: Dataset, resume: Resume | None, world: World) -> Processor:
    """Rank 0 alone reads the checkpoint."""
    policy = config.policy
    if isinstance(policy, FlowConfig):
        # In place, since the scorers share this config.
        policy.tokenizer_files = world.from_main(partial(_first_tokenizer, config, policy, resume))
    stats = world.from_main(partial(_first_statistics, config, dataset, resume))
    pipelines = world.from_main(partial(_first_pipelines, config, resume)) if policy.bridged else None
    with world.patient():
        return BridgedProcessor(policy, stats, pipelines) if pipelines else policy.build_processor(stats)


def _first_tokenizer(config: TrainConfig, policy: Any, resume: Resume | None) -> dict[str, bytes]:
    if resume is not None or policy.pretrained_path is not None:
        policy = (read_pretrained(resume.checkpoint / WEIGHTS) if resume else _base(config)).with_tokenizer(
            policy
        )
    return pack_tokenizer(policy)


def _first_pipelines(config: TrainConfig, resume: Resume | None) -> SavedPipelines | None:
    if resume is not None:
        return read_pipelines(
            read_pretrained(resume.checkpoint / WEIGHTS), keep_stats=not resume.changed, is_resumed=True
        )
    if config.policy.pretrained_path is None:
        return None
    return read_pipelines(_base(config), keep_stats=config.finetune.stats == "checkpoint")


def _first_statistics(config: TrainConfig, dataset: Dataset, resume: Resume | None) -> Stats:
    features = config.policy.features
    if resume is not None and not resume.changed & _CHOOSE_STATISTICS:
        # The weights have learnt the saved ones, even if the user has since allowed the data to change.
        saved = read_pretrained(resume.checkpoint / WEIGHTS).stats
        return {key: stats | saved.get(key, {}) for key, stats in dataset.stats_of(features).items()}
    if config.finetune.stats == "checkpoint":
        base = _base(config)
        check_saved_statistics(base.config, config.policy)
        return base.stats
    return training_statistics(config.policy, dataset)
