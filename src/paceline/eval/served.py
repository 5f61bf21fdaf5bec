"""A server's policy, in the shape of a loaded one. It takes raw observations, so nothing is translated here."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from paceline.config.capabilities import Capabilities
from paceline.config.evaluation import EvalAcceleratorConfig, EvalEmaConfig, EvalRunConfig
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import ACTION, Feature, FeatureType
from paceline.inference.chunks import Description, Pending, Request
from paceline.inference.interface import Situation
from paceline.inference.served import ServedConfig
from paceline.robot import Robot

REMOTE = "remote"


def _described(about: Description) -> PolicyConfig:
    class Described(PolicyConfig):
        type = REMOTE
        capabilities = Capabilities(batched_rollouts=False, keeps_episode_state=about.frame_by_frame)
        reads_task = about.reads_task
        resizes_images = True  # the server judges their sizes

        def real_time_chunking(self) -> Any:
            return about.real_time_chunking or None

    return Described(
        n_obs_steps=about.history,
        n_action_steps=about.n_action_steps,
        input_features=about.features,
        output_features={ACTION: Feature(FeatureType.ACTION, (about.action_dim,))},
    )


class ServedPredictor:
    """Of a `Predictor`, what rollouts use."""

    device = torch.device("cpu")

    def __init__(self, served: ServedConfig, config: EvalRunConfig) -> None:
        from paceline.inference.remote import RemoteSession  # a checkpoint needs no websockets

        if config.env is None:
            raise UserError("A server is scored in a simulator. Name one with --env.type.")
        if config.accelerator != EvalAcceleratorConfig() or config.ema != EvalEmaConfig() or not config.tf32:
            raise UserError("--accelerator.*, --ema.* and --tf32 have no effect on a server. Leave them out.")
        self.url = served.pretrained_path or ""
        self._timeout_s, files = served.timeout_s, (served.ca_file, served.cert_file, served.key_file)
        self._session = RemoteSession(self.url, served.timeout_s, None, *files)
        about = self._session.description
        self.policy = SimpleNamespace(config=_described(about))
        self.robot = Robot(fps=about.fps, rename_map=about.aliases, tasks=tuple(about.tasks))

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def with_graphs(self, graphs: bool) -> Self:
        return self

    def chunks(self, situations: Sequence[Situation], width: int = 1) -> list[np.ndarray]:
        requests = (
            Request(each.history, each.prompt, each.seed, each.step, each.left_over) for each in situations
        )
        return [Pending(self._session, request, self._timeout_s).result() for request in requests]

    def close(self) -> None:
        self._session.close()
