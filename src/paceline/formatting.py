"""Pieces of the sentences that users read."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    """Such as "1 episode" and "1,200 episodes"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def abridge(items: Iterable[object], limit: int = 6) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
