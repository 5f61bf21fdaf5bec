"""Diffusion Policy: a window of actions is denoised, given the last few observations."""

import torch
from torch import Tensor, nn

from paceline.features import ACTION, Batch, pad_key
from paceline.policies.diffusion.config import DiffusionConfig
from paceline.policies.diffusion.noise import NoiseSchedule
from paceline.policies.diffusion.unet import UNet
from paceline.policies.diffusion.vision import ImageEncoder, resize_and_crop
from paceline.policies.extra_losses import ExtraLosses
from paceline.policies.interface import Draws, LossTerm, Policy, loss_sum
from paceline.policies.resnet.imagenet import load_imagenet
from paceline.policies.resnet.model import ResNet
from paceline.rng import Draw


class DiffusionPolicy(Policy):
    config: DiffusionConfig

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__()
        self.config = config
        encoded = config.cameras if config.use_separate_rgb_encoder_per_camera else config.cameras[:1]
        self.image_encoders = nn.ModuleList(ImageEncoder(config) for _ in encoded)
        self.schedule = NoiseSchedule(config)
        self.unet = UNet(config)
        self.extra_losses = ExtraLosses(sum(config.condition_widths().values()))

    def loss_terms(self) -> dict[str, LossTerm]:
        if self.config.do_mask_loss_for_padding:
            error = LossTerm(elements=self.config.action_dim, unpadded=ACTION)
        else:
            error = LossTerm(elements=self.config.horizon * self.config.action_dim)
        return {self.config.loss_type: error} | self.extra_losses.terms

    def loss_draws(self) -> dict[str, Draw]:
        config = self.config
        draws = {
            "noise": Draw("normal", (config.horizon, config.action_dim)),
            "level": Draw("integer", high=config.num_train_timesteps),
        }
        if config.cameras and config.crop and config.crop_is_random:
            draws["crop"] = Draw("uniform", (len(config.cameras), 2))
        return draws

    def forward(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        actions, noise, levels = batch[ACTION], draws["noise"], draws["level"]  # (B, T, A) twice, (B,)
        if self.config.training_noise_scale != 1:
            noise = self.config.training_noise_scale * noise
        observed = self._observe(batch, draws.get("crop") if self.training else None)
        noisy = self.schedule.add_noise(actions, noise, levels)
        prediction = self.unet(noisy, levels, observed)
        misses = prediction - (noise if self.config.prediction_type == "epsilon" else actions)
        errors = misses.abs() if self.config.loss_type == "l1" else misses.square()
        padding = batch[pad_key(ACTION)] if self.config.do_mask_loss_for_padding else None
        sums = {self.config.loss_type: loss_sum(errors, batch, padding)}
        if self.extra_losses.apply_now:
            frames = observed.unflatten(1, (self.config.n_obs_steps, -1))
            sums |= self.extra_losses(batch, self.schedule.estimate(noisy, prediction, levels), frames)
        return sums

    def predict_draws(self) -> dict[str, Draw]:
        return self.schedule.sample_draws((self.config.horizon, self.config.action_dim))

    def predict(self, batch: Batch, draws: Draws) -> Tensor:
        observed = self._observe(batch, None)
        window = self.schedule.sample(lambda actions, levels: self.unet(actions, levels, observed), draws)
        return window[:, self.config.n_obs_steps - 1 :]

    def _observe(self, batch: Batch, crops: Tensor | None) -> Tensor:
        """(B, D): for each observed frame in turn, the state, each camera's features and the environment."""
        seen = {**batch, **self._encode_cameras(batch, crops)}
        return torch.cat([seen[key] for key in self.config.condition_widths()], dim=2).flatten(1)

    def _encode_cameras(self, batch: Batch, crops: Tensor | None) -> dict[str, Tensor]:
        cameras = self.config.cameras
        images = [  # each (B × S, 3, H, W)
            resize_and_crop(self.config, batch[key], None if crops is None else crops[:, index]).flatten(0, 1)
            for index, key in enumerate(cameras)
        ]
        if len(self.image_encoders) < len(cameras):
            features = self.image_encoders[0](torch.cat(images)).chunk(len(cameras))
        else:
            features = [encoder(each) for encoder, each in zip(self.image_encoders, images, strict=True)]
        frames = (-1, self.config.n_obs_steps)
        return {key: each.unflatten(0, frames) for key, each in zip(cameras, features, strict=True)}

    def _backbones(self) -> list[ResNet]:
        return [module for module in self.modules() if isinstance(module, ResNet)]

    def units(self) -> list[nn.Module]:
        return [*(unit for backbone in self._backbones() for unit in backbone.units()), *self.unet.units()]

    def load_backbones(self) -> None:
        if self.config.pretrained_backbone_weights:
            for backbone in self._backbones():
                load_imagenet(backbone, self.config.pretrained_backbone_weights)
