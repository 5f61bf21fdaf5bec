"""The results of earlier trials, by all that they depend on. A damaged or read-only cache costs only a trial."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import time
import uuid
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from paceline.config.conventions import run_settings
from paceline.config.dotted import flatten
from paceline.config.serialization import decode, encode
from paceline.config.text import load_json
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.training.context import RunContext
from paceline.training.speedups.trial import Result, predicts_in_run
from paceline.training.speedups.variants import PLAIN, open_switches

logger = logging.getLogger(__name__)

Results = dict[str, Result]
"""By the variant's name."""

_VERSION = 1  # raise it whenever a trial or a variant changes
_FAILURES_LAST_S = 7 * 86400
"""A compiler may have been installed since, or a disk have had a bad day."""
_SAME_KERNELS = re.compile(
    r"seed$|scheduler\.|finetune\.|dataset\.(?!image_)|optimizer\.(lr|weight_decay)"
    r"|policy\.(optimizer|scheduler|pretrained)_"
)
"""Settings that change only numbers, so that a sweep over them needs one trial."""


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name} ({properties.total_memory / 2**30:.0f} GiB)"


def versions() -> dict[str, str | None]:
    found = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    if torch.cuda.is_available():
        found["cudnn"] = str(torch.backends.cudnn.version())
        found["driver"] = None
        with contextlib.suppress(OSError):
            found["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    # Inductor needs one, and machines that share a home folder may differ.
    found["c_compiler"] = next(filter(shutil.which, (os.environ.get("CC", "gcc"), "clang")), None)
    for package in ("paceline", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def layout_key(asked: TrainConfig, context: RunContext) -> str:
    """A resume keeps its verdict while this stays the same. All ranks call it."""
    return _digest(
        context.world.gather(describe_device(context.world.device)),
        [str(context.layout), encode(context.layout.compile), str(context.batching), context.precision.name],
        sorted(open_switches(context)),
        predicts_in_run(asked, context),
    )


def cache_key(asked: TrainConfig, context: RunContext) -> str | None:
    """None for a user's own model, whose code may change from one run to the next. All ranks call it."""
    config, dataset = context.config, context.dataset
    if not config.policy.builtin:
        return None
    known = run_settings(TrainConfig, type(config.policy))
    shaping = {
        name: value
        for name, value in flatten(encode(config), known).items()
        if not (name in known and known[name].may_change) and not _SAME_KERNELS.match(name)
    }
    # These decide the length of a VLA's prompts, and whether its tower's output is cached.
    frozen = [dataset.tasks, dataset.is_cacheable, config.dataset.cache_gb, len(context.samples)]
    machines = [layout_key(asked, context), context.world.gather(versions())]
    return _digest(_VERSION, machines, shaping, config.policy.reads_task and frozen)


def load(key: str | None) -> Results:
    if key is None:
        return {}
    try:
        results = decode(dict[str, Result], load_json(_path(key).read_bytes(), key))
        if time.time() - _path(key).stat().st_mtime > _FAILURES_LAST_S:
            results = {name: result for name, result in results.items() if result.status == "ok"}
    except (OSError, UserError, RuntimeError):  # the last if there is no home folder
        return {}
    is_sound = all(result.status != "ok" or result.step_s > 0 for result in results.values())
    return results if is_sound and PLAIN.name in results and results[PLAIN.name].status == "ok" else {}


def store(key: str | None, results: Results) -> None:
    """Whole or not at all, so of several writers the last wins."""
    if key is None:
        return
    # The memory may be free the next time.
    kept = {name: asdict(result) for name, result in results.items() if result.status != "out of memory"}
    try:
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps(kept, indent=2) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        logger.debug("The trials' results aren't cached: %s", error)


def _path(key: str) -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paceline", "speedups", f"{key}.json"
    ).expanduser()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
