"""The flags of `paceline serve`."""

import re
from dataclasses import dataclass, field

from paceline.config.fields.properties import flag
from paceline.config.fields.schema import own_settings
from paceline.config.fields.section import Section
from paceline.errors import UserError

_LAST_PORT = 65535


@dataclass
class TlsConfig(Section, prefix="tls."):
    cert_file: str | None = None
    """The server's certificate, as PEM. It turns encryption on."""
    key_file: str | None = None
    """The key of cert_file."""
    client_ca_file: str | None = None
    """Admit only clients whose certificate this one has signed."""

    def __post_init__(self) -> None:
        if (self.cert_file or self.key_file or self.client_ca_file) and not (
            self.cert_file and self.key_file
        ):
            raise UserError(
                "TLS needs the server's certificate. Give both --tls.cert_file and --tls.key_file."
            )


@dataclass
class ZenohConfig(Section, prefix="zenoh."):
    port: int | None = flag(None, min=1)
    """Also answer `lerobot-rollout --inference.type=remote` here. LeRobot's usual port is 7447."""
    deployment: str = "paceline"
    """The client's --inference.deployment."""
    semantics: str = "recorded"
    """The client's --inference.semantics. A simulator of LeRobot's has its own, such as pusht-position-v1."""
    joints: dict[str, list[str]] = field(default_factory=dict)
    """The robot's names for the joints of the action and of each vector, if they aren't the dataset's."""
    fps: float | None = flag(None, min=1e-3)
    """The dataset's frame rate, if the checkpoint doesn't say it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", self.deployment):
            raise UserError(
                f"--zenoh.deployment={self.deployment} won't do. Use letters, digits and _.- only."
            )
        if not self.semantics.strip():
            raise UserError("--zenoh.semantics is empty. Give the client's --inference.semantics.")
        settings = own_settings(ZenohConfig)
        if self.port is None and (given := [n for n in settings if getattr(self, n) != settings[n].default]):
            raise UserError(f"--zenoh.{given[0]} has no effect without --zenoh.port. Add --zenoh.port=7447.")


@dataclass
class ServeConfig(Section, prefix=""):
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token or --tls.client_ca_file."""
    port: int = flag(8000, min=0)
    """The port of openpi's protocol; 0 takes a free one."""
    rename_map: dict[str, str] = field(default_factory=dict)
    """Names that clients use -> names in the dataset. A nested name is written outer/inner."""
    task: str | None = None
    """The instruction for clients that send none."""
    seed: int = flag(0, min=0)
    """Decides the first client's noise. Each later client gets the next number."""
    token_file: str | None = None
    """A file with the token that clients must give. By default the variable PACELINE_TOKEN has it, if any."""
    max_clients: int = flag(32, min=1)
    """Further clients of a protocol are refused."""
    max_message_mb: float = flag(32.0, min=0.01)
    """Larger messages are refused."""
    tls: TlsConfig = field(default_factory=TlsConfig)
    zenoh: ZenohConfig = field(default_factory=ZenohConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, port in (("port", self.port), ("zenoh.port", self.zenoh.port or 0)):
            if port > _LAST_PORT:
                raise UserError(f"--{name}={port} is out of range. Use {_LAST_PORT} or less.")
