"""The command line of a command that loads one policy: CHECKPOINT, --policy.* flags, and its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from paceline.cli.flags import parse, read_flags, with_positional
from paceline.config import dotted
from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.config.policy import PolicyConfig
from paceline.config.registry import import_config_class
from paceline.config.serialization import decode
from paceline.config.text import Text, is_null
from paceline.errors import UserError

if TYPE_CHECKING:
    from paceline.inference.agent import Agent


@dataclass
class CheckpointFlags(Section, prefix=""):
    trust_remote_code: bool = False
    """Let the checkpoint import the class that it names."""
    source: int | None = flag(None, min=0)
    """For a policy that was trained on a mixture: the place, from 0, of the dataset whose robot this is."""


@dataclass(frozen=True)
class Checkpoint:
    path: str
    source: int | None
    settings: dict[str, Any]

    def config(self) -> PolicyConfig:
        """Reads no weights."""
        from paceline.compat.pretrained import load_config

        return load_config(self.path, **self.settings)

    def load(self, **forced: Any) -> "Agent":
        from paceline.inference.loading import load_policy

        return load_policy(self.path, source=self.source, **self.settings | forced)


T = TypeVar("T", bound=CheckpointFlags)


def parse_with_checkpoint(cls: type[T], command: str, argv: list[str]) -> tuple[T, Checkpoint]:
    """The command's own flags, and the policy that it names."""
    if {"-h", "--help"} & set(argv):
        parse(cls, ["--help"])
    flags = read_flags(with_positional(cls, argv, "--policy.path={}".format))
    own = dotted.without(flags, "policy.")
    # A subclass of Text stands for a flag that was given no value.
    config = parse(
        cls, [f"--{name}={text}" if type(text) is Text else f"--{name}" for name, text in own.items()]
    )
    settings = dotted.section(flags, "policy.")
    if not (path := settings.pop("path", None)):
        raise UserError(
            f"No policy is given. Use `paceline {command} CHECKPOINT`, with a folder or a Hub id."
        )
    if taken := settings.keys() & {"policy", "source", "pretrained_path"}:
        raise UserError(f"--policy.{min(taken)} is not a flag of `paceline {command}`.")
    revision = settings.pop("pretrained_revision", settings.pop("revision", None))
    trusted = decode(bool, settings.pop("trust_remote_code", False), "policy.trust_remote_code")
    if "type" in settings:
        settings["type"] = import_config_class(str(settings["type"])).type
    settings["revision"] = None if is_null(revision) else str(revision)
    settings["trust_remote_code"] = trusted or config.trust_remote_code
    return config, Checkpoint(str(path), config.source, settings)
