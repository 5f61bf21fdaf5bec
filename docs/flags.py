"""Prints docs/flags.md: `python -m docs.flags > docs/flags.md`."""

from collections.abc import Iterable, Sequence

from paceline.cli.export import ExportFlags
from paceline.cli.help import GROUPS, Flag, command_flags, flags_of, group_of
from paceline.cli.record import RecordConfig
from paceline.cli.serve import ServeFlags
from paceline.cli.tune import TuneFlags
from paceline.compat.settings.flags import ALIASES, NO_EFFECT, UNSUPPORTED
from paceline.config.fields.schema import settings
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.launch.slurm.config import SlurmConfig

_INTRODUCTION = """\
# Flags

<!-- Generated from the config dataclasses by `python -m docs.flags > docs/flags.md`. -->

Write `--name=value` or `--name value`. The last of a repeated flag wins, and a boolean flag with no value is true.
Lists and mappings are JSON or YAML, in quotes: `--dataset.episodes='[0, 2]'`. `null` unsets a flag, or a whole
section: `--env=null`. An empty default below is null. `paceline train --help WORD` shows the same text in a terminal.

Flags override the file in `--config_path`, which overrides the settings that `--policy.path` brings. A mapping adds
to the one that it overrides, and `{}` clears it."""


def reference() -> str:
    train = command_flags("train")
    parts = [_INTRODUCTION, "## paceline train"]
    for group in GROUPS:
        parts += [f"### {group}", _flags(flag for flag in train if group_of(flag.name) == group)]

    parts += ["## Policies", "Each takes the `--policy.*` flags above, with these additions and defaults."]
    for name in POLICY_TYPES:
        own = [flag for flag in command_flags("train", config_class(name)) if flag not in train]
        parts += [f"### {name}", _flags(own)]

    shared = [flag for flag in train if flag.name.startswith(("policy.", "env.", "eval."))]
    parts += [
        "## paceline eval",
        "It takes the `--policy.*`, `--env.*` and `--eval.*` flags above, and these.",
        _flags(flag for flag in command_flags("eval") if flag not in shared),
        "## paceline record",
        "It takes the `--env.*` flags above, and these.",
        _flags(flag for flag in flags_of(settings(RecordConfig)) if not flag.name.startswith("env.")),
        "## paceline tune",
        "It takes the flags of `paceline train`, and these.",
        _flags(flags_of(settings(TuneFlags))),
        "## paceline serve",
        "It takes a checkpoint, the `--policy.*` flags above, and these.",
        _flags(flags_of(settings(ServeFlags))),
        "## paceline export",
        "It takes a checkpoint, the `--policy.*` flags above, and these.",
        _flags(flags_of(settings(ExportFlags))),
        "## paceline slurm",
        "It takes the flags of `paceline train`, and these.",
        _flags(flags_of(settings(SlurmConfig, "slurm."))),
        "## LeRobot's other flags",
        "### Other spellings",
        _table(("Flag", "Means"), ((f"`--{old}`", f"`--{new}`") for old, new in ALIASES.items())),
        "### Accepted, with no effect",
        _table(("Flag", "Because"), ((f"`--{name}`", _prose(reason)) for name, reason in NO_EFFECT.items())),
        "### Refused",
        _table(
            ("Flag", "Unless null or", "Why, and what to do"),
            (
                (f"`--{name}`", ", ".join(f"`{value}`" for value in rule.harmless), _prose(rule.remedy))
                for name, rule in UNSUPPORTED.items()
            ),
        ),
    ]
    return "\n\n".join(parts) + "\n"


def _flags(flags: Iterable[Flag]) -> str:
    rows = ((f"`--{flag.name}`", flag.default and f"`{flag.default}`", _prose(flag.doc)) for flag in flags)
    return _table(("Flag", "Default", "Meaning"), rows)


def _prose(text: str) -> str:
    return text.translate({ord(mark): f"\\{mark}" for mark in "*<$"})


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines)


if __name__ == "__main__":
    print(reference(), end="")
