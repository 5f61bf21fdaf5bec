"""Tests of an installation. Each is a job for `run_isolated`, and says what it saw."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn

from paceline.checkpoint.folder import CheckpointFolder
from paceline.checkpoint.paths import WEIGHTS
from paceline.checkpoint.run_folder import CHECKPOINTS
from paceline.compat.files import WEIGHTS_FILE
from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks
from paceline.training.callbacks import Callback, RunState
from paceline.training.run import train
from paceline.training.speedups.isolation import Disagreement
from paceline.training.speedups.trial import silenced

_EXCHANGED, _EXCHANGES = 2**22, 5
_SAVED, _LAST = 2, 4


def check_collectives(device: str | None, ranks: int, scratch: Path) -> str:
    """Among the run's ranks or, if it has one, among `ranks` new ones."""
    said = run_on_ranks(partial(_exchange, device, scratch / "exchange.txt"), ranks)
    return said or (scratch / "exchange.txt").read_text()


def _exchange(device: str | None, record: Path) -> str:
    with join_world(device) as world:
        numbers = torch.arange(_EXCHANGED, device=world.device) % 1000
        seconds = []
        for _ in range(_EXCHANGES):
            values = numbers.float() + world.rank
            world.barrier()
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()
            seconds.append(time.perf_counter() - began)
        expected = torch.arange(_EXCHANGED) % 1000 * world.size + sum(range(world.size))
        if not torch.equal(values.cpu(), expected.float()):
            raise Disagreement(f"a sum over {world.size} ranks came out wrong")
        backend = "NCCL" if world.device.type == "cuda" else "gloo"
        said = f"{backend} sums over {world.size} ranks, at {values.nbytes / min(seconds) / 1e9:.3g} GB/s"
        world.from_main(partial(record.write_text, said))
        return said


class _Steps(Callback):
    def __init__(self) -> None:
        self.taken: list[int] = []

    def on_step(self, run: RunState) -> None:
        self.taken.append(run.step)


class _StandIn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))

    def forward(self, batch: Tensor) -> Tensor:
        return (self.layers(batch).float() - batch).square().mean()


def check_resume(config: TrainConfig, scratch: Path) -> str:
    """Train, go back to a checkpoint on the way, and arrive at the same weights again."""
    is_large, steps = config.policy.large, _Steps()
    config = _shortened(config, scratch / "run")
    checkpoints = CheckpointFolder(scratch / "run" / CHECKPOINTS)

    def run() -> None:
        if is_large:  # whose checkpoints would take minutes, and fill the temporary folder
            data = list(torch.arange(512.0).sin().view(-1, 8))
            train(config, policy=_StandIn(), dataset=data, callbacks=[steps])
        else:
            train(config, callbacks=[steps])

    def difference() -> float:
        start, straight, resumed = (
            torch.cat([value.double().flatten() for _, value in sorted(load_file(path).items())])
            for folder in (checkpoints.path(_SAVED), scratch / "straight", checkpoints.path(_LAST))
            for path in [folder / WEIGHTS / WEIGHTS_FILE]
        )
        gap = (resumed - straight).norm()
        return float(gap and gap / (straight - start).norm())

    with join_world(config.policy.device) as world:
        run()
        world.from_main(partial(checkpoints.path(_LAST).rename, scratch / "straight"))
        run()
        gap = world.from_main(difference)
    if steps.taken[_LAST:] != list(range(_SAVED + 1, _LAST + 1)):
        raise Disagreement(f"the run didn't go on from its checkpoint of step {_SAVED}")
    # A GPU adds in an order that changes from run to run.
    if not gap <= (0 if world.device.type == "cpu" or config.cudnn_deterministic else 0.2):
        raise Disagreement(f"the updates after a resume differ by {gap:.2%}")
    subject = "a small model" if is_large else "the policy"
    return f"{subject} was saved and resumed, " + (
        f"within {gap:.2%} of its updates" if gap else "bit for bit"
    )


def _shortened(config: TrainConfig, folder: Path) -> TrainConfig:
    config = silenced(config)
    if config.policy.large:
        config.accelerator.cuda_graphs = False
        config = TrainConfig(
            policy=PolicyConfig(device=config.policy.device),
            parallelism=config.parallelism,
            accelerator=config.accelerator,
            cudnn_deterministic=config.cudnn_deterministic,
        )
    config = replace(
        config,
        output_dir=str(folder),
        steps=_LAST,
        epochs=None,
        nproc=1,
        max_restarts=0,
        dry_run=False,
        save_checkpoint=True,
        save_freq=_SAVED,
        save_epochs=None,
        save_minutes=None,
        keep_last=0,
        eval_steps=0,
        eval_epochs=None,
        max_eval_samples=int(config.dataset.holds_out),
    )
    config.is_parsed = True  # what these changes leave idle is no mistake of the user's
    return config
