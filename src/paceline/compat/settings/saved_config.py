"""A config that a run saved, ours or LeRobot's. It records what that run did, which is not all asked for again."""

import json
import logging
import os
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from paceline.compat.files import OUR_NAME
from paceline.compat.policy_config import read_policy_fields
from paceline.compat.settings.flags import is_on, without_effect
from paceline.compat.settings.train_config import ACCUMULATION, COUNTS_OF_STEPS, NEEDS_PACELINE, STOPPER
from paceline.config import dotted
from paceline.config.dotted import Dotted
from paceline.config.fields.schema import settings
from paceline.config.serialization import decode
from paceline.config.text import is_null
from paceline.config.train import TrainConfig
from paceline.errors import UserError

logger = logging.getLogger(__name__)

# Every release writes all of these, and a person writes only what they want to change.
_ALWAYS_SAVED = """
    use_policy_training_preset save_checkpoint num_workers log_freq save_freq eval.n_episodes eval.batch_size
    dataset.use_imagenet_stats dataset.image_transforms.enable dataset.image_transforms.max_num_transforms
    dataset.image_transforms.random_order policy.n_obs_steps policy.push_to_hub policy.use_amp
""".split()  # noqa: SIM905
_ONLY_OURS = """
    max_skipped_steps allow_changes dry_run max_restarts finetune.stats profiler.wait parallelism.timeout_s
    dataset.new_robot validation.patience tensorboard.enable
""".split()  # noqa: SIM905
# Settings in one file. A saved one spells out every default, and so has far more.
_MOST_HANDWRITTEN = 50
# These matter only if their feature is on, and then it is refused. Trackio is on by default, so it wasn't asked for.
_IDLE_DETAILS = ("online.", "rabc_", "job.", "trackio.")
_NOT_IDLE = ("online.steps", "job.target", "trackio.project")


def is_saved(values: Dotted) -> bool:
    """By content, so under any name, in either format, and after edits that have cost it whole sections."""
    lacking = sum(name not in values for name in _ALWAYS_SAVED)
    return is_ours(values) or lacking <= 3 or len(values) > _MOST_HANDWRITTEN


def is_ours(values: Dotted) -> bool:
    return sum(name in values for name in _ONLY_OURS) >= len(_ONLY_OURS) / 2


def goes_on(run_dir: Path | None, flags: Dotted) -> bool:
    return run_dir is not None and _same(_path(flags.get("output_dir")) or run_dir, run_dir)


def redirected(saved: Dotted, flags: Dotted, run_dir: Path | None) -> Dotted:
    """Without the places that its run wrote to, unless this is that run. `run_dir` is where the run is now."""
    values, was = dict(saved), _path(saved.get("output_dir"))
    has_moved = was is not None and run_dir is not None and not _same(was, run_dir)
    is_copy = has_moved and was is not None and os.access(was, os.F_OK)
    left_out = [] if run_dir else ["output_dir"]
    if not (goes_on(run_dir, flags) and is_ours(saved)) or is_copy:
        values = dotted.without(
            values, *(name for name, each in settings(TrainConfig).items() if each.names_run)
        )
        left_out += _destinations(saved, flags)
    elif has_moved and was and (_path(saved.get("dataset.cache_dir")) or Path("/")).is_relative_to(was):
        left_out += ["dataset.cache_dir"]
    if asked := [name for name in left_out if name not in flags and not is_null(saved.get(name))]:
        logger.info(
            "A saved config doesn't decide where another run writes or uploads. To do as it says, add: %s",
            shlex.join(f"--{name}={_typed(saved[name])}" for name in asked),
        )
    return dotted.without(values, *left_out) | ({"output_dir": str(run_dir)} if run_dir else {})


def _destinations(saved: Dotted, flags: Dotted) -> list[str]:
    names = ["dataset.cache_dir", "trackio.space_id"]
    names += [name for name in ("policy.push_to_hub", "trackio.push_to_hub") if is_on(saved, name)]
    if is_on(saved, "wandb.enable") and saved.get("wandb.mode") not in ("offline", "disabled"):
        names += ["wandb.enable"]
    if is_on(flags, "policy.push_to_hub"):
        names += ["policy.repo_id"]
    # A dataset from the Hub is downloaded into a root that isn't there. One that never was there is local/NAME.
    root, repo_id = _path(saved.get("dataset.root")), saved.get("dataset.repo_id")
    is_from_hub = not is_null(repo_id) and not str(repo_id).startswith("local/")
    if is_from_hub and root and not os.access(root, os.F_OK):
        names += ["dataset.root"]
    return names


def without_random_tower(saved: Dotted, flags: Dotted) -> Dotted:
    """False is LeRobot's default, so a saved file has it though nobody asked for a frozen, random VLM."""
    name = "policy.load_vlm_weights"
    is_new = saved.get("policy.type") == "smolvla" and is_null(saved.get("policy.pretrained_path"))
    if not is_new or name not in saved or name in flags or is_on(saved, name):
        return saved
    logger.info(
        "The file's load_vlm_weights=false would leave the VLM random, so its published weights are loaded. "
        "To go without them, add --%s=false.",
        name,
    )
    return saved | {name: True}


def from_lerobot(saved: Dotted, file: Path) -> Dotted:
    if (lacking := str(saved.get(STOPPER))).startswith(NEEDS_PACELINE):
        raise UserError(
            f"{file} doesn't hold all of its run's settings: it lacks{lacking.removeprefix(NEEDS_PACELINE)}. "
            f"Give the {OUR_NAME} that was saved with it."
        )
    idle = [name for name in saved if name.startswith(_IDLE_DETAILS) and name not in _NOT_IDLE]
    values = dotted.without(saved, "policy.", "dataset.local_files_only", *idle, *without_effect(saved))
    if is_null(values.get("seed")):
        values.pop("seed", None)
    # These are copies of the preset, which LeRobot ignores too. Who turns them into YAML means to edit them.
    if is_on(saved, "use_policy_training_preset") and file.suffix.lower() == ".json":
        values = dotted.without(values, "optimizer.", "scheduler.")
        rate, preset_rate = saved.get("optimizer.lr"), saved.get("policy.optimizer_lr")
        if None not in (rate, preset_rate) and rate != preset_rate:
            logger.info(
                "The file's optimizer.lr is not used. To train at that rate, add --optimizer.lr=%s.", rate
            )
    if is_on(saved, "policy.use_peft"):
        values.setdefault("peft.method_type", "LORA")
    if policy := decode(dict[str, Any], dotted.section(saved, "policy.")):
        policy.pop("device", None)  # the one that LeRobot found, not one that was asked for
        values |= {f"policy.{name}": value for name, value in read_policy_fields(policy).items()}
    return _in_updates(_without_placeholders(values))


def _without_placeholders(saved: Dotted) -> Dotted:
    """It saves defaults that would be choices here."""
    names = ["accelerator.activation_checkpointing."] * (
        saved.get("accelerator.activation_checkpointing.mode") == "none"
    )
    if str(saved.get("parallelism.dp_shard")) == str(saved.get("parallelism.dp_replicate")) == "1":
        names += ["parallelism.dp_shard", "parallelism.dp_replicate"]
    if saved.get("accelerator.compile.enable") == "auto" or not is_on(saved, "accelerator.compile.enable"):
        names += ["accelerator.compile."]
    if saved.get("accelerator.mixed_precision") == "no" and saved.get("policy.dtype") == "bfloat16":
        names += ["accelerator.mixed_precision"]  # there the dtype alone makes it compute in bf16
    return dotted.without(saved, *names)


def _in_updates(saved: Dotted) -> Dotted:
    """LeRobot counts micro-batches."""
    if (accumulation := decode(int, saved.get(ACCUMULATION, 1), ACCUMULATION)) == 1:
        return dotted.without(saved, ACCUMULATION)
    values = saved | {ACCUMULATION: accumulation}
    if accumulation < 1:  # which the config refuses
        return values
    logger.info("A step here is an update, so the file's counts of steps are divided by %d.", accumulation)
    for name, value in saved.items():
        if not is_null(value) and any(fnmatchcase(name, pattern) for pattern in COUNTS_OF_STEPS):
            whole, rest = divmod(decode(int, value, name), accumulation)
            # Micro-batches that are left over at the end make no update.
            values[name] = max(whole, 1) if name == "steps" else whole + bool(rest)
    return values


def _path(value: Any) -> Path | None:
    return None if is_null(value) else Path(os.path.expanduser(str(value)))  # noqa: PTH111 (~stranger is no error)


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
