"""--help, from the config dataclasses and the string under each of their fields."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import get_args

from paceline.config.evaluation import EvalRunConfig
from paceline.config.fields.properties import Group
from paceline.config.fields.schema import Setting, own_settings, settings
from paceline.config.policy import PolicyConfig
from paceline.config.registry import POLICY_TYPES, import_config_class
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig
from paceline.errors import UserError

WIDTH = 80
CONFIGS: dict[str, type] = {"train": TrainConfig, "eval": EvalRunConfig}

SOURCES = {
    "policy.type": f"A new policy: {', '.join(POLICY_TYPES)}; package.module:Class; or any of the installed LeRobot's.",
    "policy.path": "A checkpoint, run folder or Hub id, whose weights and settings the policy starts from.",
    "config_path": "A YAML or JSON file of settings, or a saved run's. Flags override it.",
    "trust_remote_code": "Let a checkpoint, or the config saved with it, import the code that it names.",
    "policy.trust_remote_code": "The same, for the policy's code alone.",
    "env.trust_remote_code": "The same, for the simulator's code alone.",
}
"""The flags that say where settings come from, and so are no field of a config."""

_USAGE = {
    "train": "paceline train --dataset.root=DIR --policy.type=act [--flag=value …]",
    "eval": "paceline eval --policy.path=CHECKPOINT --env.type=pusht [--flag=value]",
}
GROUPS = get_args(Group)


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    default: str
    doc: str


def command_help(command: str, argv: Sequence[str]) -> str:
    """Every flag's name, or after `--help WORD` the meaning of those that match WORD."""
    words = [part for word in argv for part in word.split("=", 1)]
    following = dict(itertools.pairwise(words))
    topic = following.get("--help") or following.get("-h") or ""
    topic = "" if topic.startswith("-") else topic.lower()
    policy_type = topic if topic in POLICY_TYPES else following.get("--policy.type")
    flags = command_flags(command, import_config_class(policy_type) if policy_type else PolicyConfig)
    if not topic and not policy_type:
        return _overview(command, flags)
    topic = "policy." if topic in ("", *POLICY_TYPES) else topic
    chosen = [f for f in flags if topic in ("all", group_of(f.name).lower()) or topic in f.name]
    if not chosen:
        raise UserError(
            f"No flag has {topic} in its name. `paceline {command} --help` lists them all.\n"
            f"If it is a policy, use: paceline {command} --policy.type={topic} --help"
        )
    return _details(chosen)


def describe(cls: type) -> str:
    """The help of a command with few flags: its dataclass's docstring, if it has one, and every field."""
    generated = (cls.__doc__ or "").startswith(f"{cls.__name__}(")
    return ("" if generated else f"{inspect.getdoc(cls)}\n\n") + _details(flags_of(settings(cls)))


def command_flags(command: str, policy: type[PolicyConfig] = PolicyConfig) -> list[Flag]:
    sources = [
        Flag(name, "", doc) for name, doc in SOURCES.items() if (command, name) != ("eval", "policy.type")
    ]
    return sources + flags_of(settings(CONFIGS[command]) | settings(policy, "policy."))


def flags_of(known: Mapping[str, Setting]) -> list[Flag]:
    return [Flag(name, _default(s), _docs(s.owner).get(s.field.name, "")) for name, s in known.items()]


def group_of(name: str) -> str:
    group = "Run"
    for first, setting in own_settings(TrainConfig).items():
        group = setting.group or group
        if first == name.partition(".")[0]:
            return group
    return "Run"


def _overview(command: str, flags: Sequence[Flag]) -> str:
    lines = [f"Usage: {_USAGE[command]}", ""]
    sizes = Counter(flag.name.partition(".")[0] for flag in flags)
    for group in GROUPS:
        by_section: dict[str, list[str]] = {}
        for flag in flags:
            if group_of(flag.name) == group:
                section, _, rest = flag.name.partition(".")
                section, name = (section, rest) if rest and sizes[section] > 1 else ("", f"--{flag.name}")
                by_section.setdefault(section, []).append(name)
        lines += [group] if by_section else []
        for section, names in by_section.items():
            text = f"--{section}.{_braced(names)}" if section else " ".join(names)
            lines += textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="    ")
    lines += [
        "",
        "`--help WORD` explains the flags with WORD in their name, or `all`.",
        f"`--help TYPE` explains a policy's own flags: {', '.join(POLICY_TYPES)}.",
    ]
    return "\n".join(lines)


def _braced(names: Sequence[str]) -> str:
    """a, b.x, b.y, c.z -> {a, b.*, c.z}"""
    groups = {first: [*each] for first, each in itertools.groupby(names, lambda name: name.partition(".")[0])}
    shown = (f"{first}.*" if len(each) > 1 else each[0] for first, each in groups.items())
    return f"{{{', '.join(shown)}}}"


def _details(flags: Sequence[Flag]) -> str:
    lines = []
    for flag in flags:
        lines.append(f"--{flag.name}" + (f"={flag.default}" if flag.default else ""))
        lines += textwrap.wrap(flag.doc, WIDTH, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def _default(setting: Setting) -> str:
    if (value := setting.default) is dataclasses.MISSING or value is None:
        return ""
    value = encode(value)
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text if len(text) <= 80 else "…"


@functools.cache
def _docs(cls: type) -> dict[str, str]:
    """Python keeps no record of the string under a field, so it is read from the source."""
    docs = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        try:
            definition = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):  # a bridged policy's class is generated
            continue
        for statement, after in itertools.pairwise(definition.body):  # type: ignore[attr-defined]
            match statement, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs
