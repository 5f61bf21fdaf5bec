"""What the suites have in common."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.errors import UserError


def listed(text: str, flag: str) -> list[str]:
    """The names in a list with commas, each once."""
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))):
        raise UserError(f"--env.{flag} names nothing. Leave it out, or give names with commas between them.")
    return names


def chosen_ids(config: EnvConfig, group: str, size: int) -> Sequence[int]:
    ids = range(size) if config.task_ids is None else sorted(set(config.task_ids))
    if not ids or ids[0] < 0 or ids[-1] >= size:
        raise UserError(
            f"--env.task_ids={config.task_ids} doesn't fit {group}. Use ids from 0 to {size - 1}."
        )
    return ids


def options(config: EnvConfig, **defaults: Any) -> dict[str, Any]:
    """--env.kwargs over `defaults`."""
    if unknown := config.kwargs.keys() - defaults.keys():
        raise UserError(
            f"--env.type={config.type} has no {min(unknown)}. --env.kwargs takes: {', '.join(defaults)}."
        )
    for name, value in config.kwargs.items():
        if not isinstance(value, kind := type(defaults[name])):
            raise UserError(f"{name} in --env.kwargs is {value!r}. Give a {kind.__name__}.")
    return defaults | config.kwargs


@contextlib.contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """For a simulator that draws from NumPy's global generator, which is then put back."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
