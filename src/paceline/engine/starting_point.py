"""The weights and statistics that a run starts from: a checkpoint of its own, another's, or none."""

from paceline.compat.pretrained import read_pretrained
from paceline.config.train import TrainConfig
from paceline.data.dataset import Dataset
from paceline.engine.model import WeightSource
from paceline.engine.resume import Resume
from paceline.engine.saved_run import WEIGHTS
from paceline.features import Stats

_CHOOSE_STATISTICS = {"dataset.use_imagenet_stats", "finetune.stats"}


def first_weights(config: TrainConfig, resume: Resume | None) -> WeightSource | None:
    path, revision = config.policy.pretrained_path, config.policy.pretrained_revision
    if resume is not None:
        return lambda policy: read_pretrained(resume.checkpoint / WEIGHTS).weights(policy)
    if path is not None:
        restart = config.finetune.restart_resized
        return lambda policy: read_pretrained(path, revision).weights(policy, restart_resized=restart)
    return None


def first_statistics(config: TrainConfig, dataset: Dataset, resume: Resume | None) -> Stats:
    path, revision = config.policy.pretrained_path, config.policy.pretrained_revision
    features = config.policy.features
    if resume is not None and not resume.changed & _CHOOSE_STATISTICS:
        # The weights have learnt the saved ones, even if the user has since allowed the data to change.
        saved = read_pretrained(resume.checkpoint / WEIGHTS).stats
        return {key: stats | saved.get(key, {}) for key, stats in dataset.stats_of(features).items()}
    if path is not None and config.finetune.stats == "checkpoint":
        return read_pretrained(path, revision).stats
    return dataset.stats_of(features)
