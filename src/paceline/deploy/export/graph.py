"""All that lies between a raw observation and its actions, as one module that can be traced."""

import numpy as np
import torch
from torch import Tensor, nn

from paceline.deploy.export.resize import resize
from paceline.features import TASK, Feature, FeatureType
from paceline.inference.interface import Predictor
from paceline.inference.translation import Translator
from paceline.robot import Robot


class WholePolicy(nn.Module):
    """Its inputs have no batch axis. Those of a policy that reads several frames have one for these, oldest first."""

    def __init__(self, predictor: Predictor, robot: Robot, features: dict[str, Feature], task: str) -> None:
        super().__init__()
        self.policy, self.processor, self.config = (
            predictor.policy,
            predictor.processor,
            predictor.policy.config,
        )
        self.translator, self.image_size = Translator(self.config, robot, features), robot.image_size
        self.prompt = self.processor.on_host({TASK: [task]})
        self.frames = self.config.n_obs_steps
        self.inputs: dict[str, tuple[type, tuple[int, ...]]] = {}
        """The dtype and shape of each observation, by its recorded name."""
        frames = (self.frames,) if self.frames > 1 else ()
        for name in self.translator.names:
            shape, is_image = features[name].shape, features[name].type is FeatureType.VISUAL
            shape = (*shape[1:], shape[0]) if is_image else shape
            self.inputs[name] = np.uint8 if is_image else np.float32, (*frames, *shape)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        raw_batch = self.prompt | {key: self._feature(key, inputs) for key in self.translator.origins}
        draws = {name: inputs[name][None] for name in self.policy.predict_draws()}
        chunk = self.policy.predict(self.processor(raw_batch), draws)
        actions, places = self.processor.actions(chunk, raw_batch)[0], self.translator.action.places
        # What comes after them is never carried out, except as a part of the ensemble.
        actions = (
            actions[: self.config.n_action_steps] if self.config.ensembling_coefficient is None else actions
        )
        return actions if places is None else actions.index_select(1, torch.tensor(places))

    def _feature(self, key: str, inputs: dict[str, Tensor]) -> Tensor:
        origin = self.translator.origins[key]
        columns = [inputs[name] if self.frames > 1 else inputs[name][None] for name in origin.columns]
        if key in self.config.cameras:
            (frames,) = columns
            values = (resize(frames, self.image_size) if self.image_size else frames).permute(0, 3, 1, 2)
        else:
            values = torch.cat([column.flatten(1) for column in columns], dim=1)
            if origin.order is not None:
                values = values.index_select(1, torch.tensor(origin.order))
            values = values.reshape(self.frames, *self.config.input_features[key].shape)
        return values[None] if self.config.windows().offsets[key] else values
