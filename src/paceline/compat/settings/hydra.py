"""The command lines of 2024: Hydra's `key=value` overrides, and the `-p` of its evaluation script."""

import json
import logging
import re
import shlex
from collections.abc import Sequence
from difflib import get_close_matches

from paceline.compat.settings.flags import ALIASES
from paceline.config.dataset import ImageTransformsConfig
from paceline.config.serialization import decode, encode
from paceline.config.text import Text
from paceline.errors import UserError

logger = logging.getLogger(__name__)

_KEYS = ALIASES | {
    "dataset_repo_id": "dataset.repo_id",
    "dataset_root": "dataset.root",
    "video_backend": "dataset.video_backend",
    "fps": "env.fps",
    "env.gym.obs_type": "env.obs_type",
    "env.gym.render_mode": "env.render_mode",
    "env.gym.visualization_width": "env.visualization_width",
    "env.gym.visualization_height": "env.visualization_height",
    "hydra.run.dir": "output_dir",
    "hydra.job.name": "job_name",
    "training.offline_steps": "steps",
    "training.online_steps": "online.steps",
    "training.save_model": "save_checkpoint",
    "training.grad_clip_norm": "optimizer.grad_clip_norm",
    "training.lr": "policy.optimizer_lr",
    "training.lr_backbone": "policy.optimizer_lr_backbone",
    "training.weight_decay": "policy.optimizer_weight_decay",
    "training.adam_weight_decay": "policy.optimizer_weight_decay",
    "training.adam_betas": "policy.optimizer_betas",
    "training.adam_eps": "policy.optimizer_eps",
    "training.lr_scheduler": "policy.scheduler_name",
    "training.lr_warmup_steps": "policy.scheduler_warmup_steps",
    "training.drop_n_last_frames": "policy.drop_n_last_frames",
    "training.accelerate.num_processes": "nproc",
    "training.accelerate.gradient_accumulation_steps": "accelerator.gradient_accumulation.steps",
}
_PREFIXES = {
    "training.accelerate.": "accelerator.",
    "training.image_transforms.": "dataset.image_transforms.",
    "training.": "",
}
_JITTER = re.compile(
    r"\+*training\.image_transforms\.(brightness|contrast|saturation|hue|sharpness)\.(weight|min_max)=(.*)"
)
# The launcher, not a flag, now says how many processes there are.
_SWITCHES = ("training.accelerate.enable", "training.accelerate.enabled")


def modernize(command: str, argv: Sequence[str]) -> list[str]:
    """`argv` with each old-style word replaced by a flag. If there was one, the new line is logged."""
    modern: list[str] = []
    jitters: list[tuple[str, ...]] = []
    overrides = translated = False
    words = list(argv)
    while words:
        word = words.pop(0)
        if word == "-p" or word.startswith("-p="):
            if word == "-p" and not words:
                raise UserError("-p needs a checkpoint after it.")
            modern.append(f"--policy.path={word[3:] or words.pop(0)}")
            translated = True
        elif word.startswith("--") and "=" not in word and words and not words[0].startswith("-"):
            modern.append(f"{word}={words.pop(0)}")
        elif jitter := _JITTER.fullmatch(word):
            jitters.append(jitter.groups())
            overrides = translated = True
        elif "=" in word and word.lstrip("+")[:1].isalpha():
            modern += _translate(*word.lstrip("+").split("=", 1))
            overrides = translated = True
        else:
            modern.append(word)
    if jitters:
        modern.append(_transforms_flag(jitters))
    if translated:
        line = shlex.join(["paceline", command, *map(_current_spelling, modern)])
        caveat = (
            " Settings that it leaves out take today's defaults." if overrides and command == "train" else ""
        )
        logger.info("This is LeRobot's syntax of 2024.%s The same in today's:\n  %s", caveat, line)
    return modern


def _translate(key: str, value: str) -> list[str]:
    if "${" in value:
        raise UserError(f"{key}={value} uses Hydra's interpolation. Write the value out.")
    if key in _SWITCHES:
        return []
    if key == "dataset_repo_id" and value.startswith("["):
        sources = [{"repo_id": name} for name in decode(list[str], Text(value), "dataset.repo_id")]
        return [f"--dataset.sources={json.dumps(sources)}"]
    if key == "policy":  # the name of a YAML file, such as act_koch_real
        return [f"--policy.type={value.partition('_')[0]}"]
    if key in ("env", "env.name"):  # the real robots' files described no simulator
        return [] if value.endswith("_real") or value == "real_world" else [f"--env.type={value}"]
    if key not in _KEYS:
        if key.startswith(("training.", "hydra.", "dataset_")) and (
            close := get_close_matches(key, _KEYS, 1, 0.92)
        ):
            raise UserError(f"{key} is not a setting. Did you mean {close[0]}?")
        old = next((prefix for prefix in _PREFIXES if key.startswith(prefix)), None)
        key = _PREFIXES[old] + key.removeprefix(old) if old else key
    return [f"--{_KEYS.get(key, key)}={value}"]


def _transforms_flag(jitters: Sequence[tuple[str, ...]]) -> str:
    """Each transform had keys of its own. Today one flag holds them all, so the others keep their defaults."""
    transforms = encode(ImageTransformsConfig().tfs)
    for name, key, value in jitters:
        flag = f"dataset.image_transforms.tfs.{name}.{key}"
        if key == "weight":
            transforms[name]["weight"] = decode(float, Text(value), flag)
        else:
            transforms[name]["kwargs"][name] = decode(tuple[float, float], Text(value), flag)
    return f"--dataset.image_transforms.tfs={json.dumps(transforms)}"


def _current_spelling(word: str) -> str:
    name, equals, value = word.removeprefix("--").partition("=")
    name = name.replace("-", "_")
    return f"--{ALIASES[name]}{equals}{value}" if name in ALIASES else word
