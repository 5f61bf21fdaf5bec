"""pi0 and pi0.5: PaliGemma reads images and prompt, and a smaller Gemma attends to it in every layer."""

import logging
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.errors import UserError
from paceline.features import Batch
from paceline.policies.flow.blocks import BlockShape, Projection
from paceline.policies.flow.policy import PROMPT, FlowPolicy, mix_time
from paceline.policies.flow.siglip import Tower, TowerShape
from paceline.policies.pi0.config import PATCH, Pi0Config

logger = logging.getLogger(__name__)

_GEMMA_2B = BlockShape(width=2048, hidden=16_384, heads=8, kv_heads=1, head_dim=256, eps=1e-6, gemma=True)
_SIGLIP = TowerShape(width=1152, depth=27, heads=16, hidden=4304, patch=PATCH, image_size=224)

PALIGEMMAS = {
    # variant: tower, language model, layers, vocabulary
    "gemma_2b": (_SIGLIP, _GEMMA_2B, 18, 257_152),
    "dummy": (
        replace(_SIGLIP, width=32, depth=2, heads=2, hidden=64),
        replace(_GEMMA_2B, width=48, hidden=96, head_dim=8),
        3,
        1024,
    ),
}
EXPERTS = {
    "gemma_2b": _GEMMA_2B,
    "gemma_300m": replace(_GEMMA_2B, width=1024, hidden=4096),
    "dummy": replace(_GEMMA_2B, width=32, hidden=64, head_dim=8),
}


class PaliGemmaFlow(FlowPolicy):
    config: Pi0Config

    def __init__(self, config: Pi0Config, *, adaptive: bool) -> None:
        tower, vlm, depth, vocabulary = PALIGEMMAS[config.paligemma_variant]
        size = config.image_resolution[0]
        super().__init__(
            config,
            Tower(replace(tower, image_size=size)),
            Projection(tower.width, vlm.width),
            vocabulary,
            vlm,
            replace(EXPERTS[config.action_expert_variant], adaptive=adaptive),
            [False] * depth,
        )
        self.image_size, self.tokens_per_image = size, (size // PATCH) ** 2
        self.centres_images = config.centre_images
        self.euler_steps = config.num_inference_steps
        self.time_alpha = config.time_sampling_beta_alpha
        self.time_scale, self.time_offset = config.time_sampling_scale, config.time_sampling_offset

    def embed_prefix(self, image_tokens: Tensor, batch: Batch) -> Tensor:
        prompt = self.embed_tokens(batch[PROMPT]).float() * image_tokens.shape[-1] ** 0.5
        return torch.cat([image_tokens.flatten(1, 2), prompt], dim=1)

    def check_fresh_start(self) -> None:
        read = {*nn.ModuleList(self.vlm_modules()).parameters()}
        read -= {*nn.ModuleList(self.unread_modules()).parameters()}
        if frozen := [
            name for name, each in self.named_parameters() if each in read and not each.requires_grad
        ]:
            kind = self.config.type
            raise UserError(
                f"--policy.type={kind} starts from random weights, and {frozen[0]} is frozen, so it would stay "
                f"random. Start from trained ones, with --policy.path=lerobot/{kind}_base in place of "
                "--policy.type; or leave out --policy.freeze_vision_encoder, --policy.train_expert_only "
                "and --optimizer.freeze."
            )

    def load_backbones(self) -> None:
        self.check_fresh_start()
        logger.warning(
            "This %s learns to see and read from nothing, which takes far more data than a robot's dataset. "
            "To fine-tune, use --policy.path=lerobot/%s_base.",
            self.config.type,
            self.config.type,
        )


class Pi0(PaliGemmaFlow):
    """The state is the expert's first token, and the time is mixed into each action's."""

    def __init__(self, config: Pi0Config) -> None:
        super().__init__(config, adaptive=False)
        width = self.action_in_proj.out_features
        self.state_proj = nn.Linear(config.max_state_dim, width)
        self.action_time_mlp_in = nn.Linear(2 * width, width)
        self.action_time_mlp_out = nn.Linear(width, width)

    def embed_suffix(self, batch: Batch, actions: Tensor, time: Tensor) -> tuple[Tensor, Tensor, None]:
        actions = mix_time(actions, time, self.action_time_mlp_in, self.action_time_mlp_out)
        tokens = torch.cat([self.state_proj(self.padded_state(batch)), actions], dim=1)
        is_action = torch.arange(tokens.shape[1], device=tokens.device) > 0
        return tokens, is_action[:, None] | ~is_action, None  # the state doesn't see the actions


class Pi05(PaliGemmaFlow):
    """The state is a part of the prompt, and the time steers the expert's norms."""

    def __init__(self, config: Pi0Config) -> None:
        super().__init__(config, adaptive=True)
        width = self.action_in_proj.out_features
        self.time_mlp_in = nn.Linear(width, width)
        self.time_mlp_out = nn.Linear(width, width)

    def embed_suffix(self, batch: Batch, actions: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        everything = torch.ones(1, self.config.chunk_size, dtype=torch.bool, device=actions.device)
        return actions, everything, F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(time))))

    def prefix_length(self, prompt_length: int) -> None:
        """The prompt changes with the statistics of the state."""
