"""Settings that make code run. From a checkpoint or a saved config they need --trust_remote_code."""

from collections.abc import Collection
from pathlib import Path

from paceline.compat.files import WEIGHTS_FILE
from paceline.compat.train_config import LEROBOT_NAME, OUR_NAME
from paceline.config.dotted import Dotted
from paceline.errors import UserError
from paceline.policies.registry import TRUST

# LeRobot runs the code of the Hub repositories that these policies' settings name, without asking.
RUN_HUB_CODE = ("pi0_fast", "groot", "gaussian_actor", "wall_x")


def is_handwritten(config_path: str) -> bool:
    """As far as can be told: a file that no run would write, and that lies beside no weights."""
    file = Path(config_path).expanduser()
    is_saved = file.name in (LEROBOT_NAME, OUR_NAME, "config.json")
    return file.is_file() and not is_saved and not file.with_name(WEIGHTS_FILE).exists()


def refuse_code(settings: Dotted, source: str, overridden: Collection[str] = ()) -> None:
    """`settings` come from `source`. A policy's own class is guarded by `config_class`."""
    if (name := settings.get("policy.type")) in RUN_HUB_CODE or settings.get("policy.trust_remote_code"):
        raise UserError(f"{source} is a {name} policy, whose settings name code on the Hub to run. {TRUST}.")
    if (
        ":" in str(task := settings.get("env.task"))
        and "env.task" not in overridden
        and not _is_in_local_run(source)
    ):
        raise UserError(
            f"{source} names the simulator {task}, and importing that would run its code. "
            f"{TRUST}, or give --env.task yourself."
        )


def _is_in_local_run(source: str) -> bool:
    """Training links `last` to a folder. The Hub's cache has links too, but only to files."""
    path = Path(source).expanduser().resolve()
    runs = [path.parent if path.is_file() else path]
    runs += [folder.parent for folder in (path, *path.parents[:3]) if folder.name == "checkpoints"]
    links = (run / "checkpoints/last" for run in runs)
    return path.exists() and any(link.is_symlink() and link.is_dir() for link in links)
