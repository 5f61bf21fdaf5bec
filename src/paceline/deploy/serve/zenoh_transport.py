"""Zenoh's side of the server: where it listens, whom it admits, and what may pass."""

import json
import re
import tempfile
from typing import Any

import zenoh

from paceline.deploy.serve.access import Access, expanded
from paceline.errors import UserError

USER = "robot"
"""The name that goes with the token, in Zenoh's `usrpwd`."""

_ALLOWED = (
    ("ingress", "**/obs", "put"),
    ("egress", "**/act", "put"),
    (
        "ingress",
        "**",
        "query declare_subscriber declare_liveliness_subscriber liveliness_query liveliness_token",
    ),
    ("egress", "**", "reply declare_subscriber declare_queryable liveliness_token"),
)
"""Zenoh relays between its clients, so one could otherwise watch a robot's cameras, or send it actions."""


def _access_control() -> dict[str, Any]:
    rules = [
        {
            "id": str(place),
            "permission": "allow",
            "flows": [flow],
            "key_exprs": [keys],
            "messages": kinds.split(),
        }
        for place, (flow, keys, kinds) in enumerate(_ALLOWED)
    ]
    return {
        "enabled": True,
        "default_permission": "deny",
        "rules": rules,
        "subjects": [{"id": "everyone"}],
        "policies": [{"rules": [rule["id"] for rule in rules], "subjects": ["everyone"]}],
    }


def open_transport(endpoint: str, access: Access, limit: int) -> zenoh.Session:
    settings: dict[str, Any] = {
        "mode": "peer",
        "listen/endpoints": [endpoint],
        "scouting/multicast/enabled": False,
        "scouting/gossip/enabled": False,
        "transport/shared_memory/enabled": False,
        "access_control": _access_control(),
        # Zenoh ends the link of a client that sends more.
        "transport/link/rx/max_message_size": max(2 * limit, 2**22),
    }
    tls = access.tls
    files = {"listen_certificate": tls.cert_file, "listen_private_key": tls.key_file}
    files["root_ca_certificate"] = tls.client_ca_file
    settings |= {f"transport/link/tls/{name}": expanded(file) for name, file in files.items() if file}
    settings["transport/link/tls/enable_mtls"] = tls.client_ca_file is not None
    # Zenoh takes passwords only from a file, which it reads once. Only this user can read it meanwhile.
    with tempfile.NamedTemporaryFile("w") as passwords:
        if access.token:
            print(f"{USER}:{access.token}", file=passwords, flush=True)
            settings["transport/auth/usrpwd/dictionary_file"] = passwords.name
        config = zenoh.Config()
        for name, value in settings.items():
            config.insert_json5(name, json.dumps(value))
        try:
            return zenoh.open(config)
        except zenoh.ZError as error:
            cause = re.sub(r" at /\S+", "", str(error)).rstrip(".")
            raise UserError(f"Can't listen on {endpoint}: {cause}. Choose another --zenoh.port.") from None
