"""The agent that computes the next chunk while the present one runs. With a server it imports no torch."""

import logging
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from paceline.errors import UserError
from paceline.features import TASK
from paceline.inference.chunks import ChunkSource, Pending, Request
from paceline.inference.plan import Plan, choose_join

if TYPE_CHECKING:
    from paceline.inference.agent import Agent

logger = logging.getLogger(__name__)

_SERVER_TIMEOUT_S = 10.0
_REMEMBERED_DELAYS = 4


class AsyncAgent:
    """Drives one robot as an `Agent` does, but `act` waits only for an episode's first chunk.

    `policy` is what `load_policy` returns, or the URL of a `paceline serve`. `join` is how a chunk follows the
    last: rtc, blend or switch; auto takes rtc where the policy has it, and wait computes nothing ahead. A chunk
    that takes longer than `timeout_s` is an error; by default that is 10 s for a server, and never here.
    `token` (by default $PACELINE_TOKEN) and the TLS files are for a server.
    """

    def __init__(
        self,
        policy: "Agent | str",
        *,
        join: str = "auto",
        timeout_s: float | None = None,
        token: str | None = None,
        ca_file: str | Path | None = None,
        cert_file: str | Path | None = None,
        key_file: str | Path | None = None,
    ) -> None:
        self._source: ChunkSource
        if timeout_s is not None and not timeout_s > 0:
            raise UserError(f"timeout_s={timeout_s} is out of range. Use more than 0.")
        if isinstance(policy, str):
            from paceline.inference.remote import RemoteSession

            timeout_s = timeout_s or _SERVER_TIMEOUT_S
            self._source = RemoteSession(policy, timeout_s, token, ca_file, cert_file, key_file)
        elif token or ca_file or cert_file or key_file:
            raise UserError("A token and TLS files are for a server. Give its URL, or leave them out.")
        else:
            from paceline.inference.host import Host

            self._source = Host(policy).session()
        self._timeout_s, self._about = timeout_s, (about := self._source.description)
        self.fps, self.features, self.joints = about.fps, about.features, about.joints
        # Cameras and robots reuse their buffers. A server's lone frame is packed at once, which copies it.
        self._as_array = np.asarray if isinstance(policy, str) and about.history == 1 else np.array
        self.stalls = 0
        """How often the actions have run out before the next chunk was there."""
        try:
            self.join = choose_join(
                join, real_time_chunking=about.real_time_chunking, frame_by_frame=about.frame_by_frame
            )
        except UserError:
            self._source.close()
            raise
        self._delays: deque[int] = deque(maxlen=_REMEMBERED_DELAYS)
        self._first_delay = 0
        self.reset()

    def reset(self, seed: int = 0) -> None:
        """Forget the last episode, and any chunk that is on its way. `seed` decides the noise in the next."""
        self._seed, self._step = seed, 0
        self._plan = Plan(self.join, self._about.n_action_steps)
        self._history: deque[dict[str, Any]] = deque(maxlen=self._about.history)
        self._pending: Pending | None = None

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """The next action. Any error drops those that were planned, since the robot may have stopped."""
        try:
            return self._act(observation)
        except BaseException:
            self.reset(self._seed)
            raise

    def close(self) -> None:
        self.reset()
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _act(self, observation: Mapping[str, Any]) -> np.ndarray:
        about = self._about
        if not isinstance(observation, Mapping):
            raise UserError(
                f"act takes a dict with {', '.join(self.features)}, not {type(observation).__name__}."
            )
        self._check_sensors(observation)
        if self._pending and (self._pending.is_over or not self._plan):
            self._receive(self._pending)
        asks = not (self._pending or self._plan.due_in)
        if asks or about.history > 1:
            self._history.extend([self._frame(observation)] * (1 if self._history else about.history))
        if asks:
            left_over = self._plan.left_over(max(self._delays, default=self._first_delay))
            request = Request(list(self._history), observation.get(TASK), self._seed, self._step, left_over)
            self._pending = Pending(self._source, request, self._timeout_s)
            if not self._plan:
                self._receive(self._pending)
        self._step += 1
        return self._plan.take(1)[0]

    def _check_sensors(self, observation: Mapping[str, Any]) -> None:
        """At every frame, as in `Agent`. The policy sees few of them, and its error would come steps later."""
        for name in observation.keys() & {*self.features, *self._about.aliases}:
            values = np.asarray(observation[name])
            if values.dtype.kind == "f" and values.ndim < 3 and not np.isfinite(values).all():
                raise UserError(f"{name} is {values}, which isn't finite. Check the sensor.")

    def _frame(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Unread cameras stay off the network."""
        names = [name for name in observation if name in self.features or name in self._about.aliases]
        is_whole = self.features.keys() <= {self._about.aliases.get(name, name) for name in names}
        return {name: self._as_array(observation[name]) for name in (names if is_whole else observation)}

    def _receive(self, pending: Pending) -> None:
        waits, late = not pending.is_over, self._step - pending.step
        self._plan.add(pending.result(), late)
        self._pending = None
        # Steps stand still while the agent waits, so then only the clock can tell the delay.
        delay = max(late, math.ceil(pending.seconds * self.fps)) if waits and self.fps else late
        if not self._step:
            self._first_delay = delay  # only a guess, since it may include a warm-up
            return
        self._delays.append(delay)
        if waits and self.join != "wait":
            self.stalls += 1
            if self.stalls == 1:
                logger.warning(
                    "The robot has had to wait, since a chunk took %.2f s. To hide a latency, a chunk must last "
                    "twice as long.",
                    pending.seconds,
                )
