"""Range checks whose messages name the flag."""

from collections.abc import Collection

from paceline.errors import UserError


def at_least(minimum: float, section: object, prefix: str, name: str) -> None:
    """Refuse a field that is set and lies below `minimum`, or is NaN."""
    value = getattr(section, name)
    if value is not None and not value >= minimum:
        raise UserError(f"--{prefix}{name}={value} is out of range. Use {minimum} or more.")


def one_of(choices: Collection[object], section: object, prefix: str, name: str) -> None:
    """Refuse a field that is set to none of `choices`."""
    value = getattr(section, name)
    if value is not None and value not in choices:
        raise UserError(f"--{prefix}{name}={value} is unknown. Use one of: {', '.join(map(str, choices))}.")
