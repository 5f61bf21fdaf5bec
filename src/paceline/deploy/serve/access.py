"""Who may reach the server: this machine's programs, or those with the token or a certificate."""

import hmac
import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from paceline.deploy.serve.config import ServeConfig, TlsConfig
from paceline.errors import UserError
from paceline.inference.wire import TOKEN_VARIABLE, find_token


@dataclass(frozen=True)
class Access:
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    """A name is looked up once, so that what was checked is what is bound."""
    tls: TlsConfig
    token: str | None = field(repr=False)

    @classmethod
    def of(cls, config: ServeConfig) -> Self:
        try:
            found = socket.getaddrinfo(config.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UserError(f"--host={config.host} is unknown. Give an address of this machine.") from None
        *_, (address, *_) = min(found, key=lambda each: each[0] != socket.AF_INET)
        access = cls(ipaddress.ip_address(address), config.tls, find_token(file=config.token_file))
        if not (access.address.is_loopback or access.token or config.tls.client_ca_file):
            raise UserError(
                f"With --host={config.host}, anyone on the network could use the policy. Put a token in the "
                f"variable {TOKEN_VARIABLE} or in --token_file, or ask for certificates with --tls.client_ca_file."
            )
        return access

    def endpoint(self, port: int) -> str:
        return f"[{self.address}]:{port}" if self.address.version == 6 else f"{self.address}:{port}"

    def admits(self, authorization: str) -> bool:
        return self.token is None or hmac.compare_digest(
            authorization.encode(errors="replace"), f"Api-Key {self.token}".encode()
        )

    def describe(self) -> str:
        needed = ["the token"] * bool(self.token) + ["a certificate"] * bool(self.tls.client_ca_file)
        who = "this machine's programs" if self.address.is_loopback else "clients"
        return f"{who} with {' and '.join(needed)}" if needed else who

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.tls.cert_file is None:
            return None
        # Not the default context, which would trust every public authority's certificates too.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        flags = "--tls.cert_file and --tls.key_file"
        try:
            context.load_cert_chain(expanded(self.tls.cert_file), expanded(self.tls.key_file or ""))
            if self.tls.client_ca_file:
                flags = "--tls.client_ca_file"
                context.load_verify_locations(expanded(self.tls.client_ca_file))
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise UserError(f"Can't use {flags}: {error.strerror}. Give matching PEM files.") from None
        return context


def expanded(file: str) -> str:
    return str(Path(file).expanduser())
