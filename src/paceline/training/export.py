"""A checkpoint's pretrained_model folder: the part of it that leaves the run."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from paceline.checkpoint.paths import WEIGHTS, step_folders
from paceline.checkpoint.run_folder import CHECKPOINTS
from paceline.checkpoint.state import scored_weights
from paceline.compat.files import Base
from paceline.compat.formats import format_of
from paceline.compat.lora import save_adapter
from paceline.compat.pretrained import SCORED, Pretrained, read_pretrained
from paceline.compat.robot import write_robot
from paceline.compat.settings.train_config import write_train_config
from paceline.compat.trained_episodes import TrainedEpisodes, after_training, write_trained_episodes
from paceline.errors import UserError
from paceline.policies.processor import Processor
from paceline.robot import Robot
from paceline.training.context import RunContext
from paceline.training.setup.lora import ADAPTER, merged
from paceline.training.step import TrainStep


@dataclass(frozen=True)
class Exporter:
    context: RunContext
    train_step: TrainStep
    processor: Processor
    base: Base | None
    """The checkpoint that a LoRA run adapts."""

    def __call__(self, folder: Path, weights: dict[str, Tensor]) -> None:
        context, config, processor = self.context, self.context.config, self.processor
        if self.base is not None and folder.name == WEIGHTS:
            trainable = set(self.train_step.exported)
            save_adapter(folder.with_name(ADAPTER), config, self.base, weights, trainable, processor.stats)
            write_robot(folder.with_name(ADAPTER), config.policy, context.dataset.robot)
        format_of(config.policy).save(folder, self.train_step.policy, merged(weights, config.peft), processor)
        write_robot(folder, config.policy, context.dataset.robot)
        if self._trained is not None:
            for each in filter(Path.is_dir, (folder, folder.with_name(ADAPTER))):
                write_trained_episodes(each, self._trained)
        if folder.name == scored_weights(config.ema):
            folder.with_name(SCORED).symlink_to(folder.name)
        has_moved = context.dataset.split_has_moved
        write_train_config(
            folder,
            replace(context.asked, policy=config.policy, output_dir=str(context.folder)),
            steps=self.train_step.plan.steps,
            batch_size=context.batching.size,
            accumulation=context.batching.accumulation,
            ranks=context.batching.ranks,
            precision=context.precision.name,
            held_out=[index for _, index, _ in context.dataset.held_out_episodes] if has_moved else (),
            optimizer=config.optimizer,
            scheduler=config.scheduler,
            base=self._start.folder if self._start else None,
            reshapes=_reshapes(context.dataset.robot)
            or bool(self._start and self._start.processing and _reshapes(self._start.processing.robot)),
        )

    @cached_property
    def _trained(self) -> TrainedEpisodes | None:
        """With those of the run so far, whose data may have been another, or else of the weights it began with."""
        if (digests := self.context.dataset.episode_digests()) is None:
            return None
        if saved := [each for each in step_folders(self.context.folder / CHECKPOINTS) if int(each.name)]:
            return after_training(digests, [saved[-1] / WEIGHTS])
        if self.context.config.policy.pretrained_path:
            return after_training(digests, [self._start.folder if self._start else None])
        return after_training(digests, [])

    @cached_property
    def _start(self) -> Pretrained | None:
        """The checkpoint that a fine-tune started from, if it is on this machine still."""
        if (path := self.context.config.policy.pretrained_path) and Path(path).expanduser().exists():
            with contextlib.suppress(UserError):
                return read_pretrained(path)
        return None


def _reshapes(robot: Robot) -> bool:
    origins = [origin for recording in robot.recordings for origin in recording.values()]
    return bool(robot.image_size) or any(origin.order or len(origin.columns) > 1 for origin in origins)
