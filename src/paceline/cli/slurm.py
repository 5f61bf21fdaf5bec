"""`paceline slurm`: write, and on request submit, a batch script for `paceline train`."""

import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from paceline.cli.flags import parse, parse_train
from paceline.config.fields.schema import own_settings
from paceline.errors import UserError
from paceline.launch.slurm.config import SlurmConfig
from paceline.launch.slurm.script import batch_script, run_folder


@dataclass
class SlurmFlags:
    """Usage: paceline slurm [--slurm.flag=value …] --output_dir=DIR [the flags of paceline train]"""

    slurm: SlurmConfig = field(default_factory=SlurmConfig)


def run(argv: list[str]) -> None:
    slurm_flags, train_flags = _split(argv)
    slurm = parse(SlurmFlags, slurm_flags).slurm
    train = parse_train(train_flags)
    script, run_dir = batch_script(slurm, train, train_flags), run_folder(train)
    path = Path(slurm.script).expanduser() if slurm.script else run_dir / "job.sbatch"
    try:
        (run_dir / "logs").mkdir(parents=True, exist_ok=True)  # Slurm creates no folder for its log
        path.write_text(script)
    except OSError as error:
        raise UserError(f"Can't write {error.filename}: {error.strerror}. Choose another place.") from None
    if slurm.submit:
        print(f"Submitted job {_submit(path)} from {path}. Its log will be in {run_dir / 'logs'}.")
    else:
        print(f"Wrote {path}. Submit it with:\n  sbatch {shlex.quote(str(path))}")


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our own flags, and those of `paceline train` as they were typed."""
    ours: list[str] = []
    theirs: list[str] = []
    destination = theirs
    for word in argv:
        name = word.partition("=")[0].removeprefix("--").replace("-", "_")
        if word.startswith("--") and name in own_settings(SlurmConfig):
            raise UserError(f"--{name} is not a flag. Did you mean --slurm.{name}?")
        is_ours = word.startswith("--slurm.") or word in ("-h", "--help")
        (ours if is_ours else theirs if word.startswith("--") else destination).append(word)
        destination = ours if is_ours and "=" not in word else theirs  # `--slurm.nodes 2`
    return ours, theirs


def _submit(script: Path) -> str:
    if shutil.which("sbatch") is None:
        raise UserError(
            f"Wrote {script}, but there is no sbatch here. Submit it from the cluster's login node."
        )
    result = subprocess.run(["sbatch", "--parsable", script.absolute()], capture_output=True, text=True)
    if result.returncode:
        raise UserError(
            f"Slurm refused {script}. Change the --slurm.* flags to suit:\n{result.stderr.strip()}"
        )
    return result.stdout.strip().partition(";")[0]
