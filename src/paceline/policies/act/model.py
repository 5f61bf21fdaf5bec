"""ACT: a conditional VAE whose decoder, a transformer, turns one observation into a chunk of actions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.features import ACTION, ENV_STATE, STATE, Batch, pad_key
from paceline.policies.act import transformer
from paceline.policies.act.config import ACTConfig
from paceline.policies.extra_losses import ExtraLosses
from paceline.policies.interface import Draws, LossTerm, Policy, loss_sum
from paceline.policies.precision import Head
from paceline.policies.resnet.config import feature_map_size
from paceline.policies.resnet.imagenet import load_imagenet
from paceline.policies.resnet.model import FrozenBatchNorm, ResNet
from paceline.rng import Draw


def style_positions(config: ACTConfig) -> Tensor:
    """(N, D), for the style encoder's summary token, the state and the actions."""
    count = 1 + (STATE in config.input_features) + config.chunk_size
    return transformer.sinusoids(torch.arange(count), config.dim_model)


class StyleEncoder(nn.Module):
    """The VAE's encoder: state and demonstrated actions -> mean and log variance of the latent."""

    positions: Tensor

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        width, state = config.dim_model, config.input_features.get(STATE)
        self.summary = nn.Embedding(1, width)
        self.state_in = nn.Linear(state.shape[0], width) if state else None
        self.action_in = nn.Linear(config.action_dim, width)
        self.register_buffer("positions", style_positions(config), persistent=False)
        self.encoder = transformer.encoder(config, config.n_vae_encoder_layers, outputs=1)
        self.head = Head(width, 2 * config.latent_dim)

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        actions = batch[ACTION]  # (B, chunk_size, A)
        lead = [self.summary.weight.expand(len(actions), -1)]
        if self.state_in is not None:
            lead.append(self.state_in(batch[STATE]))
        tokens = torch.cat([torch.stack(lead, dim=1), self.action_in(actions)], dim=1)  # (B, N, D)
        visible = F.pad(~batch[pad_key(ACTION)], (len(lead), 0), value=True)
        summary = self.encoder(tokens, self.positions, visible)[:, 0]  # (B, D)
        return self.head(summary).chunk(2, dim=-1)  # each (B, latent_dim)


class ACT(Policy):
    config: ACTConfig
    image_positions: Tensor

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.config = config
        width, features = config.dim_model, config.input_features
        if config.use_vae:
            self.style = StyleEncoder(config)
        self.latent_in = nn.Linear(config.latent_dim, width)
        self.state_in = nn.Linear(features[STATE].shape[0], width) if STATE in features else None
        self.env_state_in = nn.Linear(features[ENV_STATE].shape[0], width) if ENV_STATE in features else None
        self.vector_positions = nn.Embedding(1 + len(config.vectors), width)
        if config.cameras:
            dilated = config.replace_final_stride_with_dilation
            self.backbone = ResNet(config.vision_backbone, FrozenBatchNorm, dilated=dilated)
            self.image_in = nn.Linear(self.backbone.channels, width)
            sizes = [feature_map_size(features[key].shape, dilated=dilated) for key in config.cameras]
            grids = [transformer.grid_sinusoids(*size, width) for size in sizes]
            self.register_buffer("image_positions", torch.cat(grids), persistent=False)
        self.encoder = transformer.encoder(config, config.n_encoder_layers)
        self.queries = nn.Embedding(config.chunk_size, width)
        self.decoder = transformer.decoder(config)
        self.action_head = Head(width, config.action_dim)
        self.extra_losses = ExtraLosses(width)
        for parameter in (*self.encoder.parameters(), *self.decoder.parameters()):
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)

    def loss_terms(self) -> dict[str, LossTerm]:
        terms = {"l1": LossTerm(elements=self.config.action_dim, unpadded=ACTION)}
        if self.config.use_vae:
            terms["kl"] = LossTerm(self.config.kl_weight)
        return terms | self.extra_losses.terms

    def loss_draws(self) -> dict[str, Draw]:
        return {"latent": Draw("normal", (self.config.latent_dim,))} if self.config.use_vae else {}

    def forward(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        """Outside training the latent is the prior's mean, as on the robot, and there is no KL term."""
        sums = {}
        if self.config.use_vae and self.training:
            mean, log_variance = self.style(batch)
            sums["kl"] = loss_sum(mean.square() + log_variance.exp() - log_variance - 1, batch) / 2
            latent = mean + (log_variance / 2).exp() * draws["latent"]
        else:
            latent = self._prior_mean(batch)
        memory, positions = self._encode(batch, latent)
        actions = self._decode(memory, positions)
        if self.extra_losses.apply_now:
            sums |= self.extra_losses(batch, actions, memory)
        errors = (actions - batch[ACTION]).abs()
        return {"l1": loss_sum(errors, batch, batch[pad_key(ACTION)]), **sums}

    def predict(self, batch: Batch, draws: Draws) -> Tensor:
        return self._decode(*self._encode(batch, self._prior_mean(batch)))

    def _prior_mean(self, batch: Batch) -> Tensor:
        observed = batch[(self.config.vectors or self.config.cameras)[0]]
        return observed.new_zeros(len(observed), self.config.latent_dim)

    def _encode(self, batch: Batch, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's tokens (B, N, D), and their positions (N, D)."""
        vectors = [self.latent_in(latent)]
        if self.state_in is not None:
            vectors.append(self.state_in(batch[STATE]))
        if self.env_state_in is not None:
            vectors.append(self.env_state_in(batch[ENV_STATE]))
        tokens, positions = torch.stack(vectors, dim=1), self.vector_positions.weight
        if self.config.cameras:
            tokens = torch.cat([tokens, self._image_tokens(batch)], dim=1)  # (B, N, D)
            positions = torch.cat([positions, self.image_positions])  # (N, D)
        return self.encoder(tokens.to(positions.dtype), positions, None), positions

    def _decode(self, memory: Tensor, positions: Tensor) -> Tensor:
        queries = self.queries.weight  # (chunk_size, D)
        blank = queries.new_zeros(len(memory), *queries.shape)
        return self.action_head(self.decoder(blank, queries, memory, positions))  # (B, chunk_size, A)

    def _image_tokens(self, batch: Batch) -> Tensor:
        """Each camera's (B, 3, H, W) -> (B, cells of all feature maps, D)"""
        images = [batch[key] for key in self.config.cameras]
        if len(images) > 1 and all(image.shape == images[0].shape for image in images):
            maps = self.backbone(torch.cat(images)).chunk(len(images))
        else:
            maps = [self.backbone(image) for image in images]
        return self.image_in(torch.cat([each.flatten(2).transpose(1, 2) for each in maps], dim=1))

    def units(self) -> list[nn.Module]:
        style = list(self.style.encoder.layers) if self.config.use_vae else []
        backbone = self.backbone.units() if self.config.cameras else []
        return [*style, *backbone, *self.encoder.layers, *self.decoder.layers]

    def load_backbones(self) -> None:
        if self.config.cameras and self.config.pretrained_backbone_weights:
            load_imagenet(self.backbone, self.config.pretrained_backbone_weights)
