"""A policy that a server runs, by its URL."""

from dataclasses import dataclass
from typing import ClassVar

from paceline.config.capabilities import Capabilities
from paceline.config.fields.properties import flag
from paceline.config.fields.schema import own_settings
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError


def is_url(path: object) -> bool:
    return str(path).startswith(("ws://", "wss://"))


def check_url(url: str) -> None:
    if not is_url(url):
        raise UserError(
            "A server's URL looks like ws://HOST:PORT or wss://HOST:PORT. For a checkpoint, pass load_policy(PATH)."
        )
    if {"@", "?"} & set(url):
        raise UserError(
            "A URL gets logged and saved, so it may hold no secret. Put the token in PACELINE_TOKEN."
        )


@dataclass
class ServedConfig(PolicyConfig, prefix="policy."):
    """A policy that a server runs. `pretrained_path` is its URL."""

    type: ClassVar[str] = "served"
    capabilities = Capabilities(batched_rollouts=False)

    timeout_s: float = flag(60.0, min=1e-3)
    """A chunk that takes longer ends the evaluation."""
    ca_file: str | None = None
    """The certificate that has signed the server's, for wss://."""
    cert_file: str | None = None
    """This client's certificate, for a server that asks for one."""
    key_file: str | None = None
    """The key of cert_file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_url(self.pretrained_path or "")
        usual = PolicyConfig()
        for name in own_settings(PolicyConfig).keys() - {"pretrained_path"}:
            if getattr(self, name) != getattr(usual, name):
                raise UserError(f"The server decides --policy.{name}. Give it to `paceline serve`.")
