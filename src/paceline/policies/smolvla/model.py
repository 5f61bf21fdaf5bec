"""SmolVLA: SmolVLM2's first layers read images, prompt and state, and a narrower expert attends to them."""

import logging
import re
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from paceline.errors import UserError
from paceline.features import ACTION, Batch, pad_key
from paceline.policies.flow.blocks import BlockShape, Projection
from paceline.policies.flow.policy import PROMPT, FlowPolicy, mix_time
from paceline.policies.flow.pretrained import read_sizes, weight_files
from paceline.policies.flow.siglip import Tower, TowerShape
from paceline.policies.smolvla.config import SmolVLAConfig

logger = logging.getLogger(__name__)

MARKERS = "image_markers"
"""(B, 3): the two tokens that stand before an image, and the one after it."""

VLM_NAMES = {
    r"tower\.(\w+_embedding\.)": r"model.vision_model.embeddings.\1",
    r"tower\.layers\.": "model.vision_model.encoder.layers.",
    r"tower\.": "model.vision_model.",
    r"projector\.": "model.connector.modality_projection.",
    r"embed_tokens\.": "model.text_model.embed_tokens.",
    r"layers\.(\d+)\.vlm\.": r"model.text_model.layers.\1.",
    r"vlm_norm\.": "model.text_model.norm.",
}
"""How our names begin -> how those of SmolVLM's published weights do. The first match applies."""


class Connector(nn.Module):
    """Makes one token of each square of patches."""

    def __init__(self, tower_width: int, width: int, side: int, scale: int) -> None:
        super().__init__()
        self.grid = (side // scale, scale, side // scale, scale)
        self.proj = Projection(tower_width * scale**2, width, bias=False)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, cameras, side², tower_width) -> (B, cameras, (side / scale)², width)"""
        squares = patches.unflatten(2, self.grid).transpose(3, 4)
        return self.proj(squares.flatten(4).flatten(2, 3))


class SmolVLA(FlowPolicy):
    config: SmolVLAConfig
    centres_images = False

    def __init__(self, config: SmolVLAConfig) -> None:
        source = read_sizes(config)
        if source.model_type != "smolvlm":
            raise UserError(
                f"--policy.vlm_model_name={config.vlm_model_name} is a {source.model_type}. Name a SmolVLM2."
            )
        tower, vlm = _tower_shape(source.vision_config), _vlm_shape(source.text_config)
        expert = _expert_shape(vlm, config.expert_width_multiplier)
        size, cell = config.resize_imgs_with_padding[0], tower.patch * source.scale_factor
        if size < cell or size % cell:
            raise UserError(
                f"--policy.resize_imgs_with_padding=[{size},{size}] isn't a whole number of image tokens. "
                f"Use a multiple of {cell}."
            )
        super().__init__(
            config,
            Tower(tower),
            Connector(tower.width, vlm.width, size // tower.patch, source.scale_factor),
            source.text_config.vocab_size,
            vlm,
            expert,
            _crossing_layers(config, source.text_config.num_hidden_layers),
        )
        self.image_size, self.tokens_per_image = size, (size // cell) ** 2
        self.euler_steps = config.num_steps
        self.state_proj = nn.Linear(config.max_state_dim, vlm.width).requires_grad_(config.train_state_proj)
        self.action_time_mlp_in = nn.Linear(2 * expert.width, expert.width)
        self.action_time_mlp_out = nn.Linear(expert.width, expert.width)
        self.layers.vlm_blocks[-1].requires_grad_(False)  # LeRobot trains none of it

    def embed_prefix(self, image_tokens: Tensor, batch: Batch) -> Tensor:
        scale = image_tokens.shape[-1] ** 0.5
        images = image_tokens * scale
        if not self.config.add_image_special_tokens:
            return torch.cat([images.flatten(1, 2), self.embed_tokens(batch[PROMPT]).float() * scale], dim=1)
        words = self.embed_tokens(torch.cat([batch[MARKERS], batch[PROMPT]], dim=1)).float()
        markers, prompt = words[:, :3], words[:, 3:] * scale
        framed = [part for image in images.unbind(1) for part in (markers[:, :2], image, markers[:, 2:])]
        # A placeholder camera's image is masked, but its markers are not.
        return torch.cat([*framed, *[markers] * self.config.empty_cameras, prompt], dim=1)

    def prefix_length(self, prompt_length: int) -> int:
        cameras = len(self.config.cameras)
        markers = 3 * (cameras + self.config.empty_cameras) if self.config.add_image_special_tokens else 0
        return cameras * self.tokens_per_image + markers + prompt_length

    def embed_context(self, batch: Batch) -> list[Tensor]:
        return [self.state_proj(self.padded_state(batch))]

    def embed_suffix(self, batch: Batch, actions: Tensor, time: Tensor) -> tuple[Tensor, Tensor, None]:
        length = self.config.chunk_size
        causal = torch.ones(length, length, dtype=torch.bool, device=actions.device).tril()
        return mix_time(actions, time, self.action_time_mlp_in, self.action_time_mlp_out), causal, None

    def needed_tokens(self, batch: Batch) -> Tensor:
        """Actions see only earlier ones, so those after the last real one reach nothing in the loss."""
        return (~batch[pad_key(ACTION)]).flip(1).cumsum(1).flip(1) > 0

    @torch.no_grad()
    def load_backbones(self) -> None:
        if not self.config.load_vlm_weights:
            trains = all(weight.requires_grad for weight in self.tower.parameters())
            logger.warning(
                "--policy.load_vlm_weights=false gives this SmolVLA a random vision-language model, whose tower %s.",
                "must learn to see" if trains else "is frozen, and so stays random",
            )
            return
        wanted = {theirs: weight for name, weight in self.named_parameters() if (theirs := vlm_name(name))}
        for path in weight_files(self.config.vlm_model_name):
            with safe_open(path, "pt") as file:
                for name in wanted.keys() & file.keys():
                    if tuple(file.get_slice(name).get_shape()) == wanted[name].shape:
                        wanted.pop(name).copy_(file.get_tensor(name))
        if wanted:
            raise UserError(
                f"The weights of {self.config.vlm_model_name} lack {len(wanted)} tensors of the shapes that "
                f"its config.json implies, such as {next(iter(wanted))}. Download it again, or name another."
            )


def vlm_name(name: str) -> str | None:
    """What SmolVLM's published weights call one of our tensors or modules, if it is a part of them."""
    for ours, theirs in VLM_NAMES.items():
        if match := re.match(ours, name):
            return match.expand(theirs) + name[match.end() :]
    return None


def _tower_shape(vision: Any) -> TowerShape:
    return TowerShape(
        width=vision.hidden_size,
        depth=vision.num_hidden_layers,
        heads=vision.num_attention_heads,
        hidden=vision.intermediate_size,
        patch=vision.patch_size,
        image_size=vision.image_size,
        eps=vision.layer_norm_eps,
    )


def _vlm_shape(text: Any) -> BlockShape:
    return BlockShape(
        width=text.hidden_size,
        hidden=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=text.head_dim,
        eps=text.rms_norm_eps,
        gemma=False,
    )


def _expert_shape(vlm: BlockShape, multiplier: float) -> BlockShape:
    width = int(vlm.width * multiplier)
    if width < 2 or width % 2:
        raise UserError(
            f"--policy.expert_width_multiplier={multiplier} gives the expert the width {width}. "
            f"Choose one that makes {vlm.width} an even number."
        )
    hidden = 4 * (2 * width // 3)
    return replace(vlm, width=width, hidden=hidden + -hidden % 256)


def _crossing_layers(config: SmolVLAConfig, available: int) -> list[bool]:
    depth = min(config.num_vlm_layers, available) if config.num_vlm_layers > 0 else available
    if config.num_expert_layers > 0 and config.num_expert_layers != depth:
        raise UserError(
            f"--policy.num_expert_layers={config.num_expert_layers} is not implemented: the expert has a "
            f"layer for each of the VLM's {depth}. Leave it out, and set --policy.num_vlm_layers instead."
        )
    period = config.self_attn_every_n_layers
    crossing = config.attention_mode == "cross_attn"
    return [crossing and (period <= 0 or index % period != 0) for index in range(depth)]
