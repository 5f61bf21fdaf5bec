"""`paceline record`: a simulator's scripted expert, recorded as a dataset."""

from dataclasses import dataclass
from pathlib import Path

from paceline.cli.flags import parse
from paceline.config.evaluation import EnvConfig
from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.launch.resources import usable_cores

RECORDING_SEED = 2_000_000_000
"""Far from the episodes of `paceline eval`, and from those that choose a checkpoint during training."""


@dataclass
class RecordedDataset(Section, prefix="dataset."):
    root: str
    """The new dataset's folder."""
    num_episodes: int = flag(50, min=1)
    """Episodes of each task. Those in which the expert fails are replaced."""


@dataclass
class RecordConfig(Section, prefix=""):
    """Usage: paceline record --env.type=metaworld --env.task=MT10 --dataset.root=DIR"""

    dataset: RecordedDataset
    env: EnvConfig
    seed: int = flag(RECORDING_SEED, min=0)
    """The first episode's seed. By default far from those of any evaluation."""
    noise: float = flag(0.0, min=0)
    """The deviation of Gaussian noise on the actions carried out. The expert's own are recorded, so the
    policy learns to recover from mistakes."""
    num_workers: int | None = flag(None, min=1)
    """Simulator processes, by default one for each core. The dataset is the same for any number."""


def run(argv: list[str]) -> None:
    config = parse(RecordConfig, argv)
    from paceline.demo.record import record_demonstrations
    from paceline.tracking.console import console

    root = Path(config.dataset.root).expanduser()
    seeds = range(config.seed, config.seed + config.dataset.num_episodes)
    processes = config.num_workers or len(usable_cores())
    with console(rank=0):
        record_demonstrations(root, config.env, seeds, noise=config.noise, processes=processes)
    print(f"Wrote {root}")
