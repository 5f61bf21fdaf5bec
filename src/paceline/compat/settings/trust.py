"""Settings that make code run. From a checkpoint or a saved config they need --trust_remote_code."""

from paceline.config.dotted import Dotted
from paceline.config.registry import TRUST
from paceline.errors import UserError

# Its action tokenizer is code on the Hub.
RUN_HUB_CODE = ("pi0_fast",)


def refuse_code(settings: Dotted, source: str) -> None:
    """`settings` come from `source`. A policy's own class is guarded by `config_class`."""
    if (name := settings.get("policy.type")) in RUN_HUB_CODE or settings.get("policy.trust_remote_code"):
        raise UserError(f"{source} is a {name} policy, whose settings name code on the Hub to run. {TRUST}.")
    policies = str([settings.get(name) for name in ("policy.path", "policy.pretrained_path", "compare")])
    if "ws://" in policies or "wss://" in policies:
        raise UserError(f"{source} names a server, which would be sent your token. {TRUST}.")
    if losses := settings.get("extra_losses"):
        raise UserError(
            f"{source} has the extra losses {losses}, and importing those would run their code. {TRUST}."
        )


def refuse_simulator(settings: Dotted, source: str, overrides: Dotted) -> None:
    if ":" in str(task := settings.get("env.task")) and not overrides.keys() & {"env.task", "env"}:
        raise UserError(
            f"{source} names the simulator {task}, and importing that would run its code. "
            f"{TRUST}, or give --env.task yourself."
        )
