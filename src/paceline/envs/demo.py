"""The built-in task: move a cursor onto a disc and rest there. Only the camera shows where the discs are.

There is a red disc and a blue one. In `reach` the goal is always the red one; in `choose` the instruction
names it. Positions lie in the unit square, and an action is the position to move to.
"""

from collections.abc import Collection

import numpy as np

from paceline.config.evaluation import EnvConfig
from paceline.config.fields.section import one_of
from paceline.envs.interface import EpisodeStart, Outcome, Simulator, SimulatorSpec, Task, camera
from paceline.errors import UserError
from paceline.features import ACTION, STATE, Feature, FeatureType, Observation

IMAGE = "observation.image"
FPS = 10
INSTRUCTIONS = ("Move to the red disc.", "Move to the blue disc.")

_DISC_RADIUS = 0.12
_CURSOR_RADIUS = 0.04
_TOP_SPEED = 0.25
_RESTING_STEPS = 3
_VIDEO_SIZE = 192
_TABLE, _RED, _BLUE, _CURSOR = (236, 236, 230), (220, 50, 47), (38, 110, 220), (40, 40, 40)


class Discs(Simulator):
    in_process = True

    def __init__(self, config: EnvConfig) -> None:
        one_of(("reach", "choose"), config, "env.", "task")
        options = {"image_size": 32, "swap_instructions": False}
        if unknown := config.kwargs.keys() - options.keys():
            raise UserError(f"The demo task has no {min(unknown)}. --env.kwargs takes: {', '.join(options)}.")
        options |= config.kwargs
        self._image_size, self._swapped = options["image_size"], bool(options["swap_instructions"])
        if not isinstance(self._image_size, int) or self._image_size < 8:
            raise UserError(f"The demo task's image_size={self._image_size} is out of range. Use 8 or more.")
        self._choices = 2 if config.task == "choose" else 1
        features = {
            IMAGE: camera(self._image_size, self._image_size),
            STATE: Feature(FeatureType.STATE, (2,)),
            ACTION: Feature(FeatureType.ACTION, (2,)),
        }
        task = Task(config.task or "reach", episode_length=24)
        self.spec = SimulatorSpec(
            [task],
            features,
            fps=FPS,
            gives_prompts=True,
            size_kwargs=["image_size"],
            joints={STATE: ["x", "y"], ACTION: ["x", "y"]},
        )

    def reset(self, start: EpisodeStart) -> str:
        random = np.random.default_rng(start.seed)
        while True:
            points = random.uniform(_DISC_RADIUS, 1 - _DISC_RADIUS, (3, 2))
            if np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1).min() > 2.5 * _DISC_RADIUS:
                break
        self._cursor, self._discs = points[0], points[1:]
        choice = int(random.integers(self._choices))
        self._goal = self._discs[choice]
        self._rested = 0
        return INSTRUCTIONS[choice ^ self._swapped]

    def step(self, action: np.ndarray) -> Outcome:
        move = np.clip(action, 0, 1) - self._cursor
        self._cursor = self._cursor + move * _TOP_SPEED / max(float(np.linalg.norm(move)), _TOP_SPEED)
        # The whole cursor must lie on the disc.
        gap = max(0.0, float(np.linalg.norm(self._goal - self._cursor)) - (_DISC_RADIUS - _CURSOR_RADIUS))
        self._rested = 0 if gap else self._rested + 1
        success = self._rested >= _RESTING_STEPS
        return Outcome(max(0.0, 1 - gap), success, success)

    def expert_action(self) -> np.ndarray:
        """What the scripted demonstrator does now: it halves the distance to the goal."""
        return (self._cursor + self._goal) / 2

    def observe(self, keys: Collection[str]) -> Observation:
        return {key: self._draw(self._image_size) if key == IMAGE else self._cursor for key in keys}

    def film(self) -> np.ndarray:
        return self._draw(_VIDEO_SIZE)

    def _draw(self, size: int) -> np.ndarray:
        pixel_centres = (np.arange(size, dtype=np.float32) + 0.5) / size
        image = np.full((size, size, 3), _TABLE, dtype=np.float32)
        for (x, y), radius, colour in (
            (self._discs[0], _DISC_RADIUS, _RED),
            (self._discs[1], _DISC_RADIUS, _BLUE),
            (self._cursor, _CURSOR_RADIUS, _CURSOR),
        ):
            distance = np.hypot(pixel_centres - x, pixel_centres[:, None] - y)
            # Soft edges show positions more finely than the pixels do.
            cover = np.clip((radius - distance) * size + 0.5, 0, 1)
            image += cover[..., None] * (colour - image)
        return image.round().astype(np.uint8)
