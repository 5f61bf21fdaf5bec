"""Every rank parses the same command line, and one of them speaks for all."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from paceline.errors import UserError
from paceline.launch.placement import find_placement


class FlagError(UserError):
    """A mistake in the command line, which each rank finds by itself before they have met."""


def is_first_rank() -> bool:
    try:
        return find_placement().rank == 0
    except UserError:  # the engine will report what is wrong with the launcher
        return True


def show_help(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough. Python would try once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Show the notices and the error of the enclosed code once, however many ranks run it."""
    handler = logging.StreamHandler() if is_first_rank() else logging.NullHandler()
    logger = logging.getLogger("paceline")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except UserError as error:
        raise FlagError(str(error)) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
