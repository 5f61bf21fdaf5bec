"""--config_path: YAML or JSON that someone wrote, or the config that a run saved, ours or LeRobot's."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from paceline.checkpoint.paths import LINKS, step_folders, through_links
from paceline.compat.files import LEROBOT_NAME, OUR_NAME, WEIGHTS_FILE
from paceline.compat.hub import is_hub_id
from paceline.compat.settings import flags as lerobot_flags
from paceline.compat.settings.saved_config import (
    from_lerobot,
    goes_on,
    is_ours,
    is_saved,
    redirected,
    without_random_tower,
)
from paceline.config import dotted
from paceline.config.dotted import Dotted
from paceline.config.serialization import decode
from paceline.config.text import is_null, read_json, read_yaml
from paceline.errors import UserError
from paceline.metrics import METRICS

logger = logging.getLogger(__name__)

_WITHIN_A_FOLDER = ("", "pretrained_model", "last/pretrained_model", "checkpoints/last/pretrained_model")


class ConfigFile(NamedTuple):
    values: Dotted
    handwritten: bool
    """A file that the user has named, whose content no run saved, and that came with no weights."""


def read_config_file(path: str, flags: Dotted, known: Collection[str], *, launched: bool) -> ConfigFile:
    """The settings in `path` that apply beneath `flags`. `launched`: a launcher has started the ranks."""
    given, resuming = Path(path).expanduser(), decode(bool, flags.get("resume", False), "resume")
    run_dir = _run_folder(given)
    file, tree = (
        _load_to_resume(path, run_dir) if run_dir and resuming else (found := _locate(path), _load(found))
    )
    values = _flatten(tree, known)
    if not is_saved(values):
        values = lerobot_flags.switches(values) | values
        if file == given and not file.with_name(WEIGHTS_FILE).exists():
            return ConfigFile(values, handwritten=True)
        return ConfigFile(redirected(values, flags, run_dir if resuming else None), handwritten=False)

    values = dotted.without(values, *_replaced_sections(values, flags))
    if not is_ours(values):
        values = from_lerobot(values, file)
    # Without --resume, only a run of ours goes on. A folder named checkpoints may be anyone's collection.
    is_run = run_dir and any((run_dir / name).exists() for name in (METRICS, "logs/rank0.log"))
    if not resuming and not (is_run and is_ours(values)):
        run_dir = None
    if not resuming and not goes_on(run_dir, flags):
        values = without_random_tower(values, flags)
    values = dotted.without(redirected(values, flags, run_dir), "resume", "allow_changes")
    return ConfigFile(dotted.without(values, "nproc", "max_restarts") if launched else values, False)


def saved_simulator(pretrained_dir: Path, known: Collection[str]) -> Dotted:
    """The `env.*` settings of the run that made a checkpoint, if it had a simulator."""
    file = _saved_in(pretrained_dir)
    env = _load(file).get("env") if file else _simulator_of_2024(pretrained_dir / "config.yaml")
    values = _flatten({"env": env}, known)
    return dotted.without(values, "env.trust_remote_code", *lerobot_flags.without_effect(values))


def _simulator_of_2024(file: Path) -> dict[str, Any] | None:
    """From Hydra's config, which checkpoints carried then."""
    env = _load(file).get("env") if file.is_file() else None
    if not isinstance(env, dict) or "name" not in env:
        return None
    return {"type": env["name"]} | {name: env[name] for name in ("task", "episode_length") if name in env}


def _locate(path: str) -> Path:
    given = through_links(Path(path).expanduser())
    if given.is_dir():
        saved = filter(None, (_saved_in(through_links(given / inner)) for inner in _WITHIN_A_FOLDER))
        if not (found := next(saved, given / "config.json")).is_file():
            raise UserError(
                f"--config_path={path} holds no {LEROBOT_NAME}. Give a file, a checkpoint or a run."
            )
        return found
    if not given.exists():
        return _download(path)
    return (given.name == LEROBOT_NAME and _saved_in(given.parent)) or given


def _saved_in(folder: Path) -> Path | None:
    """Our file if there is one, since it says all that LeRobot's can't."""
    return next((folder / name for name in (OUR_NAME, LEROBOT_NAME) if (folder / name).is_file()), None)


def _download(repo_id: str) -> Path:
    if not is_hub_id(repo_id) or repo_id.endswith((".json", ".yaml", ".yml")):
        raise UserError(
            f"--config_path={repo_id} doesn't exist. Give a YAML or JSON file, a checkpoint or a run."
        )
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repo_id, allow_patterns=[LEROBOT_NAME, OUR_NAME]))
    except Exception as error:  # the client's errors share no base: HTTP, offline mode, a malformed name
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"--config_path={repo_id} is not on this machine, and the Hub says: {reason}"
        ) from None
    if not (file := _saved_in(folder)):
        raise UserError(
            f"--config_path={repo_id} has no {LEROBOT_NAME} on the Hub. Try --policy.path={repo_id}."
        )
    return file


def _load(file: Path) -> dict[str, Any]:
    tree = read_json(file) if file.suffix.lower() == ".json" else read_yaml(file)
    if not isinstance(tree, dict):
        raise UserError(
            f"{file} holds no settings. It should be a mapping, with lines such as `steps: 1000`."
        )
    if "type" in tree and "input_features" in tree:
        raise UserError(f"{file} describes a policy, not a run. Pass its folder as --policy.path.")
    return tree


def _flatten(tree: dict[str, Any], known: Collection[str]) -> Dotted:
    values = lerobot_flags.by_current_name(tree, known)
    # A null section says nothing.
    return {
        n: value for n, value in values.items() if n in known or n.startswith("policy.") or not is_null(value)
    }


def _replaced_sections(saved: Dotted, flags: Dotted) -> list[str]:
    """A saved section spells out the defaults of its type, which mean nothing to another type."""
    types = ("policy.type", "env.type", "optimizer.type", "scheduler.type")
    changed = [name for name in types if name in flags and saved.get(name) not in (None, flags[name])]
    replaced = [name.removesuffix("type") for name in changed]
    return [*replaced, "policy."] if "policy.path" in flags else replaced


def _run_folder(path: Path) -> Path | None:
    """The run that is or holds `path`, wherever it has been moved since the file was written."""
    for location in (Path(os.path.normpath(path)), path.resolve()):
        inner: str | None = None
        for folder in (location, *location.parents[:3]):
            is_step = inner is None or inner.isdecimal() or inner in LINKS
            if folder.name == "checkpoints" and folder.is_dir() and is_step:
                return folder.parent
            inner = folder.name
        folder = location.parent if location.name == "config.json" else location
        if (folder / "checkpoints").is_dir():
            return folder
    return None


def _load_to_resume(path: str, run_dir: Path) -> tuple[Path, dict[str, Any]]:
    """The same command must work when repeated, though its checkpoint be superseded, pruned or damaged by then."""
    steps = step_folders(run_dir / "checkpoints")[::-1]
    if any(folder.name in Path(path).parts[-3:] for folder in steps[1:]):
        logger.info(
            "The run has a newer checkpoint than the one named, and resumes from that: %s.", steps[0].name
        )
    failures = []
    for source in (path, *map(str, steps)):
        try:
            file = _locate(source)
            tree = _load(file)
        except UserError as error:
            failures.append(error)
            continue
        if failures:
            logger.info("--config_path=%s can't be read, so the settings come from %s.", path, file)
        return file, tree
    raise failures[0]
