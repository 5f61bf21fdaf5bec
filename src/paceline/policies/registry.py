"""The policies by the name that follows --policy.type. Each is imported when it is first asked for."""

import pkgutil

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError

POLICY_TYPES = {
    "act": "paceline.policies.act.config:ACTConfig",
    "diffusion": "paceline.policies.diffusion.config:DiffusionConfig",
    "smolvla": "paceline.policies.smolvla.config:SmolVLAConfig",
    "pi0": "paceline.policies.pi0.config:Pi0Config",
    "pi05": "paceline.policies.pi0.config:Pi05Config",
}


def config_class(name: str) -> type[PolicyConfig]:
    if name not in POLICY_TYPES:
        raise UserError(f"The policy type {name!r} is unknown. Use one of: {', '.join(POLICY_TYPES)}.")
    return pkgutil.resolve_name(POLICY_TYPES[name])
