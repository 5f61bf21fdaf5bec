"""The weights and statistics that a run starts from: a checkpoint of its own, another's, or none."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from paceline.checkpoint.paths import WEIGHTS
from paceline.checkpoint.state import SavedRun
from paceline.compat.formats import format_of
from paceline.compat.pretrained import Pretrained, read_pretrained
from paceline.config.conventions import run_settings
from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.data import statistics
from paceline.data.interface import Dataset
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.features import ACTION, Stats
from paceline.policies.build import build_policy
from paceline.policies.interface import Policy
from paceline.policies.processor import Processor
from paceline.training.setup.lora import WithFreshAdapters
from paceline.training.setup.model import WeightSource


@dataclass(frozen=True)
class Resume:
    checkpoint: Path
    saved: SavedRun
    changed: frozenset[str]


def _base(config: TrainConfig) -> Pretrained:
    assert config.policy.pretrained_path is not None
    return read_pretrained(config.policy.pretrained_path, config.policy.pretrained_revision)


def base_config(config: TrainConfig) -> PolicyConfig | None:
    return None if config.policy.pretrained_path is None else _base(config).config


def fetch_weights(config: TrainConfig, resume: Resume | None, world: World) -> None:
    if resume is None and config.policy.pretrained_path is not None:
        world.from_main(lambda: _base(config).fetch_tensors())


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
    return lambda policy: format_of(config.policy).weights(
        _base(config), policy, config.finetune.restart_resized
    )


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
    files = world.from_main(partial(_processor_files, config, resume))
    stats = world.from_main(partial(_first_statistics, config, dataset, resume))
    with world.patient():
        processor = format_of(config.policy).processor(config.policy, stats, files)
    processor.may_cut_prompts |= resume is not None  # a stored run goes on as it ran, with a warning
    return processor


def _processor_files(config: TrainConfig, resume: Resume | None) -> Any:
    read = partial(format_of(config.policy).processor_files, config.policy, resumes=resume is not None)
    if resume is not None:
        return read(read_pretrained(resume.checkpoint / WEIGHTS), keep_stats=not resume.changed)
    start = None if config.policy.pretrained_path is None else _base(config)
    return read(start, keep_stats=config.finetune.stats == "checkpoint")


def _first_statistics(config: TrainConfig, dataset: Dataset, resume: Resume | None) -> Stats:
    features = config.policy.features
    known = run_settings(TrainConfig, type(config.policy))
    if resume is not None and not any(known[name].chooses_stats for name in resume.changed & known.keys()):
        # The weights have learnt the saved ones, even if the user has since allowed the data to change.
        saved = read_pretrained(resume.checkpoint / WEIGHTS).stats
        # A stream would download frames for them.
        kept = saved.keys() & config.policy.cameras if dataset.stream else ()
        fresh = dataset.stats_of(key for key in features if key not in kept)
        return {key: fresh.get(key, {}) | saved.get(key, {}) for key in features}
    if config.finetune.stats == "checkpoint":
        base = _base(config)
        config.policy.check_statistics_of(base.config)
        return base.stats
    stats = dataset.stats_of(features)
    if (actions := config.policy.derived_actions(dataset)) is None:
        return stats
    names = getattr(config.policy, "action_feature_names", None) or dataset.names(ACTION)
    return stats | {ACTION: statistics.of_rows(ACTION, actions, names, "relative actions")}
