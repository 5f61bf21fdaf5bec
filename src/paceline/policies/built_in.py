"""Some fast paths rely on more than the interface promises, and so are for Paceline's own models alone."""

from paceline.graphs import refusal
from paceline.policies.interface import Policy

_PACKAGES = tuple(f"paceline.policies.{name}." for name in ("act", "diffusion", "smolvla", "pi0"))


def is_built_in(policy: Policy) -> bool:
    return type(policy).__module__.startswith(_PACKAGES)


def check_replayable(policy: Policy) -> None:
    """A replay skips a policy's Python, and would silently freeze whatever that decides."""
    if not is_built_in(policy):
        raise refusal("is for the built-in policies, whose steps are known to run the same kernels each time")
