"""Between a robot's or a simulator's own observations and actions, and the policy's: what training did to the data."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import ACTION, TASK, Observation
from paceline.images import resize
from paceline.robot import Origin, Recording, Robot

logger = logging.getLogger(__name__)


def observed_keys(config: PolicyConfig) -> list[str]:
    return [key for key in config.windows().offsets if key in config.input_features]


def _effect(reading: Recording) -> dict[str, object]:
    return {key: (key == ACTION or [*each.columns], each.order) for key, each in reading.items()}


class Translator:
    def __init__(
        self,
        config: PolicyConfig,
        robot: Robot,
        offered: Collection[str],
        rename_map: Mapping[str, str] | None = None,
    ) -> None:
        self._config, self._robot = config, robot
        keys = observed_keys(config)
        actions = [name for origin in robot.origins(ACTION) for name in origin.columns]
        reading, *others = robot.readings([*offered, *actions], [*keys, ACTION], rename_map)
        if any(_effect(other) != _effect(reading) for other in others):
            # Arrays carry no names, so a mixture's policy has one order: here, in eval and in LeRobot.
            logger.warning(
                "The policy's datasets order their joints or cameras differently, and it takes the first one's "
                "order. For the robot of another, use load_policy(…, source=N), or serve or export with --source=N."
            )
        self.action = reading.pop(ACTION, Origin({}))
        self.origins = reading
        self.missing = [key for key in keys if key not in reading]
        self.names = [name for origin in reading.values() for name in origin.columns]
        """Those of the offered names that are read."""

    def misfit(self, key: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, tuple[int, ...]] | None:
        """The column of `key` whose shape is not one that training took, and the shape that it should have."""
        columns, wanted = self.origins[key].columns, self._config.input_features[key].shape
        first = next(iter(columns))
        if len(columns) == 1 and shapes[first] == wanted:
            return None
        if key in self._config.cameras:
            return self._camera_misfit(key, first, shapes[first])
        for name, recorded in columns.items():
            if recorded is not None and (shapes[name] or (1,)) != recorded:
                return name, recorded
        size = sum(math.prod(shapes[name]) for name in columns)
        is_known = len(columns) > 1 or columns[first] is not None
        return None if is_known and size == math.prod(wanted) else (first, wanted)

    def check(self, raw: Mapping[str, Any], recorded: Collection[str]) -> None:
        """Refuse an observation that doesn't fit. What it lacks is named as it was `recorded`."""
        needed = [*(recorded if self.missing else self.names), *[TASK] * self._config.reads_task]
        if missing := [name for name in needed if name not in raw] or self.missing:
            raise UserError(f"The observation lacks {', '.join(missing)}. It has {', '.join(raw)}.")
        frame = {name: np.asarray(raw[name]) for name in self.names}
        for key, origin in self.origins.items():
            if key in self._config.cameras:
                (name,) = origin.columns
                values, shape = frame[name], self._config.input_features[key].shape
                misfit = self.misfit(key, {name: values.shape[2:] + values.shape[:2]})
                if misfit or values.dtype != np.uint8:
                    channels, *size = misfit[1] if misfit else (shape[0], *values.shape[:2])
                    raise UserError(
                        f"{name} is {values.dtype} {values.shape}. Pass uint8 {(*size, channels)}."
                    )
            elif misfit := self.misfit(key, {name: frame[name].shape for name in origin.columns}):
                name, shape = misfit
                raise UserError(f"{name} has the shape {frame[name].shape}. The policy reads {shape}.")
            elif broken := [name for name in origin.columns if not np.isfinite(frame[name]).all()]:
                raise UserError(f"{broken[0]} is {frame[broken[0]]}, which isn't finite. Check the sensor.")

    def observation(self, raw: Mapping[str, Any]) -> Observation:
        """Under the policy's names, from values that fit."""
        config, size, frame = self._config, self._robot.image_size, {}
        for key, origin in self.origins.items():
            if key in config.cameras:
                (pixels,) = (raw[name] for name in origin.columns)
                frame[key] = pixels if size in (None, pixels.shape[:2]) else resize(pixels, size or ())
            else:
                joined = np.concatenate([np.ravel(raw[name]) for name in origin.columns])
                ordered = joined if origin.order is None else joined[list(origin.order)]
                frame[key] = ordered.reshape(config.input_features[key].shape)
        return frame

    def actions(self, chunk: np.ndarray) -> np.ndarray:
        """(…, A) from the policy's order into the recorded one."""
        places = self.action.places
        return chunk if places is None else chunk[..., places]

    def _camera_misfit(
        self, key: str, name: str, shape: tuple[int, ...]
    ) -> tuple[str, tuple[int, ...]] | None:
        wanted, origins = self._config.input_features[key].shape, self._robot.origins(key)
        recorded = [size for origin in origins for size in origin.columns.values() if size]
        if len(shape) != 3 or shape[0] != wanted[0]:
            fits = False
        elif self._robot.image_size is None:
            fits = self._config.resizes_images
        else:
            # Another aspect ratio would be squeezed in another way than training's frames were.
            ratios = (height / width for _, height, width in recorded)
            fits = not recorded or any(
                math.isclose(shape[1], ratio * shape[2], rel_tol=0.01) for ratio in ratios
            )
        return None if fits else (name, next(iter(recorded), wanted))
