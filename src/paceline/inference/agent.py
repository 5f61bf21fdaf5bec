"""From observations to actions: the state of a rollout, which a policy doesn't hold."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import ACTION, TASK, Feature, Observation
from paceline.inference.chunks import LeftOver
from paceline.inference.interface import Predictor, Situation
from paceline.inference.translation import Translator, observed_keys
from paceline.robot import Robot


def history_depth(config: PolicyConfig) -> int:
    """How many frames, the present one included, reach back to the oldest that the policy reads."""
    offsets = config.windows().offsets
    return 1 - min(min(offsets[key] or (0,)) for key in observed_keys(config))


def acts_frame_by_frame(config: PolicyConfig) -> bool:
    """Whether each action depends on the predictions before it."""
    return config.ensembling_coefficient is not None or config.capabilities.keeps_episode_state


class Executor:
    """Turns the chunks of one episode into the actions to carry out before the next prediction."""

    left_over: LeftOver | None = None
    """What the next chunk is to continue."""

    def __init__(self, config: PolicyConfig) -> None:
        self._n_action_steps = config.n_action_steps
        self._coefficient = config.ensembling_coefficient
        self._overlapping: deque[np.ndarray] = deque()

    def take(self, chunk: np.ndarray) -> np.ndarray:
        if self._coefficient is None:
            return chunk[: self._n_action_steps]
        # Temporal ensembling: what each chunk so far predicted for now, the oldest first.
        self._overlapping.append(chunk)
        if len(self._overlapping) > len(chunk):
            self._overlapping.popleft()
        count = len(self._overlapping)
        predictions = [earlier[count - 1 - i] for i, earlier in enumerate(self._overlapping)]
        exponents = -self._coefficient * np.arange(count)
        mean = np.average(predictions, axis=0, weights=np.exp(exponents - exponents.max()))
        return mean[None].astype(chunk.dtype)


class Agent:
    """Drives one robot: call `reset` before each episode, and `act` at each frame."""

    def __init__(self, predictor: Predictor, robot: Robot | None = None) -> None:
        self.config = predictor.policy.config
        self._predictor, self._robot = predictor, robot or Robot()
        self.fps = self._robot.fps
        """The rate at which to call `act`. None if the checkpoint doesn't say."""
        self.features: dict[str, Feature] = {}
        """What `act` reads, by the names and in the shapes that were recorded."""
        self.joints: dict[str, list[str]] = {}
        """The names of the joints of the action and of each vector, in the recorded order, where there are names."""
        recording, *_ = self._robot.recordings or ({},)
        for key in [*observed_keys(self.config), ACTION]:
            feature, origin = self.config.features[key], recording.get(key)
            if key != ACTION:
                columns = origin.columns if origin and all(origin.columns.values()) else {key: None}
                self.features |= {
                    name: Feature(feature.type, shape or feature.shape) for name, shape in columns.items()
                }
            if origin and origin.joints:
                self.joints[key] = [
                    origin.joints[place] for place in origin.places or range(len(origin.joints))
                ]
        self.reset()

    @property
    def parts(self) -> tuple[Predictor, Robot]:
        """For the server and the asynchronous agent, which keep the state of their episodes themselves."""
        return self._predictor, self._robot

    def reset(self, seed: int = 0) -> None:
        """Forget the last episode. `seed` decides the policy's noise in the next."""
        self._seed, self._step = seed, 0
        self._translator: Translator | None = None
        self._history: deque[Observation] = deque(maxlen=history_depth(self.config))
        self._queue: deque[np.ndarray] = deque()
        self._executor = Executor(self.config)

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """The next action, from vectors in the robot's units, uint8 (H, W, C) images and a VLA's "task"."""
        if not isinstance(observation, Mapping):
            raise UserError(
                f"act takes a dict with {', '.join(self.features)}, not {type(observation).__name__}."
            )
        translator = self._translator or Translator(self.config, self._robot, observation)
        translator.check(observation, self.features)
        # Copies, because cameras and robots reuse their buffers.
        frame = {name: np.asarray(observation[name]).copy() for name in translator.names}
        self._translator = translator
        self._history.extend([frame] * (1 if self._history else history_depth(self.config)))
        if not self._queue:
            # Translated only now, since most frames are never read.
            history = [translator.observation(each) for each in self._history]
            situation = Situation(history, observation.get(TASK, ""), self._seed, self._step)
            with self._predictor.evaluating():
                (chunk,) = self._predictor.chunks([situation])
            self._queue.extend(translator.actions(self._executor.take(chunk)))
        self._step += 1
        return self._queue.popleft()
