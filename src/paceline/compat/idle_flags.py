"""Flags that another setting would leave without effect. Each is made to win, refused, or said to be idle.

Only what the user asks for now is judged: a checkpoint or a saved config has a value for every setting.
"""

import dataclasses
import json
import logging
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paceline.config.conventions import run_settings
from paceline.config.dotted import Dotted
from paceline.config.evaluation import EvalRunConfig
from paceline.config.fields.properties import Needs, Overruled
from paceline.config.fields.schema import Setting, settings
from paceline.config.text import is_null
from paceline.config.train import TrainConfig
from paceline.errors import UserError

logger = logging.getLogger(__name__)

_ABSENT: Any = object()


def settle_idle(
    config: TrainConfig | EvalRunConfig, known: Mapping[str, Setting], typed: Dotted, written: Collection[str]
) -> None:
    """`typed` is the command line, and `written` names the settings in a file that a person wrote."""
    rank = dict.fromkeys(written, 1) | dict.fromkeys(typed, 2)
    given = [name for name in rank if name in known and _value(config, name) is not None]
    # A file is often a copy of one that spells out every default.
    asked = [name for name in given if name in typed or _is_changed(config, name, known[name])]
    # A run that is under way goes on as it began, or a requeued job would stop for good.
    goes_on = _resumes_unchanged(config)
    faults = [fault for name in asked for fault in _overruled(config, name, known[name], rank)]
    faults += filter(None, (_switched_off(config, name, known[name], rank) for name in asked))
    paths = {typed.get(name) for name in ("policy.path", "policy.pretrained_path")}
    if sum(not is_null(path) for path in paths) > 1:
        faults.append(
            "--policy.path and --policy.pretrained_path both name the first weights. Leave one out."
        )
    if "policy.pretrained_path" in asked and "policy.path" not in rank and not goes_on:
        faults += _reinterpreted(config, known, rank)
    if faults and not goes_on:
        raise UserError("\n".join(faults))
    for fault in faults:
        logger.warning(fault)


def settle_assigned(config: TrainConfig) -> None:
    """The same for a config that Python code has built, which counts as a file that spells out every setting."""
    known, policy = settings(TrainConfig), config.policy
    if policy.pretrained_path is None and policy.builtin:
        known = run_settings(TrainConfig, type(policy))
    else:  # what came from a checkpoint can't be told from what was asked for
        known = {name: setting for name, setting in known.items() if not name.startswith("policy.")}
    settle_idle(config, known, {}, known)


def _overruled(config: Any, name: str, own: Setting, rank: Mapping[str, int]) -> list[str]:
    """As everywhere, a flag overrides a file. Two that stand side by side must agree."""
    faults = []
    for rule in own.rules:
        if not isinstance(rule, Overruled) or (other := _value(config, rule.by)) in (None, _ABSENT):
            continue
        section, _, field = rule.by.partition(".lr_by_name.")
        setting = f"{section}.lr_by_name" if field else rule.by
        if rule.agree(_value(config, name), other) or rank[name] < rank.get(setting, 0):
            continue
        if rank[name] == rank.get(setting) and not rule.refuse:
            logger.info("--%s has no effect with %s.", name, _flag(config, setting))
        elif rank[name] == rank.get(setting):
            faults.append(
                f"{_flag(config, name)} contradicts {_flag(config, setting)}. Leave one of them out."
            )
        elif field:
            del config.optimizer.lr_by_name[field]
        else:
            section, _, field = setting.rpartition(".")
            setattr(_value(config, section) if section else config, field, None)
    return faults


def _switched_off(config: Any, name: str, setting: Setting, rank: Mapping[str, int]) -> str | None:
    """Why `name` is to be refused. If it is idle and does no harm, that is said here."""
    asks_for_something = _is_changed(config, name, setting)
    if (
        setting.only_pads
        and _value(config, "policy.add_image_special_tokens") is not True
        and asks_for_something
    ):
        logger.info("--%s has no effect on a result: it adds padding, which is masked.", name)
    if isinstance(config, EvalRunConfig) and setting.training_only and config.policy.builtin:
        logger.info("--%s has no effect: it is for training.", name)
        return None
    for rule in setting.rules:
        if not isinstance(rule, Needs) or name == rule.switch:
            continue
        if (switch := _value(config, rule.switch)) is _ABSENT or rule.acts(switch):
            continue
        cause = f"without --{rule.switch}" if switch is None else f"with {_flag(config, rule.switch)}"
        is_overlooked = rule.switch not in rank and asks_for_something
        if rule.refuse == "always" or (rule.refuse == "if overlooked" and is_overlooked):
            return f"--{name} has no effect {cause}. {rule.remedy}, or leave it out."
        if asks_for_something:
            logger.info("--%s has no effect %s.", name, cause)
            break
    return None


def _reinterpreted(config: Any, known: Mapping[str, Setting], rank: Collection[str]) -> list[str]:
    """--policy.pretrained_path takes a checkpoint's weights, and leaves its settings behind."""
    from paceline.compat.pretrained import read_pretrained

    path = config.policy.pretrained_path
    try:
        saved = dataclasses.replace(
            config, policy=read_pretrained(path, config.policy.pretrained_revision).config
        )
    except UserError:  # loading the weights will say so
        return []
    names = [name for name in known if known[name].reinterprets_weights and name not in rank]
    lost = [
        _flag(saved, name) for name in names if _value(saved, name) not in (_ABSENT, _value(config, name))
    ]
    if not lost:
        return []
    return [
        f"The weights in {path} were trained with {' '.join(lost)}, which --policy.pretrained_path doesn't "
        "bring along. Use --policy.path, or give these flags a value."
    ]


def _resumes_unchanged(config: TrainConfig | EvalRunConfig) -> bool:
    if not isinstance(config, TrainConfig) or config.allow_changes or config.output_dir is None:
        return False
    return any(Path(config.output_dir).expanduser().glob("checkpoints/[0-9]*"))


def _is_changed(config: Any, name: str, setting: Setting) -> bool:
    return _value(config, name) not in (setting.default, setting.neutral)


def _value(config: Any, name: str) -> Any:
    """None inside a section that is null, and _ABSENT for a setting that this command or policy lacks."""
    if config is None or isinstance(config, dict):
        return (config or {}).get(name)
    first, _, rest = name.partition(".")
    found = getattr(config, first, _ABSENT)
    return _value(found, rest) if rest and found is not _ABSENT else found


def _flag(config: Any, name: str) -> str:
    value = _value(config, name)
    return f"--{name}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
