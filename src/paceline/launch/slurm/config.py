"""What `paceline slurm` takes besides the flags of `paceline train`."""

import re
from dataclasses import dataclass, field

from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.errors import UserError

# Slurm may send its warning this much earlier than it was asked to.
SIGNAL_SLACK_S = 60


@dataclass
class SlurmConfig(Section, prefix="slurm."):
    nodes: int = flag(1, min=1)
    """Machines to train on."""
    gpus_per_node: int = flag(1, min=0)
    """GPUs on each machine; 0 trains on CPUs."""
    ranks_per_node: int | None = flag(None, min=1)
    """Processes on each machine when there are no GPUs. With GPUs there is one for each."""
    cpus_per_rank: int | None = flag(None, min=1)
    """Cores for each rank; by default one, and one for each of num_workers."""
    time: str = "04:00:00"
    """The time limit of each attempt, in Slurm's notation: minutes, H:MM:SS or D-H."""
    save_seconds: int = flag(180, min=1)
    """How long before that limit the job stops to save, and requeues itself."""
    partition: str | None = None
    """The partition to run in."""
    account: str | None = None
    """The account to charge."""
    options: list[str] = field(default_factory=list)
    """Further options for sbatch, such as ["--mem=64G", "--qos=long"]. They override those above."""
    script: str | None = None
    """Where to write the script; by default job.sbatch in output_dir."""
    submit: bool = False
    """Also hand the script to sbatch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus_per_node and self.ranks_per_node not in (None, self.gpus_per_node):
            raise UserError(
                "Each GPU gets one rank. Leave out --slurm.ranks_per_node, or add --slurm.gpus_per_node=0."
            )
        if _seconds(self.time) <= self.save_seconds + SIGNAL_SLACK_S:
            raise UserError(
                f"--slurm.time={self.time} leaves no time to train, as the job stops up to "
                f"{self.save_seconds + SIGNAL_SLACK_S} s early. Give more, or lower --slurm.save_seconds."
            )
        for option in self.options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option, re.DOTALL):
                raise UserError(f"{option} in --slurm.options is not a long option. Write --name=value.")

    @property
    def tasks_per_node(self) -> int:
        return self.gpus_per_node or self.ranks_per_node or 1


def _seconds(time: str) -> int:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if match is None:
        raise UserError(
            f"--slurm.time={time} is not a time limit. Write minutes, H:MM:SS or D-H, as in 4:00:00."
        )
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
