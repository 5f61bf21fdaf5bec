"""Whether, and from where, a command resumes the run in its folder."""

import contextlib
import json
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.checkpoint.checksums import find_damage
from paceline.checkpoint.folder import set_aside
from paceline.checkpoint.state import SavedRun, read_state, refuse_newer_format
from paceline.config.conventions import run_settings
from paceline.config.serialization import decode, encode
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.training.context import RunContext
from paceline.training.plan import Batching, Progress
from paceline.training.setup.starting_point import Resume
from paceline.training.setup.upgrades import as_it_ran, corrections

logger = logging.getLogger(__name__)

_MOST_LISTED = 12


def progress_at(resume: Resume | None) -> Progress:
    return Progress(resume.saved.step, resume.saved.samples) if resume else Progress()


def find_resume(context: RunContext, *, dry: bool = False) -> Resume | None:
    """The folder stays untouched unless the resume is accepted, and not `dry`."""
    checkpoints = context.checkpoints
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(checkpoints.all()):
        try:
            refuse_newer_format(checkpoint)
            damage = find_damage(checkpoint)
        except OSError as error:
            # This may pass, as a network disk's faults do, so the checkpoint isn't given up.
            raise UserError(
                f"Can't read {checkpoint}: {error.strerror}. Try again, or move it away to use the one before."
            ) from error
        if damage:
            damaged[checkpoint] = damage
            continue
        saved = read_state(checkpoint)
        _refuse_shared(checkpoints.root, saved.config.get("output_dir"))
        try:
            changed = _check_changes(context, saved)
        except UserError:
            if saved.step or damaged:
                raise
            # Nothing has been trained, as when the first step ran out of memory.
            if not dry:
                set_aside(checkpoint, "old")
            break
        if dry:
            return Resume(checkpoint, saved, changed)
        for path, damage in damaged.items():
            moved = set_aside(path, "damaged")
            logger.warning("%s is damaged: %s. It is now %s.", path, damage, moved.name)
        checkpoints.link("last", checkpoint)
        return Resume(checkpoint, saved, changed)
    if damaged:
        found = "\n".join(f"  {path}: {damage}" for path, damage in damaged.items())
        raise UserError(
            f"Every checkpoint of this run is damaged:\n{found}\n"
            "Restore one from a copy, or start afresh with another --output_dir."
        )
    if context.config.resume:
        raise UserError(f"{checkpoints.root} has no checkpoint. Check --output_dir, or leave out --resume.")
    return None


def _refuse_shared(checkpoints: Path, written_in: str | None) -> None:
    """A copy of a run whose checkpoints are a link to another disk would write and prune the original's."""
    theirs = Path(os.path.expanduser(written_in or checkpoints.parent), checkpoints.name)  # noqa: PTH111
    with contextlib.suppress(OSError):  # that folder is gone, or someone else's
        if theirs.samefile(checkpoints) and not theirs.parent.samefile(checkpoints.parent):
            raise UserError(
                f"{checkpoints} is the same folder as {theirs}, whose run would lose checkpoints. "
                "Resume that run, or copy it with `cp -rL`."
            )


def _check_changes(context: RunContext, saved: SavedRun) -> frozenset[str]:
    config, folder = context.config, context.folder
    # Decoding gives a setting that is newer than the checkpoint its default.
    try:
        old = decode(TrainConfig, saved.config)
    except UserError as error:
        raise UserError(
            f"{folder} was written by a newer Paceline ({error}). Upgrade to resume it."
        ) from error
    old, causes = as_it_ran(saved, old)
    free = {name for name, each in run_settings(TrainConfig, type(config.policy)).items() if each.may_change}
    before, now = dict(_guarded(encode(old), free)), dict(_guarded(encode(config), free))
    if old.policy.type != config.policy.type:
        raise UserError(
            f"{folder} holds a run of --policy.type={old.policy.type}. Choose another --output_dir."
        )
    changes = {
        name: f"--{name} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"
        for name in before | now
        if before.get(name) != now.get(name)
    }
    for name in changes:
        if name in causes:
            changes[name] += f" ({causes[name]})"
        if name.startswith("policy.pretrained_"):
            changes[name] += " (which only a new run starts from)"
    if saved.data_fingerprint != context.dataset.fingerprint:
        changes = {"data": "the data's content is not what it was"} | changes
        if saved.format_version == 1 and old.dataset.eval_split and config.dataset.eval_split:
            changes["data"] += (
                " (an earlier Paceline didn't record the held-out episodes, so the last ones of today's data would "
                "take their place; to keep them, add --dataset.eval_split=0 --dataset.eval_episodes=[THEIR NUMBERS])"
            )
    fixes = corrections(config) + context.samples.corrections() if saved.format_version == 1 else []
    changes = {f"correction {number}": text for number, text in enumerate(fixes)} | changes
    if "global_batch_size" in changes:
        changes["global_batch_size"] = _batch_change(old.global_batch_size or 0, context.batching)
    lines = [f"  {change}" for change in changes.values()]
    listed = "\n".join(
        lines[:_MOST_LISTED] + [f"  and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
    )
    if changes and not config.allow_changes:
        add = "Add" if fixes else "Restore these to resume it, add"
        raise UserError(
            f"{folder} holds a run at step {saved.step} that differs from this command:\n{listed}\n"
            f"{add} --allow_changes=true to resume it with them, "
            "or choose another --output_dir."
        )
    if changes:
        logger.warning("From step %d on, these changes apply:\n%s", saved.step + 1, listed)
    return frozenset(changes)


def _batch_change(old_total: int, batching: Batching) -> str:
    each, remainder = divmod(old_total, batching.ranks)
    if remainder:
        remedy = f"use --global_batch_size={old_total} on a number of ranks that divides it"
    else:
        size = next(size for size in range(min(each, batching.size), 0, -1) if each % size == 0)
        remedy = f"use --batch_size={size} --accelerator.gradient_accumulation.steps={each // size}"
        remedy += f" --global_batch_size={old_total}"
    return f"the global batch was {old_total} and is now {batching}; to keep it, {remedy}"


def _guarded(value: Any, free: set[str], name: str = "") -> Iterator[tuple[str, Any]]:
    if re.sub(r"^dataset\.sources\.\d+", "dataset", name) in free:
        return
    if name == "dataset.sources":
        value = dict(enumerate(value))
    if name == "optimizer.lr_by_name":
        yield name, OrderedDict(value or {})  # the first pattern that matches applies
    elif isinstance(value, dict) and name != "rename_map":
        for key, inner in value.items():
            yield from _guarded(inner, free, f"{name}.{key}" if name else key)
    else:
        yield name, value
