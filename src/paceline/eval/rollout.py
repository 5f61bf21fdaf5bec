"""Closed-loop episodes, several at a time. Each depends on its start alone."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from paceline.config.evaluation import EnvConfig, EvalConfig, LatencyConfig
from paceline.config.policy import PolicyConfig
from paceline.envs.interface import EpisodeStart, SimulatorSpec
from paceline.envs.player import Episode
from paceline.envs.pool import Call, Check, LocalPool, ProcessPool
from paceline.envs.registry import simulator_class
from paceline.eval.latency import executors
from paceline.features import Observation
from paceline.inference.agent import Executor, history_depth
from paceline.inference.interface import Predictor, Situation
from paceline.inference.translation import Translator

_MAX_PROCESSES = 16
_REPLAYED_AT_ONCE = 25  # steps, between which a stop request is heard


def policy_width(config: PolicyConfig, device: torch.device) -> int:
    """The size of every batch that the policy gets: about the least that keeps the device busy."""
    if not config.capabilities.batched_rollouts:
        return 1
    pixels = config.n_obs_steps * sum(
        math.prod(config.input_features[key].shape[1:]) for key in config.cameras
    )
    if device.type != "cpu" or not pixels:
        return 16
    return 1 if config.large or pixels > 2**16 else 8


@dataclass
class _Running:
    seed: int
    prompt: str
    history: list[Observation]
    executor: Executor
    step: int = 0


class _Waiting:
    """The episodes not yet begun. A slot keeps to its task while it can, since a scene takes long to build."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._by_task: dict[int, deque[Episode]] = {}
        for episode in episodes:
            self._by_task.setdefault(episode.start.task, deque()).append(episode)
        self._tasks: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._by_task)

    def take(self, slot: int) -> Episode:
        if self._tasks.get(slot) not in self._by_task:
            slots = Counter(self._tasks.values())
            self._tasks[slot] = max(self._by_task, key=lambda t: len(self._by_task[t]) / (slots[t] + 0.5))
        queue = self._by_task[self._tasks[slot]]
        if len(queue) == 1:
            del self._by_task[self._tasks[slot]]
        return queue.popleft()


class Simulators:
    """The simulators of one of `ranks` ranks, in up to `processes` processes."""

    def __init__(self, env: EnvConfig, settings: EvalConfig, processes: int = 1, ranks: int = 1) -> None:
        self._settings = settings
        in_process = simulator_class(env).in_process
        in_workers = not in_process if settings.use_async_envs is None else settings.use_async_envs
        most = min(processes, settings.batch_size or _MAX_PROCESSES) if in_workers else 1
        # No more than there are episodes. How many tasks there are is known only once a simulator is open.
        self._processes = min(most, math.ceil(settings.n_episodes / ranks))
        self._pool = ProcessPool(env, self._processes) if in_workers else LocalPool(env)
        try:
            calls = [Call(slot, "describe") for slot in range(self._processes)]
            self.spec: SimulatorSpec = self._pool.run(calls)[0]
            if isinstance(self._pool, ProcessPool):
                self._processes = min(most, math.ceil(len(self.spec.tasks) * settings.n_episodes / ranks))
                self._pool.grow(self._processes)
        except BaseException:
            self.close()
            raise

    def rehearse(self, translator: Translator, start: EpisodeStart, film: bool) -> None:
        """Refuse a simulator that can't start an episode."""
        self._pool.run([Call(0, "rehearse", (start, translator.names, film))])

    def play(
        self,
        predictor: Predictor,
        episodes: Sequence[Episode],
        translator: Translator,
        on_finish: Callable[[Episode], None] = lambda episode: None,
        check: Check = lambda: None,
        latency: LatencyConfig | None = None,
    ) -> list[Episode]:
        """The episodes, finished, in the order of their seeds. A slot takes the next once it's free."""
        config = predictor.policy.config
        width = policy_width(config, predictor.device)
        slots = range(min(self._settings.batch_size or max(width, self._processes), len(episodes)))
        waiting, finished = _Waiting(episodes), []
        running: dict[int, _Running] = {}
        observed = translator.names, history_depth(config)
        new_executor = executors(config, latency or LatencyConfig())

        def situation(run: _Running) -> Situation:
            history = [translator.observation(frame) for frame in run.history]
            return Situation(history, run.prompt, run.seed, run.step, run.executor.left_over)

        with predictor.evaluating():
            while waiting or running:
                starting = {slot: waiting.take(slot) for slot in slots if slot not in running and waiting}
                calls = [Call(slot, "start", (each, *observed)) for slot, each in starting.items()]
                for slot, (prompt, history) in zip(starting, self._pool.run(calls, check), strict=True):
                    running[slot] = _Running(starting[slot].start.seed, prompt, history, new_executor())
                chunks = predictor.chunks([situation(run) for run in running.values()], width)
                calls = [
                    Call(slot, "advance", (translator.actions(run.executor.take(chunk)),))
                    for (slot, run), chunk in zip(running.items(), chunks, strict=True)
                ]
                for call, result in zip(calls, self._pool.run(calls, check), strict=True):
                    if isinstance(result, Episode):
                        del running[call.slot]
                        finished.append(result)
                        on_finish(result)
                    else:
                        running[call.slot].history = result
                        running[call.slot].step += len(call.arguments[0])
        self._pool.run([Call(slot, "flush") for slot in slots], check)
        return sorted(finished, key=lambda episode: episode.start)

    def replay(self, episodes: Sequence[Episode], check: Check = lambda: None) -> list[Episode]:
        """Finished episodes played again by their actions, into their videos. That needs no policy."""
        replayed: list[Episode] = []
        for first in range(0, len(episodes), self._processes):
            running = dict(enumerate(episodes[first : first + self._processes]))
            fresh = [Episode(e.start, e.video, max_steps=len(e.actions)) for e in running.values()]
            self._pool.run([Call(slot, "start", (each, [], 1)) for slot, each in enumerate(fresh)], check)
            steps = slice(0, _REPLAYED_AT_ONCE)
            while running:
                calls = [Call(slot, "advance", (each.actions[steps],)) for slot, each in running.items()]
                for call, result in zip(calls, self._pool.run(calls, check), strict=True):
                    if isinstance(result, Episode):
                        del running[call.slot]
                        replayed.append(result)
                steps = slice(steps.stop, steps.stop + _REPLAYED_AT_ONCE)
            self._pool.run([Call(slot, "flush") for slot in range(len(fresh))], check)
        return replayed

    def close(self) -> None:
        self._pool.close()
