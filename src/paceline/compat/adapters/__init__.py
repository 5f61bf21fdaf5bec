"""For each policy, how its settings, weights and processors are spelt in a LeRobot checkpoint."""

import pkgutil

from paceline.compat.adapters.base import Adapter

_ADAPTERS = {
    "act": "paceline.compat.adapters.act:ACTAdapter",
    "diffusion": "paceline.compat.adapters.diffusion:DiffusionAdapter",
    "smolvla": "paceline.compat.adapters.flow:SmolVLAAdapter",
    "pi0": "paceline.compat.adapters.flow:Pi0Adapter",
    "pi05": "paceline.compat.adapters.flow:Pi05Adapter",
}


def adapter_for(policy_type: str) -> Adapter:
    """A policy that LeRobot doesn't have keeps its own names."""
    return pkgutil.resolve_name(_ADAPTERS[policy_type])() if policy_type in _ADAPTERS else Adapter()
