"""The policies by the name that follows --policy.type. Each is imported when it is first asked for."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError

POLICY_TYPES = {
    "act": "paceline.policies.act.config:ACTConfig",
    "diffusion": "paceline.policies.diffusion.config:DiffusionConfig",
    "smolvla": "paceline.policies.smolvla.config:SmolVLAConfig",
    "pi0": "paceline.policies.pi0.config:Pi0Config",
    "pi05": "paceline.policies.pi0.config:Pi05Config",
}
ENTRY_POINTS = "paceline.policies"
TRUST = "If you trust it, add --trust_remote_code=true (trust_remote_code=True in Python)"

_OURS = POLICY_TYPES | {"module": "paceline.config.module:ModuleConfig"}
_FOR_OTHER_NAMES = "paceline.bridge.config:bridged_class"


def config_class(name: str) -> type[PolicyConfig]:
    """Safe for a name out of anyone's file: it imports nothing but what is installed as a policy."""
    if name in _OURS:
        return pkgutil.resolve_name(_OURS[name])
    if found := _defined(name) or _installed(name):
        return found
    module, is_class, class_name = name.partition(":")
    if module == "__main__":
        raise UserError(
            f"{class_name} was defined in the script that trained this policy. Import it before you load "
            f"the policy, or add --policy.type=MODULE:{class_name}."
        )
    if is_class:
        raise UserError(f"The policy's class is {name}, and importing that would run its code. {TRUST}.")
    return pkgutil.resolve_name(_FOR_OTHER_NAMES)(name)


def import_config_class(name: str) -> type[PolicyConfig]:
    """For a name that the user has typed, or trusts."""
    if ":" not in name or name.startswith("__main__:"):
        return config_class(name)
    return _imported(name, import_named)


def import_named(name: str) -> Any:
    """What module:name stands for. Only for a name that the user has typed, or trusts."""
    # `python -m paceline` looks in the working directory by itself, and the `paceline` script doesn't.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return pkgutil.resolve_name(name)


def _imported(target: str, resolve: Callable[[str], Any] = pkgutil.resolve_name) -> type[PolicyConfig]:
    try:
        found = resolve(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The policy {target} can't be imported: {error}. "
            "Name it as package.module:Class, installed or under the working directory."
        ) from error
    if not (isinstance(found, type) and issubclass(found, PolicyConfig)) or found is PolicyConfig:
        raise UserError(f"{target} is no subclass of paceline.PolicyConfig. Name the policy's config class.")
    return found


def _defined(name: str) -> type[PolicyConfig] | None:
    """Among the classes that this process already has. A notebook's latest definition counts."""

    def has_name(each: type[PolicyConfig]) -> bool:
        own = str(vars(each).get("type"))
        return name in (own, f"__main__:{own.partition(':')[2]}")

    return next(reversed([*filter(has_name, _descendants(PolicyConfig))]), None)


def _descendants(base: type[PolicyConfig]) -> Iterator[type[PolicyConfig]]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def _installed(name: str) -> type[PolicyConfig] | None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        if name in (entry.name, entry.value):
            return _imported(entry.value)
    return None
