"""The arithmetic of a run: the batch, the length, and what is due after which step."""

import math
from dataclasses import dataclass

from paceline.config.train import DEFAULT_BATCH_SIZE, TrainConfig
from paceline.errors import UserError
from paceline.formatting import counted

DEFAULT_STEPS = 100_000


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    """The position in the stream of samples."""


@dataclass(frozen=True)
class Batching:
    size: int
    """Samples in one forward pass."""
    ranks: int
    accumulation: int

    @property
    def total(self) -> int:
        return self.size * self.ranks * self.accumulation

    def split(self) -> "Batching":
        """The same global batch in the next smaller passes, if there are any."""
        size = next((size for size in range(self.size // 2, 0, -1) if self.size % size == 0), self.size)
        return Batching(size, self.ranks, self.accumulation * self.size // size)

    def __str__(self) -> str:
        ranks = counted(self.ranks, "rank")
        return f"{self.total} = {self.size} per rank × {ranks} × {self.accumulation} accumulated"


def resolve_batching(config: TrainConfig, ranks: int, launcher_accumulation: int | None) -> Batching:
    size, total = config.batch_size, config.global_batch_size
    accumulation = config.accelerator.gradient_accumulation.steps or launcher_accumulation
    if total is None:
        return Batching(size or DEFAULT_BATCH_SIZE, ranks, accumulation or 1)
    if total % ranks:
        raise UserError(
            f"--global_batch_size={total} can't be split evenly over {ranks} ranks. "
            f"Use a multiple of {ranks}, or a number of ranks that divides {total}."
        )
    each = total // ranks
    size = size or max(1, each // (accumulation or 1))
    batching = Batching(size, ranks, accumulation or max(1, each // size))
    if batching.total != total:
        raise UserError(
            f"--global_batch_size={total} gives each of {ranks} ranks {each} samples, which is not "
            f"{size} per pass × {batching.accumulation} accumulated. Give a --batch_size that divides {each}, "
            "or none, and leave out the accumulation."
        )
    return batching


class Plan:
    def __init__(self, config: TrainConfig, batching: Batching, epoch_samples: int, start: Progress) -> None:
        self._config, self.batching, self.epoch_samples = config, batching, epoch_samples
        asked = config.validation.at_start
        self._scores_start = config.policy.pretrained_path is not None if asked is None else asked
        self.steps = config.steps or DEFAULT_STEPS
        if config.epochs is not None:
            remaining = self._samples_in(config.epochs) - start.samples
            self.steps = start.step + math.ceil(remaining / batching.total)

    def logs(self, at: Progress) -> bool:
        return self._due(at, self._config.log_freq)

    def saves(self, at: Progress) -> bool:
        return self._due(at, self._config.save_freq, self._config.save_epochs)

    def validates(self, at: Progress) -> bool:
        config = self._config
        if at.step == 0:
            return self._scores_start
        if config.eval_steps or config.eval_epochs:
            return self._due(at, config.eval_steps, config.eval_epochs)
        return self.saves(at)

    def simulates(self, at: Progress) -> bool:
        return self._due(at, self._config.env_eval_freq) if at.step else self._scores_start

    def _due(self, at: Progress, steps: int, epochs: float | None = None) -> bool:
        """Whatever recurs is also due after the last step."""
        if at.step in (0, self.steps):
            return at.step > 0
        if epochs is not None:
            return at.samples % self._samples_in(epochs) < self.batching.total
        return steps > 0 and at.step % steps == 0

    def _samples_in(self, epochs: float) -> int:
        return max(1, round(epochs * self.epoch_samples))
