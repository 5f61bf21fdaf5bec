"""One loaded policy, answering any number of clients on a thread of its own."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any

import numpy as np

from paceline.errors import PacelineError, UserError
from paceline.features import TASK, Observation
from paceline.inference.agent import Agent, Executor, acts_frame_by_frame, history_depth
from paceline.inference.chunks import Description, LeftOver, Request
from paceline.inference.interface import Situation
from paceline.inference.translation import Translator

MAX_TASK_CHARS = 4096
MAX_IMAGE_SIDE = 4096


class Host:
    """It is always the same thread, since cuDNN's choices and OpenMP's pool belong to one."""

    def __init__(self, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise UserError(f"This takes what paceline.load_policy returns, not {type(agent).__name__}.")
        self.predictor, self.robot = agent.parts
        self.config, self.features = agent.config, agent.features
        self.worker = ThreadPoolExecutor(1, "policy")
        self._episode_in_model = Lock()
        config, in_model = self.config, self.config.capabilities.keeps_episode_state
        frame_by_frame = acts_frame_by_frame(config)
        self.description = Description(
            policy=config.display_name,
            fps=agent.fps,
            features=agent.features,
            joints=agent.joints,
            aliases=self._aliases(),
            action_dim=config.action_dim,
            n_action_steps=1 if frame_by_frame else config.n_action_steps,
            history=1 if in_model else history_depth(config),
            frame_by_frame=frame_by_frame,
            real_time_chunking=config.real_time_chunking() is not None,
            reads_task=config.reads_task,
            tasks=list(self.robot.tasks),
        )

    def session(self) -> "Session":
        is_exclusive = self.config.capabilities.keeps_episode_state
        if is_exclusive and not self._episode_in_model.acquire(blocking=False):
            raise UserError(
                "The policy keeps an episode's state in its model, and another client has it. "
                "Start a server for each robot."
            )
        return Session(self, self._episode_in_model if is_exclusive else None)

    def warm_up(self) -> int:
        """Do what only a first prediction does, and return the length of a chunk."""
        about, session = self.description, self.session()
        request = Request([about.blank_frame()] * about.history, next(iter(about.tasks), ""))
        try:
            return len(self.worker.submit(session.predict, request).result())
        finally:
            session.close()

    def _aliases(self) -> dict[str, str]:
        """The policy's own names, and those that its run mapped to them, where one column makes the feature."""
        reading = Translator(self.config, self.robot, self.features).origins
        columns = {
            key: next(iter(origin.columns)) for key, origin in reading.items() if len(origin.columns) == 1
        }
        renamed = {old: columns[new] for old, new in self.robot.rename_map.items() if new in columns}
        return {old: new for old, new in (columns | renamed).items() if old not in self.features}


class Session:
    """One client. A request that is refused leaves it as it was."""

    def __init__(self, host: Host, lock: "Lock | None") -> None:
        self.description, self._host, self._lock = host.description, host, lock
        self._executor = Executor(host.config)
        self._names: frozenset[str] | None = None
        self._is_closed = False

    def submit(self, request: Request) -> "Future[np.ndarray]":
        if self._is_closed:
            raise PacelineError("This agent has been closed. Make a new one.")
        return self._host.worker.submit(self._chunk, request)

    def close(self) -> None:
        if not self._is_closed and self._lock:
            self._lock.release()
        self._is_closed = True

    def predict(self, request: Request) -> np.ndarray:
        """In the policy's order of joints. Only on the host's thread."""
        history = [self._observation(frame, request.task) for frame in request.frames]
        left_over = request.left_over and self._in_policy_order(request.left_over)
        situation = Situation(history, request.task or "", request.seed, request.step, left_over)
        with self._host.predictor.evaluating():
            return self._host.predictor.chunks([situation])[0]

    def _chunk(self, request: Request) -> np.ndarray:
        chunk = self.predict(request)
        if not np.isfinite(chunk).all():
            raise UserError("The policy's actions aren't finite. Check the observation's units.")
        if self.description.frame_by_frame:
            self._executor = self._executor if request.step else Executor(self._host.config)
            chunk = self._executor.take(chunk)
        return self._translator.actions(chunk)

    def _observation(self, frame: Mapping[str, Any], task: object) -> Observation:
        host = self._host
        if task is not None and (not isinstance(task, str) or len(task) > MAX_TASK_CHARS):
            raise UserError(f"The instruction must be text of at most {MAX_TASK_CHARS} characters.")
        if self._names != (names := frozenset(frame)):
            self._translator, self._names = Translator(host.config, host.robot, names), names
        for name in self._translator.names:
            if frame[name].dtype.kind not in "biuf" or not frame[name].size:
                raise UserError(f"{name} must be an array of numbers.")
            if frame[name].ndim == 3 and max(frame[name].shape) > MAX_IMAGE_SIDE:
                raise UserError(
                    f"{name} is {frame[name].shape}. The limit is {MAX_IMAGE_SIDE} pixels a side."
                )
        self._translator.check(frame if task is None else {**frame, TASK: task}, host.features)
        return self._translator.observation(frame)

    def _in_policy_order(self, left_over: LeftOver) -> LeftOver:
        actions, order = left_over.actions, self._translator.action.order
        if not self.description.real_time_chunking:
            raise UserError("This policy has no real-time chunking, so send no left-over actions.")
        if actions.shape[1:] != (self.description.action_dim,) or not actions.size:
            raise UserError(f"The left-over actions must be (T, {self.description.action_dim}).")
        return left_over if order is None else left_over._replace(actions=actions[:, list(order)])
