"""From a command line to a config. Flags override --config_path, which overrides --policy.path's settings."""

import contextlib
import itertools
import logging
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from paceline.bridge.config import BridgedConfig, refusals
from paceline.cli.output import parsing, show_help
from paceline.compat.idle_flags import settle_idle
from paceline.compat.settings import flags as lerobot_flags
from paceline.compat.settings import hydra
from paceline.compat.settings.config_files import ConfigFile, read_config_file, saved_simulator
from paceline.compat.settings.trust import refuse_code, refuse_simulator
from paceline.config import dotted
from paceline.config.conventions import run_settings
from paceline.config.dotted import Dotted
from paceline.config.evaluation import EvalRunConfig
from paceline.config.fields.schema import Setting, alternatives, retired, settings, suggest
from paceline.config.optimizer import EMA_TYPES
from paceline.config.registry import config_class, import_config_class
from paceline.config.serialization import BOOLEANS, decode, encode
from paceline.config.text import Text, is_null
from paceline.config.train import TrainConfig
from paceline.envs.registry import SUITES, check_settings
from paceline.errors import UserError
from paceline.inference.served import ServedConfig, is_url
from paceline.launch.accelerate import launcher_settings
from paceline.launch.placement import find_placement

T = TypeVar("T")
logger = logging.getLogger(__name__)

_CONSENT = {
    "trust_remote_code": ("policy", "env"),
    "policy.trust_remote_code": ("policy",),
    "env.trust_remote_code": ("env",),
}
"""Flag -> the sections whose code it trusts."""
_SOURCES = ("policy.type", "policy.path", "config_path", *_CONSENT)


class _Bare(Text):
    """The value of a flag that was given none, which only a boolean may be."""


def parse_train(argv: Sequence[str]) -> TrainConfig:
    with parsing():
        config = _parse_run(TrainConfig, "train", argv)
    config.is_parsed = True
    return config


def parse_eval(argv: Sequence[str]) -> EvalRunConfig:
    with parsing():
        config = _parse_run(EvalRunConfig, "eval", argv)
        # The --policy.* flags hold for every checkpoint, and only the first may name the simulator.
        alike = ["--policy.pretrained_revision=null", "--env=null", "--latency=null"]
        logging.getLogger("paceline").setLevel(logging.WARNING)  # the notices have been given
        others = [
            _parse_run(EvalRunConfig, "eval", [*argv, *alike, f"--policy.path={path}"])
            for path in config.compare
        ]
    config.compared = tuple(other.policy for other in others)
    return config


def parse(cls: type[T], argv: Sequence[str]) -> T:
    """Any dataclass from flags. --help lists its fields and exits."""
    if {"-h", "--help"} & set(argv):
        from paceline.cli.help import describe

        show_help(describe(cls))
        raise SystemExit(0)
    with parsing():
        known = settings(cls)
        flags = dotted.flatten(read_flags(argv), known)
        _check_names(flags, known)
        _check_given(flags, known)
        return decode(cls, dotted.nest(flags))


def read_flags(argv: Sequence[str]) -> Dotted:
    """`--a.b=v` and `--a.b v`, as untyped text. The last of a repeated flag wins."""
    flags: Dotted = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise UserError(_stray(word, flags))
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        flags.pop(name, None)  # keeps the order in which flags take effect
        if equals:
            flags[name] = Text(value)
        else:
            flags[name] = Text(words.pop(0)) if words and not words[0].startswith("--") else _Bare("true")
    return flags


def with_positional(cls: type, argv: Sequence[str], as_flag: Callable[[str], str]) -> list[str]:
    """`argv`, with `as_flag` of the first word that is neither a flag nor a flag's value in its place."""
    switches = {name for name, each in settings(cls).items() if bool in alternatives(each.annotation)}
    for place, (before, word) in enumerate(itertools.pairwise(["", *argv])):
        awaits_value = before.startswith("-") and "=" not in before
        if before[2:].replace("-", "_") in switches:
            awaits_value = word.lower() in BOOLEANS
        if not word.startswith("-") and not awaits_value:
            return [*argv[:place], as_flag(word), *argv[place + 1 :]]
    return list(argv)


def _stray(word: str, before: Dotted) -> str:
    if not word.strip():
        return "The command has a blank argument. Look for a space after a backslash at the end of a line."
    if "=" in word:
        return f"{word} is not a flag. Start it with two hyphens: --{word.lstrip(' -–—')}"
    after = f", after --{next(reversed(before))}" if before else ""
    return f"Unexpected `{word}`{after}. Flags look like --name=value; quote a value that has spaces."


def _parse_run(cls: type[T], command: str, argv: Sequence[str]) -> T:
    known = settings(cls)
    flags = lerobot_flags.by_current_name(read_flags(hydra.modernize(command, argv)), known)
    consent = [name for name in _CONSENT if name in flags]
    trusted = _take_consent(flags)
    _check_given({name: flags[name] for name in _SOURCES if name in flags}, known)
    if not is_null(typed := flags.get("policy.type")):
        flags["policy.type"] = import_config_class(str(typed)).type
    values = lerobot_flags.implied_by(flags, known) | flags
    written: Dotted = {}
    if not is_null(config_path := values.pop("config_path", None)):
        file = _from_file(config_path, flags, known, trusted)
        values, written = dotted.override(file.values, values), file.values if file.handwritten else {}
    if is_url(policy_path := values.pop("policy.path", None)) and command == "eval":
        values |= {"policy.type": ServedConfig.type, "policy.pretrained_path": str(policy_path)}
    elif not is_null(policy_path):
        plays = command == "eval" and not any(name.startswith("dataset.") for name in values)
        values = _over_pretrained(str(policy_path), values, known, trusted, with_simulator=plays)
    if is_null(policy_type := values.get("policy.type")) or (
        command == "eval" and is_null(values.get("policy.pretrained_path"))
    ):
        raise UserError(_no_policy(command, lerobot_flags.settle(values, known)))

    policy_class = config_class(str(policy_type))
    known = run_settings(cls, policy_class)
    for name, gone in (retired(cls) | retired(policy_class, "policy.")).items():
        if name in flags or name in written:
            logger.info("--%s has no effect: %s.", name, gone.reason)
        values = dotted.without(values, name, f"{name}.")
    values = lerobot_flags.settle(values, known)
    names = [*known, *_SOURCES]
    _check_names({name: value for name, value in values.items() if name in flags}, names)
    _check_names(values, names, f" (in {config_path})")
    _check_given(values, known)
    # A bridged policy's nested sections are LeRobot's own classes, with their own checks.
    with refusals(policy_class.type) if issubclass(policy_class, BridgedConfig) else contextlib.nullcontext():
        config: Any = decode(cls, dotted.nest(values))
    if config.env is not None:
        check_settings(config.env)
    settle_idle(config, known, flags, written)
    if "policy.use_amp" in flags and not config.policy.use_amp and not _has_precision(config):
        config.accelerator.mixed_precision = "no"
    if isinstance(config.policy, BridgedConfig):
        config.policy.allow_remote_code("policy" in trusted)
    elif trusted and is_null(config_path) and is_null(policy_path):
        logger.info("--%s has no effect: it is for --policy.path and --config_path.", consent[0])
    return config


def _take_consent(values: Dotted) -> set[str]:
    given = [name for name in _CONSENT if lerobot_flags.is_on({name: values.pop(name, None)}, name)]
    return {section for name in given for section in _CONSENT[name]}


def _has_precision(config: TrainConfig | EvalRunConfig) -> bool:
    """Whether anything but the default decides it."""
    is_half = getattr(config.policy, "dtype", None) in ("bfloat16", "float16")
    return bool(
        config.accelerator.mixed_precision
        or is_half
        or launcher_settings(find_placement().local_size).precision
    )


def _from_file(path: str, flags: Dotted, known: Mapping[str, Setting], trusted: set[str]) -> ConfigFile:
    """Adds to `trusted` what a person's file consents to. No other file vouches for itself."""
    placement = find_placement()
    values, handwritten = read_config_file(
        path, flags, known, launched=bool(placement.launcher) or placement.size > 1
    )
    consent = _take_consent(values)
    trusted |= consent if handwritten else set()
    if not (handwritten or "env" in trusted):
        refuse_simulator(values, path, flags)
    if not (handwritten or "policy" in trusted):
        refuse_code(values, path)
    elif "policy.type" not in flags and not is_null(named := values.get("policy.type")):
        values["policy.type"] = import_config_class(str(named)).type
    return ConfigFile(_without_twins(values, flags, known), handwritten)


def _no_policy(command: str, values: Dotted) -> str:
    for name in values:
        if name not in _SOURCES and (close := suggest(name, _SOURCES, loose=False)):
            return _unknown(name, close)
    if command == "eval":
        return "No policy to evaluate. Add --policy.path with a checkpoint, a run folder or a Hub id."
    return "No policy is named. Add --policy.type=act for a new one, or --policy.path=CHECKPOINT."


def _without_twins(from_file: Dotted, flags: Dotted, known: Mapping[str, Setting]) -> Dotted:
    twins = [(name, each.instead_of) for name, each in known.items() if each.instead_of]
    displaced = [
        other for pair in twins for name, other in (pair, pair[::-1]) if not is_null(flags.get(name))
    ]
    displaced += _displaced_data(from_file, flags, known)
    return dotted.without(from_file, *displaced, *_displaced_ema(flags))


def _displaced_ema(flags: Dotted) -> list[str]:
    """What a file says of another type of average than the one that the flags ask for."""
    if "ema.enable" in flags and not lerobot_flags.is_on(flags, "ema.enable"):
        return ["ema.type", "ema.sigma_rel"]
    kind = flags.get("ema.type")
    return [
        f"ema.{name}" for other, names in EMA_TYPES.items() if kind not in (None, other) for name in names
    ]


def _displaced_data(from_file: Dotted, flags: Dotted, known: Mapping[str, Setting]) -> tuple[str, ...]:
    """A flag that names other data displaces all that the file says of where the data is."""
    places = [name for name in known if known[name].locates_data]
    changed = {name for name in places if not is_null(flags.get(name)) and flags[name] != from_file.get(name)}
    has_moved = changed == {"dataset.root"} and decode(bool, flags.get("resume", False), "resume")
    return (*places, "dataset.revision") if changed and not has_moved else ()


def _over_pretrained(
    path: str, values: Dotted, known: Collection[str], trusted: set[str], *, with_simulator: bool
) -> Dotted:
    from paceline.compat.pretrained import read_pretrained

    revision = None if is_null(given := values.get("policy.pretrained_revision")) else str(given)
    try:
        pretrained = read_pretrained(path, revision, trusted="policy" in trusted)
    except UserError as error:
        if (run_dir := values.get("output_dir")) and Path(
            str(run_dir), "checkpoints/last"
        ).expanduser().exists():
            line = shlex.join(["paceline", "train", "--resume=true", f"--config_path={run_dir}"])
            raise UserError(f"{error}\nThe run in {run_dir} resumes without it:\n  {line}") from None
        raise
    if values.get("policy.type", pretrained.config.type) != pretrained.config.type:
        raise UserError(
            f"--policy.type={values['policy.type']} contradicts {path}, which is {pretrained.config.type}. "
            "Leave one of the two out."
        )
    saved = {f"policy.{k}": v for k, v in encode(pretrained.config).items()}
    env = saved_simulator(pretrained.folder, known) if with_simulator else {}
    if env.get("env.type") in SUITES and values.get("env.task", env.get("env.task")) != env.get("env.task"):
        # A suite's other tasks have the same robot and cameras.
        env = dotted.without(env, "env.task", "env.task_ids", "env.episode_length", "env.prompt")
        env["env.task"] = values["env.task"]
    if env and all(values.get(name, env.get(name)) == env.get(name) for name in ("env.type", "env.task")):
        if taken := [f"--{name}={value}" for name, value in env.items() if value and name not in values]:
            logger.info("From the simulator that the policy was trained with: %s", " ".join(taken))
        saved |= env
    if "env" not in trusted:
        refuse_simulator(saved, path, values)
    if "policy" not in trusted:
        refuse_code(saved, path)
    source = {"policy.pretrained_path": path, "policy.pretrained_revision": revision}
    return dotted.override(saved, values) | source


def _check_names(values: Dotted, known: Collection[str], origin: str = "") -> None:
    unknown = [name for name in values if name not in known and not _is_section(name, values[name], known)]
    if unknown:
        raise UserError("\n".join(_unknown(name, known, origin) for name in unknown[:5]))


def _check_given(values: Dotted, known: Mapping[str, Setting]) -> None:
    for name, value in values.items():
        if isinstance(value, _Bare) and (
            name not in known or bool not in alternatives(known[name].annotation)
        ):
            raise UserError(f"--{name} needs a value. Write --{name}=…")


def _is_section(name: str, value: Any, known: Collection[str]) -> bool:
    return (is_null(value) or isinstance(value, Mapping)) and any(
        other.startswith(f"{name}.") for other in known
    )


def _unknown(name: str, known: Collection[str], origin: str = "") -> str:
    if whole := next((other for other in known if name.startswith(f"{other}.")), None):
        remedy = f"Give all of --{whole} at once, as JSON."
    elif close := suggest(name, known):
        remedy = f"Did you mean {' or '.join(f'--{other}' for other in close)}?"
    else:
        remedy = "--help lists them."
    return f"--{name}{origin} is not a flag. {remedy}"
