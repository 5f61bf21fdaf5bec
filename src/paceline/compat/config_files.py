"""--config_path: YAML or JSON that someone wrote, or the config that a run saved, ours or LeRobot's."""

import json
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paceline.compat import flags as lerobot_flags
from paceline.compat.hub import is_hub_id
from paceline.compat.policy_config import read_policy_fields
from paceline.compat.train_config import LEROBOT_NAME, OUR_NAME
from paceline.config import dotted
from paceline.config.codec import decode
from paceline.config.dotted import Dotted
from paceline.config.text import is_null, load_yaml
from paceline.errors import UserError

logger = logging.getLogger(__name__)

# Every release writes all of these, and a person writes only what they want to change.
_ALWAYS_SAVED = {"use_policy_training_preset", "optimizer", "scheduler", "save_checkpoint", "env"}
_ONLY_OURS = "max_skipped_steps"
# These matter only if their feature is on, and then it is refused. Trackio is on by default, so it wasn't asked for.
_IDLE_DETAILS = ("online.", "rabc_", "dataset.streaming_", "job.", "trackio.")
_COUNTS_OF_STEPS = ("steps", "save_freq", "log_freq", "env_eval_freq", "eval_steps")
_WITHIN_A_FOLDER = ("", "pretrained_model", "last/pretrained_model", "checkpoints/last/pretrained_model")


def read_config_file(path: str, flags: Dotted, known: Collection[str], *, launched: bool) -> Dotted:
    """The settings in `path` that apply beneath `flags`. `launched`: a launcher has started the ranks."""
    resuming = decode(bool, flags.get("resume", False), "resume")
    run_dir = _run_folder(Path(path).expanduser()) if resuming else None
    file, tree = _load_to_resume(path, run_dir) if run_dir else (found := _locate(path), _load(found))
    values = _flatten(tree, known)
    if file.suffix != ".json" or not tree.keys() >= _ALWAYS_SAVED:
        return values

    values = dotted.without(values, "resume", "allow_changes", *_replaced_sections(values, flags))
    if launched:
        values = dotted.without(values, "nproc", "max_restarts")
    if _ONLY_OURS not in tree:
        values = _from_lerobot(values)
    if not resuming:
        values.pop("wandb.run_id", None)
    # LeRobot turns uploading on by default, and a file from elsewhere names someone else's repository.
    asked_before = resuming and _ONLY_OURS in tree
    if not asked_before and values.pop("policy.push_to_hub", False) and "policy.push_to_hub" not in flags:
        logger.info("%s has push_to_hub on, but only --policy.push_to_hub=true uploads.", file.name)
    if run_dir:
        values["output_dir"] = str(run_dir)
    return values


def saved_simulator(pretrained_dir: Path, known: Collection[str]) -> Dotted:
    """The `env.*` settings of the run that made a checkpoint, if it had a simulator."""
    file = _saved_in(pretrained_dir)
    env = _load(file).get("env") if file else _simulator_of_2024(pretrained_dir / "config.yaml")
    return dotted.without(_flatten({"env": env}, known), *lerobot_flags.NO_EFFECT)


def _simulator_of_2024(file: Path) -> dict[str, Any] | None:
    """From Hydra's config, which checkpoints carried then."""
    env = _load(file).get("env") if file.is_file() else None
    if not isinstance(env, dict) or "name" not in env:
        return None
    return {"type": env["name"]} | {name: env[name] for name in ("task", "episode_length") if name in env}


def _locate(path: str) -> Path:
    given = Path(path).expanduser()
    if given.is_dir():
        saved = filter(None, (_saved_in(given / inner) for inner in _WITHIN_A_FOLDER))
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
    try:
        source = file.read_bytes()
        tree = json.loads(source) if file.suffix.lower() == ".json" else load_yaml(source, str(file))
    except OSError as error:
        raise UserError(f"{file} can't be read: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None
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


def _from_lerobot(saved: Dotted) -> Dotted:
    idle = [n for n in saved if n.startswith(_IDLE_DETAILS) and n not in ("online.steps", "job.target")]
    values = dotted.without(saved, "policy.", "dataset.local_files_only", *idle, *lerobot_flags.NO_EFFECT)
    if values.get("seed") is None:
        values.pop("seed", None)
    if saved.get("use_policy_training_preset"):
        # These are copies of the preset, which LeRobot ignores too.
        values = dotted.without(values, "optimizer.", "scheduler.")
        rate, preset_rate = saved.get("optimizer.lr"), saved.get("policy.optimizer_lr")
        if None not in (rate, preset_rate) and rate != preset_rate:
            logger.info(
                "The file's optimizer.lr is not used. To train at that rate, add --optimizer.lr=%s.", rate
            )
    values = _from_later_lerobot(values)
    if policy := dotted.section(saved, "policy."):
        policy.pop("device", None)  # the one that LeRobot found, not one that was asked for
        values |= {f"policy.{name}": value for name, value in read_policy_fields(policy).items()}
    return values


def _from_later_lerobot(saved: Dotted) -> Dotted:
    """After 0.6.1 it saves defaults that would be choices here, and counts micro-batches as steps."""
    values = dict(saved)
    if values.get("parallelism.dp_shard") == values.get("parallelism.dp_replicate") == 1:
        values = dotted.without(values, "parallelism.dp_shard", "parallelism.dp_replicate")
    if not values.get("accelerator.compile.enable"):
        values = dotted.without(values, "accelerator.compile.")
    name = "accelerator.gradient_accumulation.steps"
    if (accumulation := decode(int, values.pop(name, 1), name)) > 1:
        logger.info(
            "A step here is an update, so the file's counts of steps are divided by %d.", accumulation
        )
        counts = [count for count in _COUNTS_OF_STEPS if count in values]
        values |= {count: -(-decode(int, values[count], count) // accumulation) for count in counts}
        values[name] = accumulation
    return values


def _run_folder(path: Path) -> Path | None:
    """The run that is or holds `path`, wherever it has been moved since the file was written."""
    for location in (Path(os.path.normpath(path)), path.resolve()):
        for folder in (location, *location.parents[:3]):
            if folder.name == "checkpoints" and folder.is_dir():
                return folder.parent
        folder = location.parent if location.name == "config.json" else location
        if (folder / "checkpoints").is_dir():
            return folder
    return None


def _load_to_resume(path: str, run_dir: Path) -> tuple[Path, dict[str, Any]]:
    """The same command must work when repeated, though its checkpoint be superseded, pruned or damaged by then."""
    steps = [folder for folder in (run_dir / "checkpoints").iterdir() if folder.name.isdecimal()]
    steps.sort(key=lambda folder: int(folder.name), reverse=True)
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
