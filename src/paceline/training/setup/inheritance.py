"""What a run takes over before it opens its data: from its own last checkpoint, or else from the one it fine-tunes."""

import contextlib
import logging
from pathlib import Path

from paceline.checkpoint.checksums import find_damage
from paceline.checkpoint.paths import WEIGHTS, step_folders
from paceline.checkpoint.state import read_state
from paceline.compat.pretrained import read_pretrained
from paceline.config.serialization import decode
from paceline.config.train import TrainConfig
from paceline.data.interface import Inherited
from paceline.errors import UserError
from paceline.robot import Robot

logger = logging.getLogger(__name__)


def find_inherited(config: TrainConfig, checkpoints: Path) -> Inherited:
    """A resume must not need the checkpoint that its run began from, which may have moved on or away."""
    fine_tunes, own = config.policy.pretrained_path is not None, None
    for checkpoint in reversed(step_folders(checkpoints)):
        # What is wrong with a checkpoint is said when the run tries to resume from it.
        with contextlib.suppress(OSError, UserError, ValueError, KeyError):
            if find_damage(checkpoint) is None:
                own = _of_own(config, checkpoint, fine_tunes)
                if int(checkpoint.name):
                    return own
    if config.policy.pretrained_path is None:
        return Inherited()
    # A run that has trained nothing starts again if the command has changed, so its base still decides.
    try:
        base = read_pretrained(config.policy.pretrained_path, config.policy.pretrained_revision)
    except UserError:
        if own is None:
            raise
        return own
    return Inherited(base.robot, may_resize=config.finetune.restart_resized)


def _of_own(config: TrainConfig, checkpoint: Path, fine_tunes: bool) -> Inherited:
    saved, robot = read_state(checkpoint), read_pretrained(checkpoint / WEIGHTS).robot
    before = decode(TrainConfig, saved.config).dataset
    choices = [
        (each.eval_split, [source.eval_episodes for source in each.each_source()])
        for each in (before, config.dataset)
    ]
    return Inherited(
        robot if saved.format_version > 1 else Robot(),
        is_own=True,
        sets_features=fine_tunes,
        held_out=saved.held_out if choices[0] == choices[1] else [],
        stream=saved.stream,
    )


def check_frame_rate(config: TrainConfig, inherited: Inherited, fps: float) -> None:
    before = inherited.robot.fps
    if inherited.is_own or before is None or abs(before - fps) <= 1e-3 * before:
        return
    if not (config.finetune.allow_new_fps or config.dataset.new_robot):
        raise UserError(
            f"The checkpoint was trained at {before:g} fps, and the data has {fps:g} fps, so its actions would "
            f"span other times. Record at {before:g} fps, or add --finetune.allow_new_fps=true to train it to {fps:g}."
        )
    logger.info("The checkpoint was trained at %g fps. From now on the policy is for %g fps.", before, fps)
