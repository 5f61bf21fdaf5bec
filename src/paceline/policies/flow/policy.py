"""Flow matching over a chunk of actions, given images, a prompt and the robot's state.

At time 1 the chunk is noise and at time 0 it is the demonstrated actions. The expert learns the velocity
along the straight line between the two, and a prediction follows it back by Euler's method.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.device.precision import widest_float
from paceline.features import ACTION, STATE, Batch, pad_key
from paceline.policies.extra_losses import ExtraLosses
from paceline.policies.flow.blocks import BlockShape, RMSNorm
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.rtc import LEFT_OVER_WEIGHTS
from paceline.policies.flow.siglip import Tower, letterbox
from paceline.policies.flow.two_streams import Memory, TwoStreams
from paceline.policies.interface import WANTED, Draws, FrozenStage, LossTerm, Policy, loss_sum
from paceline.policies.precision import without_autocast
from paceline.policies.scan import scan
from paceline.rng import Draw

PROMPT = "prompt"
PROMPT_MASK = "prompt_mask"

# The stages at which frozen weights' output can enter a batch in place of its images, the earliest first.
PATCHES = "frozen.patches"
IMAGE_TOKENS = "frozen.image_tokens"
PREFIX = "frozen.prefix"


class FlowPolicy(Policy):
    """A subclass says how images, prompt, state and time become tokens."""

    config: FlowConfig
    units_take_cast_weights = takes_adapters = True

    image_size: int
    centres_images: bool
    tokens_per_image: int
    euler_steps: int
    time_alpha, time_scale, time_offset = 1.5, 0.999, 0.001
    """Training draws the time as offset + scale × Beta(alpha, 1)."""

    def __init__(
        self,
        config: FlowConfig,
        tower: Tower,
        projector: nn.Module,
        vocabulary: int,
        vlm: BlockShape,
        expert: BlockShape,
        crosses: list[bool],
    ) -> None:
        super().__init__()
        self.config = config
        self.scan = scan
        self.tower = tower
        self.projector = projector
        self.embed_tokens = nn.Embedding(vocabulary, vlm.width, _weight=torch.empty(vocabulary, vlm.width))
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = TwoStreams(vlm, expert, crosses)
        self.vlm_norm = RMSNorm(vlm)
        self.expert_norm = RMSNorm(expert)
        self.action_in_proj = nn.Linear(config.max_action_dim, expert.width)
        self.action_out_proj = nn.Linear(expert.width, config.max_action_dim)
        self.extra_losses = ExtraLosses(expert.width)

        for module in self.unread_modules():
            module.requires_grad_(False)
        if config.freeze_vision_encoder:
            self.tower.requires_grad_(False)
        if config.train_expert_only:
            for module in self.vlm_modules():
                module.requires_grad_(False)

    def embed_prefix(self, image_tokens: Tensor, batch: Batch) -> Tensor:
        """Image tokens (B, cameras, N, width) and the prompt -> (B, S, width), with the prompt last."""
        raise NotImplementedError

    def embed_context(self, batch: Batch) -> list[Tensor]:
        """The tokens that the VLM runs after the prefix."""
        return []

    def embed_suffix(
        self, batch: Batch, actions: Tensor, time: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """From embedded actions (B, T, width) and times (B, width): the expert's tokens, with the actions
        last; which of them each one sees; and the condition of its norms."""
        raise NotImplementedError

    def needed_tokens(self, batch: Batch) -> Tensor | None:
        """(B, T): the expert's tokens on which the loss depends, unless that is always all of them."""
        return None

    def loss_terms(self) -> dict[str, LossTerm]:
        return {"loss": LossTerm(elements=self.config.action_dim, unpadded=ACTION)} | self.extra_losses.terms

    def loss_draws(self) -> dict[str, Draw]:
        return {**self.predict_draws(), "time": Draw("uniform")}

    def predict_draws(self) -> dict[str, Draw]:
        return {"noise": Draw("normal", (self.config.chunk_size, self.config.max_action_dim))}

    def forward(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        noise = draws["noise"]
        time = draws["time"] ** (1 / self.time_alpha) * self.time_scale + self.time_offset
        actions = _pad(batch[ACTION], self.config.max_action_dim)
        noisy = torch.lerp(actions, noise, time[:, None, None])

        stages = dict(batch)
        valid, memories, context = self._context(stages)
        needed = None if self.extra_losses.apply_now else self.needed_tokens(batch)
        memories, velocity, tokens = self._velocity(batch, noisy, time, valid, memories, context, needed)

        errors = (velocity - (noise - actions))[..., : self.config.action_dim].square()
        outputs = {"loss": loss_sum(errors, batch, batch[pad_key(ACTION)])}
        if self.extra_losses.apply_now:
            estimate = (noisy - time[:, None, None] * velocity)[..., : self.config.action_dim]
            outputs |= self.extra_losses(batch, estimate, tokens)
        if wanted := batch.get(WANTED):
            outputs[wanted] = _pack(memories, context[0].shape[1]) if wanted == PREFIX else stages[wanted]
        return outputs

    def predict(self, batch: Batch, draws: Draws) -> Tensor:
        valid, memories, context = self._context(dict(batch))
        memories, _ = self.layers.run(valid, memories, context)
        step = 1 / self.euler_steps
        times = [1 - index * step for index in range(self.euler_steps)]

        def velocity(chunk: Tensor, time: float) -> Tensor:
            return self._velocity(batch, chunk, chunk.new_ones(chunk.shape[0]) * time, valid, memories, [])[1]

        def guided(chunk: Tensor, time: float) -> Tensor:
            """As in LeRobot, the estimate's Jacobian is taken for the identity, so no gradient is needed."""
            plain, rtc = velocity(chunk, time), self.config.real_time_chunking()
            assert rtc is not None
            miss = _pad(batch[ACTION], self.config.max_action_dim) - (chunk - time * plain)
            return plain - rtc.gain(time) * batch[LEFT_OVER_WEIGHTS][..., None] * miss

        field = guided if LEFT_OVER_WEIGHTS in batch else velocity
        chunk = self.scan(lambda chunk, time: chunk - step * field(chunk, time), draws["noise"], times)
        return chunk[..., : self.config.action_dim]

    def _context(self, batch: Batch) -> tuple[Tensor, list[Memory] | None, list[Tensor]]:
        """The mask of the whole context, the memory of a part of it, and the tokens of the rest.

        Adds the stages that it computes to `batch`.
        """
        with without_autocast(batch[PROMPT].device):
            after = self.embed_context(batch)
        if PREFIX in batch:
            # Under FSDP each unit is a collective, which ranks that lack the prefix are about to join.
            self.embed_tokens(batch[PROMPT])
            memories = [(layer[:, 0], layer[:, 1]) for layer in batch[PREFIX].unbind(1)]
            context, length = after, memories[0][0].shape[1]
        else:
            prefix = self.embed_prefix(self._image_tokens(batch).float(), batch)
            memories, context, length = None, [prefix, *after], prefix.shape[1]
        mask = batch[PROMPT_MASK]
        return F.pad(mask, (length - mask.shape[1], len(after)), value=True), memories, context

    def _image_tokens(self, batch: Batch) -> Tensor:
        if IMAGE_TOKENS not in batch:
            if PATCHES not in batch:
                squares = [
                    letterbox(batch[key], self.image_size, centred=self.centres_images)
                    for key in self.config.cameras
                ]
                patches = self.tower(torch.stack(squares, dim=1).flatten(0, 1))
                batch[PATCHES] = patches.unflatten(0, (-1, len(squares)))  # (B, cameras, patches, width)
            batch[IMAGE_TOKENS] = self.projector(batch[PATCHES])
        return batch[IMAGE_TOKENS]

    def _velocity(
        self,
        batch: Batch,
        noisy: Tensor,
        time: Tensor,
        valid: Tensor,
        memories: list[Memory] | None,
        context: list[Tensor],
        needed: Tensor | None = None,
    ) -> tuple[list[Memory], Tensor, Tensor]:
        """The context's memory, the velocity, and the expert's tokens (B, T, width) that it is read from."""
        with without_autocast(noisy.device):
            actions = self.action_in_proj(noisy)
            suffix, sees, condition = self.embed_suffix(batch, actions, self._embed_time(time, actions))
        memories, output = self.layers.run(valid, memories, context, suffix, sees, condition, needed)
        assert output is not None
        with without_autocast(noisy.device):
            normed, _ = self.expert_norm(output[:, -self.config.chunk_size :], condition)
            return memories, self.action_out_proj(normed), normed

    def _embed_time(self, time: Tensor, like: Tensor) -> Tensor:
        """In float64 where the device has it, since the angles reach 1,500 radians."""
        shortest, longest = self.config.min_period, self.config.max_period
        spacing = torch.linspace(
            0, 1, like.shape[-1] // 2, dtype=widest_float(time.device), device=time.device
        )
        angles = time[:, None] * (2 * math.pi / (shortest * (longest / shortest) ** spacing))
        return torch.cat([angles.sin(), angles.cos()], dim=1).float()

    def padded_state(self, batch: Batch) -> Tensor:
        """(B, 1, max_state_dim)"""
        return _pad(batch[STATE], self.config.max_state_dim)[:, None]

    def units(self) -> list[nn.Module]:
        return [*self.tower.layers, self.embed_tokens, *self.layers]

    def skippable(self) -> list[nn.Module]:
        return [] if any(weight.requires_grad for weight in self.tower.parameters()) else [self.tower]

    def unread_modules(self) -> list[nn.Module]:
        """Nothing reads the VLM's output. These would make it, and are kept as a part of every checkpoint."""
        last = self.layers.vlm_blocks[-1]
        unread = [last.self_attn["q_proj"], last.self_attn["o_proj"], last.post_attention_layernorm, last.mlp]
        return [*unread, self.vlm_norm]

    def vlm_modules(self) -> list[nn.Module]:
        return [self.tower, self.projector, self.embed_tokens, *self.layers.vlm_blocks]

    def prefix_length(self, prompt_length: int) -> int | None:
        """The tokens in the prefix, if it is the same whenever a frame comes up."""
        return len(self.config.cameras) * self.tokens_per_image + prompt_length

    def frozen_stages(self, prompt_length: int) -> list[FrozenStage]:
        cameras, tower, vlm = len(self.config.cameras), self.tower.shape, self.layers.shape
        images = self.config.cameras, self.image_size, self.centres_images
        settings, modules = repr((images, tower, vlm, self.config.empty_cameras)), self.vlm_modules()

        def stage(key: str, description: str, shape: tuple[int, ...], parts: list[nn.Module]) -> FrozenStage:
            weights = list(nn.ModuleList(parts).parameters())
            return FrozenStage(key, description, shape, weights, settings, reads_prompt=key == PREFIX)

        tokens = (cameras, self.tokens_per_image, vlm.width)
        patches = (cameras, (self.image_size // tower.patch) ** 2, tower.width)
        stages = [
            stage(IMAGE_TOKENS, "frozen image tokens", tokens, modules[:2]),
            stage(PATCHES, "the frozen tower's output", patches, modules[:1]),
        ]
        if (length := self.prefix_length(prompt_length)) is not None:
            shape = (len(self.layers), 2, length, vlm.kv_heads, vlm.head_dim)
            stages.insert(0, stage(PREFIX, "the frozen prefix", shape, modules))
        return [each for each in stages if not any(weight.requires_grad for weight in each.weights)]


def mix_time(actions: Tensor, time: Tensor, first: nn.Module, second: nn.Module) -> Tensor:
    """Each embedded action (B, T, width) with its sample's embedded time (B, width), through two layers."""
    return second(F.silu(first(torch.cat([actions, time[:, None].expand_as(actions)], dim=-1))))


def _pack(memories: list[Memory], length: int) -> Tensor:
    """(B, layers, 2, length, kv_heads, head_dim)"""
    parts = [part.detach()[:, :length] for memory in memories for part in memory]
    return torch.stack(parts, dim=1).unflatten(1, (-1, 2))


def _pad(vectors: Tensor, size: int) -> Tensor:
    return F.pad(vectors, (0, size - vectors.shape[-1]))
