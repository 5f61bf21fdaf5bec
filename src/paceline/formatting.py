"""Pieces of the sentences that users read."""


def counted(number: int, noun: str) -> str:
    """Such as "1 episode" and "1,200 episodes"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
