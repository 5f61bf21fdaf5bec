"""From observations to actions: the state of a rollout, which a policy doesn't hold."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.config.policy import PolicyConfig
from paceline.device.cuda_graphs import Graphed, refuse_if_foreign
from paceline.envs.interface import Observation
from paceline.errors import UserError
from paceline.features import ACTION, TASK, Batch, Feature
from paceline.inference.translation import Translator, observed_keys
from paceline.policies.interface import Draws, Policy
from paceline.policies.processor import Processor
from paceline.rng import draw
from paceline.robot import Robot

logger = logging.getLogger(__name__)

Autocast = Callable[[], AbstractContextManager[Any]]


def history_depth(config: PolicyConfig) -> int:
    """How many frames, the present one included, reach back to the oldest that the policy reads."""
    offsets = config.windows().offsets
    return 1 - min(min(offsets[key] or (0,)) for key in observed_keys(config))


@dataclass(frozen=True)
class Situation:
    """All that decides a prediction."""

    history: Sequence[Observation]
    """The last `history_depth` frames, oldest first, under the policy's names."""
    prompt: str
    seed: int
    step: int


@dataclass(frozen=True)
class Predictor:
    """A policy with its processor, on one device. It takes raw batches and gives the robot's units."""

    policy: Policy
    processor: Processor
    device: torch.device
    autocast: Autocast = nullcontext
    graphs: bool = False
    """Replay each prediction as one CUDA graph. The policy's weights must then stay where they are."""

    def __post_init__(self) -> None:
        if self.graphs:
            refuse_if_foreign(self.policy.config.foreign)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode. Afterwards each module's mode and torch's generators are as they were."""
        modes = [(module, module.training) for module in self.policy.modules()]
        self.policy.eval()
        # The autotuner may pick other kernels on each rank, and they round differently.
        autotunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            # Not inference_mode: a tensor that the policy cached under it couldn't be used in training.
            with torch.no_grad(), torch.random.fork_rng(gpus):
                yield
        finally:
            torch.backends.cudnn.benchmark = autotunes
            for module, training in modes:
                module.training = training

    def to_device(self, batch: Mapping[str, Any]) -> Batch:
        return {
            key: item.to(self.device) if isinstance(item, Tensor) else item for key, item in batch.items()
        }

    def actions(self, raw_batch: Batch, draws: Draws) -> Tensor:
        """(B, T, A) on the device, from a batch that has been through `on_host` and `to_device`."""
        if not self.graphs:
            return _predict(self.policy, self.processor, self.autocast, raw_batch, self.to_device(draws))
        tensors = {key: value for key, value in raw_batch.items() if key != TASK}
        return self._graphed(tensors, dict(draws)).clone()

    @cached_property
    def _graphed(self) -> Graphed:
        # Not a method, which would keep the graph's memory until the next garbage collection.
        return Graphed(partial(_predict, self.policy, self.processor, self.autocast), self.device)

    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        """A chunk of actions (T, A) for each situation.

        Kernels round differently for each size of batch, and contacts magnify that until an episode ends
        otherwise. So the policy always gets `width` situations at a time, padded with repeats.
        """
        chunks: list[np.ndarray] = []
        for first in range(0, len(situations), width):
            group = list(situations[first : first + width])
            padded = group + group[:1] * (width - len(group))
            raw_batch = self.to_device(self.processor.on_host(self._batch(padded)))
            chunks.extend(self.actions(raw_batch, self._draws(padded))[: len(group)].cpu().numpy())
        return chunks

    def _batch(self, situations: Sequence[Situation]) -> Batch:
        config = self.policy.config
        windows = config.windows().offsets
        batch: Batch = {TASK: [situation.prompt for situation in situations]}
        for key in observed_keys(config):
            offsets = windows[key]
            frames = [[each.history[offset - 1][key] for offset in offsets or (0,)] for each in situations]
            values = torch.from_numpy(np.array(frames))
            values = values.movedim(-1, -3) if key in config.cameras else values.float()
            batch[key] = values if offsets else values[:, 0]
        return batch

    def _draws(self, situations: Sequence[Situation]) -> Draws:
        specs = self.policy.predict_draws()
        rows = [draw(specs, seed=each.seed, step=each.step, first=0, count=1) for each in situations]
        return {name: torch.cat([row[name] for row in rows]) for name in specs}


def _predict(
    policy: Policy, processor: Processor, autocast: Autocast, raw_batch: Batch, draws: Draws
) -> Tensor:
    batch = processor(raw_batch)
    with autocast():
        chunk = policy.predict(batch, draws)
    return processor.actions(chunk, raw_batch)


class Executor:
    """Turns the chunks of one episode into the actions to carry out before the next prediction."""

    def __init__(self, config: PolicyConfig) -> None:
        self._n_action_steps = config.n_action_steps
        self._coefficient: float | None = getattr(config, "temporal_ensemble_coeff", None)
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
        self._has_warned = False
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
        frame = self._frame(observation, translator)
        if translator.is_ambiguous and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "These names fit several of the datasets that the policy was trained on, whose joints or cameras "
                "are in different orders. The first's applies. Say which robot this is: load_policy(…, source=N)."
            )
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

    def _frame(self, observation: Mapping[str, Any], translator: Translator) -> Observation:
        needed = [
            *(self.features if translator.missing else translator.names),
            *[TASK] * self.config.reads_task,
        ]
        if missing := [name for name in needed if name not in observation] or translator.missing:
            raise UserError(f"The observation lacks {', '.join(missing)}. It has {', '.join(observation)}.")
        # Copies, because cameras and robots reuse their buffers.
        frame = {name: np.asarray(observation[name]).copy() for name in translator.names}
        for key, origin in translator.origins.items():
            if key in self.config.cameras:
                (name,) = origin.columns
                values, shape = frame[name], self.config.input_features[key].shape
                misfit = translator.misfit(key, {name: values.shape[2:] + values.shape[:2]})
                if misfit or values.dtype != np.uint8:
                    channels, *size = misfit[1] if misfit else (shape[0], *values.shape[:2])
                    raise UserError(
                        f"{name} is {values.dtype} {values.shape}. Pass uint8 {(*size, channels)}."
                    )
            elif misfit := translator.misfit(key, {name: frame[name].shape for name in origin.columns}):
                name, shape = misfit
                raise UserError(f"{name} has the shape {frame[name].shape}. The policy reads {shape}.")
            elif broken := [name for name in origin.columns if not np.isfinite(frame[name]).all()]:
                raise UserError(f"{broken[0]} is {frame[broken[0]]}, which isn't finite. Check the sensor.")
        return frame
