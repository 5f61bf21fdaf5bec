"""A checkpoint's pretrained_model folder: the part of it that leaves the run."""

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from paceline.bridge.processor import BridgedProcessor
from paceline.bridge.saving import save_bridged
from paceline.compat.lora import Base
from paceline.compat.pretrained import SCORED, Pretrained, read_pretrained, save_pretrained
from paceline.compat.robot import write_robot
from paceline.compat.train_config import write_train_config
from paceline.engine.lora import ADAPTER, export_adapter, merged
from paceline.engine.saved_run import WEIGHTS, scored_weights
from paceline.engine.setup import Setup
from paceline.engine.trainer import Trainer
from paceline.errors import UserError
from paceline.features import ACTION
from paceline.policies.processor import Processor
from paceline.robot import Robot


@dataclass(frozen=True)
class Exporter:
    setup: Setup
    trainer: Trainer
    processor: Processor
    base: Base | None
    """The checkpoint that a LoRA run adapts."""

    def __call__(self, folder: Path, weights: dict[str, Tensor]) -> None:
        setup, config, processor = self.setup, self.setup.config, self.processor
        if self.base is not None and folder.name == WEIGHTS:
            trainable = set(self.trainer.optimizer.parameters)
            export_adapter(config, self.base, trainable, processor.stats, folder.with_name(ADAPTER), weights)
            write_robot(folder.with_name(ADAPTER), config.policy, setup.dataset.robot)
        if isinstance(processor, BridgedProcessor):
            save_bridged(folder, self.trainer.policy, weights, processor)
        else:
            save_pretrained(
                folder,
                config.policy,
                merged(weights, config.peft),
                processor.stats,
                action_names=setup.dataset.names(ACTION),
            )
        write_robot(folder, config.policy, setup.dataset.robot)
        if folder.name == scored_weights(config.ema):
            folder.with_name(SCORED).symlink_to(folder.name)
        has_moved = getattr(setup.dataset, "split_has_moved", False)
        write_train_config(
            folder,
            replace(setup.asked, policy=config.policy, output_dir=str(setup.folder)),
            steps=self.trainer.plan.steps,
            batch_size=setup.batching.size,
            accumulation=setup.batching.accumulation,
            ranks=setup.batching.ranks,
            precision=setup.precision.name,
            held_out=[index for _, index, _ in setup.dataset.held_out_episodes] if has_moved else (),
            optimizer=config.optimizer,
            scheduler=config.scheduler,
            base=self._start.folder if self._start else None,
            reshapes=_reshapes(setup.dataset.robot)
            or bool(self._start and self._start.processing and _reshapes(self._start.processing.robot)),
        )

    @cached_property
    def _start(self) -> Pretrained | None:
        """The checkpoint that a fine-tune started from, if it is on this machine still."""
        if (path := self.setup.config.policy.pretrained_path) and Path(path).expanduser().exists():
            with contextlib.suppress(UserError):
                return read_pretrained(path)
        return None


def _reshapes(robot: Robot) -> bool:
    origins = [origin for recording in robot.recordings for origin in recording.values()]
    return bool(robot.image_size) or any(origin.order or len(origin.columns) > 1 for origin in origins)
