"""From what a client sends, under its own names, to frames under the dataset's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline.deploy.serve.config import ServeConfig
from paceline.errors import UserError
from paceline.features import TASK, Feature, FeatureType, Observation
from paceline.inference.chunks import Description

_PROMPT = "prompt"
_DEEPEST, _MOST_NAMES = 4, 512


class Reader:
    def __init__(self, description: Description, config: ServeConfig) -> None:
        self._about, self._renames, self._task = description, config.rename_map, config.task
        for old, new in config.rename_map.items():
            if new not in (TASK, *description.features):
                raise UserError(
                    f"--rename_map maps {old} to {new}, which the policy doesn't read. Map a client's name to "
                    f"one of: {', '.join(description.features)}."
                )
        if config.task is not None and not description.reads_task:
            raise UserError(f"--task has no effect, since {description.policy} reads none. Leave it out.")
        self.aliases = description.aliases | config.rename_map

    def frame(self, message: Any) -> tuple[Observation, Any]:
        """The values, which may each be a stack of frames, and the instruction."""
        if not isinstance(message, Mapping):
            raise UserError("An observation must be a map.")
        sent = dict(_flattened(message))
        values = {name: value for name, value in sent.items() if name not in self._renames}
        sources: dict[str, str] = {}
        for old in self._renames.keys() & sent.keys():
            if (other := sources.setdefault(new := self._renames[old], old)) != old:
                raise UserError(f"--rename_map maps both {old} and {other} to {new}. Send only one of them.")
            values[new] = sent[old]
        instructions = [values.pop(TASK, None), values.pop(_PROMPT, None)]
        task = next((each for each in instructions if each is not None), None)
        task = task.decode(errors="replace") if isinstance(task, bytes) else task
        if len(values) > _MOST_NAMES:
            raise UserError(f"An observation may have at most {_MOST_NAMES} values.")
        frame = {name: self._array(name, value) for name, value in values.items()}
        is_blank = task is None or (isinstance(task, str) and not task)
        return frame, self._task if is_blank and self._task else task

    def unstacked(self, frame: Observation) -> list[Observation]:
        """The frames of a client that stacks each value along a first axis, or else just `frame`."""
        ranks = {name: len(each.shape) for name in frame if (each := self._feature(name))}
        if not ranks or any(frame[name].ndim != rank + 1 for name, rank in ranks.items()):
            return [frame]
        if any(len(frame[name]) != self._about.history for name in ranks):
            raise UserError(f"The policy reads {self._about.history} frames. Stack that many of each value.")
        return [frame | {name: frame[name][place] for name in ranks} for place in range(self._about.history)]

    def _feature(self, name: str) -> Feature | None:
        return self._about.features.get(self._about.aliases.get(name, name))

    def _array(self, name: str, value: Any) -> np.ndarray:
        # Lists of text would be padded to their longest item, and one that is not read mustn't fail a request.
        is_numeric = isinstance(value, np.ndarray | int | float) or _holds_numbers(value)
        try:
            array = np.asarray(value if is_numeric else None)
        except ValueError:
            array = np.asarray(None)
        feature = self._feature(name)
        if feature and feature.type is FeatureType.VISUAL and array.ndim >= 3:
            channels = feature.shape[0]
            if array.shape[-3] == channels != array.shape[-1]:  # as openpi's ALOHA client sends them
                return np.moveaxis(array, -3, -1)
        return array


def _holds_numbers(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, list) or depth == _DEEPEST:
        return False
    return all(
        isinstance(each, int | float | np.ndarray) or _holds_numbers(each, depth + 1) for each in value
    )


def _flattened(message: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in message.items():
        if not isinstance(key, str) or len(key) > 256 or len(path) == _DEEPEST:
            raise UserError(f"Names must be text of at most 256 characters, nested at most {_DEEPEST} deep.")
        if isinstance(value, Mapping):
            yield from _flattened(value, (*path, key))
        else:
            yield "/".join((*path, key)), value
