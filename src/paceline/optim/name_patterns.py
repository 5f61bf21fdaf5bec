"""Choosing parameters by patterns of their names."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from paceline.errors import UserError


def matching(pattern: str, names: Collection[str], flag: str) -> list[str]:
    """The names that `pattern` matches as a glob, or that lie in a module that it matches."""
    # LeRobot's checkpoints, where users look names up, put one of these in front.
    forms = {pattern, pattern.removeprefix("model."), pattern.removeprefix("diffusion.")}
    found = [name for name in names if any(fnmatchcase(f"{name}.", f"{form}.*") for form in forms)]
    if not found:
        modules = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
        raise UserError(f"{pattern!r} in --{flag} matches no parameter. Their names start with: {modules}.")
    return found
