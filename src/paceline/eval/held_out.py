"""`paceline eval` without a simulator: action errors on episodes that no checkpoint was trained on."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from paceline.compat.files import LEROBOT_NAME, OUR_NAME, read_json
from paceline.compat.pretrained import Pretrained
from paceline.compat.trained_episodes import read_trained_episodes
from paceline.config.dataset import DatasetConfig
from paceline.config.evaluation import EvalRunConfig, HeldOutConfig
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import decode
from paceline.config.train import TrainConfig
from paceline.data.interface import Inherited
from paceline.data.lerobot.dataset import LeRobotDataset, open_dataset
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.eval.matching import without_unused_inputs
from paceline.eval.validation import Validation
from paceline.features import ACTION
from paceline.formatting import abridge, counted
from paceline.inference.interface import Predictor
from paceline.metrics import STANDING_STILL

logger = logging.getLogger(__name__)

_LOCATION = ("repo_id", "root", "revision", "sources")
_SELECTION = ("episodes", "exclude_episodes")
_READING = ("trim_idle", "joint_map", "cache_gb")
_UNCHECKED = "--require_held_out=false scores the episodes that you name without this check."


class HeldOut:
    """Every checkpoint gets the same frames, and its error counts the same number of actions."""

    def __init__(
        self, config: EvalRunConfig, world: World, checkpoints: Sequence[tuple[PolicyConfig, Pretrained]]
    ) -> None:
        self._config, self._world = config, world
        policies = [policy for policy, _ in checkpoints]
        if any(policy.capabilities.keeps_episode_state for policy in policies):
            raise UserError(
                "This policy predicts no chunks of actions to score. Name a simulator: --env.type."
            )
        self._horizon = min(policy.n_action_steps for policy in policies)
        self._drop_last = max(policy.windows().drop_last for policy in policies)
        self._data = _dataset_config(config.dataset or HeldOutConfig(), checkpoints[0][1].folder)
        self._trained = _trained_on([saved for _, saved in checkpoints]) if config.require_held_out else set()
        self._episodes: list[tuple[int, int]] | None = None

    def open(self, policy: PolicyConfig, saved: Pretrained) -> tuple[PolicyConfig, LeRobotDataset]:
        """The settings to load the checkpoint with, and the data in the form that it was trained on."""
        renames = self._config.rename_map | policy.data_renames()
        whole = open_dataset(self._data, rename_map=renames, inherited=Inherited(saved.robot))
        dataset = whole.holding_out(lambda digest: digest not in self._trained)
        if dataset.held_out is None:
            raise UserError(
                "A checkpoint was trained on every one of these episodes, so none is held out.\nName a simulator with "
                "--env.type or other data with --dataset.root, or train with --dataset.eval_split=0.1.\n"
                + _UNCHECKED
            )
        episodes = [(source, index) for source, index, _ in dataset.held_out_episodes]
        if self._episodes is None:
            self._episodes = episodes
            kind = "held out" if self._config.require_held_out else "NOT checked to be held out"
            logger.info("Episodes   %d, %s: %s", len(episodes), kind, abridge((i for _, i in episodes), 12))
            if left_out := whole.num_episodes - len(episodes):
                logger.info("Left out   %s that a checkpoint was trained on", counted(left_out, "episode"))
        elif episodes != self._episodes:
            raise UserError("The checkpoints make their actions of different columns. Score each by itself.")
        policy = without_unused_inputs(policy, dataset.features, saved.robot, {})
        _check_fit(policy, dataset, saved)
        return replace(policy, n_action_steps=self._horizon), dataset

    def score(self, predictor: Predictor, dataset: LeRobotDataset) -> dict[str, Any]:
        """What held_out.json holds."""
        config, policy = self._config, predictor.policy.config
        settings = TrainConfig(seed=config.seed, batch_size=config.eval.batch_size or None)
        settings.accelerator.cuda_graphs = config.accelerator.cuda_graphs
        windows = replace(policy.windows(), drop_last=self._drop_last)
        with contextlib.closing(Validation(settings, self._world, policy, dataset, windows)) as validation:
            scores, errors = validation.score_by_episode(predictor)
        return {
            "is_held_out": config.require_held_out,
            "n_action_steps": self._horizon,
            **scores,
            "per_episode": [
                {"dataset": source, "episode_index": index, "action_error": errors[place]}
                for place, (source, index, _) in enumerate(dataset.held_out_episodes)
                if place in errors
            ],
        }


def error_lines(results: dict[str, Any]) -> list[str]:
    metrics = results["metrics"]
    width = max(map(len, results["joints"]))
    return [
        *(
            f"Joint      {joint:{width}}  {error:.4g} (standing still {results['action_error_still'][joint]:.4g})"
            for joint, error in results["action_error"].items()
        ),
        f"Loss       {metrics['val/loss']:.4g}",
        f"Error      {metrics['val/action_error']:.4g} standard deviations over "
        f"{counted(results['n_action_steps'], 'action')} (standing still {metrics[STANDING_STILL]:.4g})",
    ]


def _trained_on(checkpoints: Sequence[Pretrained]) -> set[str]:
    digests = set()
    for saved in checkpoints:
        if (trained := read_trained_episodes(saved.folder)) is None:
            raise UserError(
                f"{saved.folder} doesn't say which episodes it was trained on, so none is known to be held out.\n"
                "Name a simulator with --env.type. " + _UNCHECKED
            )
        if not trained.is_complete:
            logger.warning(
                "%s started from weights that don't say what they were trained on. The episodes are held out of "
                "its training since then.",
                saved.folder,
            )
        digests.update(trained.digests)
    return digests


def _dataset_config(asked: HeldOutConfig, folder: Path) -> DatasetConfig:
    """What the flags leave open of the data is as in training."""
    given = {name: value for name, value in asdict(asked).items() if value is not None}
    if asked.root or asked.repo_id:
        return DatasetConfig(**given)
    file = next((folder / name for name in (OUR_NAME, LEROBOT_NAME) if (folder / name).is_file()), None)
    saved = (read_json(file).get("dataset") if file else None) or {}
    if saved.get("streaming") and saved.get("root") is None and "episodes" not in given:
        raise UserError(
            "The checkpoint's data was streamed, and scoring it would download all of it. Name the held-out "
            "episodes with --dataset.episodes, other data with --dataset.root, or a simulator with --env.type."
        )
    names = [*_LOCATION, *_READING, *(() if given.keys() & {*_SELECTION} else _SELECTION)]
    data = decode(
        DatasetConfig, {name: saved[name] for name in names if saved.get(name) is not None} | given, "dataset"
    )
    for source in data.each_source():
        source.eval_episodes = None  # the checkpoints tell which are held out
        # Someone else's file doesn't decide where a download goes.
        if source.repo_id and source.root and not Path(source.root).expanduser().exists():
            source.root = None
        if not (source.root or source.repo_id):
            raise UserError(
                "The checkpoint names neither a simulator nor a dataset. Add --env.type, or --dataset.root with "
                "episodes that it wasn't trained on."
            )
    return data


def _check_fit(policy: PolicyConfig, dataset: LeRobotDataset, saved: Pretrained) -> None:
    for key, feature in policy.features.items():
        found = dataset.features.get(key, feature)  # one that is missing is refused when samples are made
        may_differ = key != ACTION and key in policy.cameras and policy.resizes_images
        if found.shape != feature.shape and not may_differ:
            raise UserError(
                f"{key} has the shape {found.shape} in the data and {feature.shape} in the policy. "
                "Use data from the robot that it was trained for."
            )
    if (fps := saved.robot.fps) and abs(fps - dataset.fps) > 1e-3 * fps:
        raise UserError(
            f"The policy was trained at {fps:g} fps, and the data has {dataset.fps:g}. Use other data."
        )
