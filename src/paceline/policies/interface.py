"""What training and evaluation need of a policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from paceline.config.optimizer import OptimizerConfig
from paceline.config.policy import PolicyConfig
from paceline.features import SAMPLE_WEIGHT, Batch
from paceline.rng import Draw

Draws = Mapping[str, Tensor]

WANTED = "frozen.wanted"
"""In a batch: the key of a `FrozenStage` that `forward` is to return beside the loss."""


@dataclass(frozen=True)
class LossTerm:
    """How one of the sums that a policy returns enters the loss: weight × sum / count.

    The count covers the whole global batch, so that the loss doesn't depend on how that is split.
    """

    weight: float = 1.0
    elements: int = 1
    """Elements in the sum for each sample or, with `unpadded`, for each entry of that window."""
    unpadded: str | None = None
    """The feature whose padded entries the sum leaves out."""


def loss_sum(losses: Tensor, batch: Batch, padding: Tensor | None = None) -> Tensor:
    """The sum of (B, …) losses, or of (B, T, A) ones without those that the (B, T) `padding` flags.

    With sample weights, each sample's unpadded entries count as one, so that only its weight decides its say.
    """
    if padding is not None:
        losses = losses.masked_fill(padding[..., None], 0)
    if (weights := batch.get(SAMPLE_WEIGHT)) is None:
        return losses.sum()
    if padding is not None:
        weights = weights / (~padding).sum(dim=1).clamp(min=1)
    return (losses.flatten(1).sum(dim=1) * weights).sum()


@dataclass(frozen=True)
class FrozenStage:
    """An output that depends on nothing that trains, and can enter a batch in place of its images."""

    key: str
    description: str
    shape: tuple[int, ...]  # for one sample
    weights: list[nn.Parameter]
    settings: str
    """All that decides it but the weights, the prompt and the frame."""
    reads_prompt: bool = False


class Policy(nn.Module):
    """A single-device model that holds no rollout state, and draws no random numbers but dropout masks.

    Batches arrive on the device, after the config's `Processor`. No method may wait for the device.
    """

    config: PolicyConfig

    units_take_cast_weights: ClassVar[bool] = False
    """Whether FSDP may hand the units their weights in bf16 or fp16, which halves its traffic."""
    takes_adapters: ClassVar[bool] = False
    """Whether --peft may put LoRA adapters on its layers."""

    @property
    def unwrapped(self) -> nn.Module:
        """The model as its author knows it."""
        return self

    def loss_terms(self) -> dict[str, LossTerm]:
        return {"loss": LossTerm()}

    def loss_draws(self) -> dict[str, Draw]:
        """The random numbers that `forward` needs for each sample."""
        return {}

    def forward(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        """The fp32 sum over the batch of each loss term. Any other scalar is logged as a metric."""
        raise NotImplementedError

    def predict_draws(self) -> dict[str, Draw]:
        """The random numbers that `predict` needs for each sample."""
        return {}

    def predict(self, batch: Batch, draws: Draws) -> Tensor:
        """Normalized fp32 actions (B, T, A), from the present frame's on; T is at least n_action_steps."""
        raise NotImplementedError

    @property
    def predicts(self) -> bool:
        return type(self).predict is not Policy.predict

    def units(self) -> list[nn.Module]:
        """The blocks to shard, compile and recompute: disjoint modules that are called through `forward`.

        Action heads belong to none of them, which keeps their weights in fp32.
        """
        return []

    def skippable(self) -> list[nn.Module]:
        """Frozen modules that some batches don't run. FSDP leaves them whole, so that ranks may differ."""
        return []

    def unread_modules(self) -> list[nn.Module]:
        """Modules that are saved, but on which no loss depends. They never train."""
        return []

    def frozen_stages(self, prompt_length: int) -> list[FrozenStage] | None:
        """Those that can be cached for each frame, the greatest saving first. None if it never has any."""
        return None

    def check_fresh_start(self) -> None:
        """Refuse a start without a checkpoint. Asked of a `large` policy, before its weights are allocated."""

    def start_at(self, step: int, accumulation: int) -> None:
        """Runs before the first update of a new or resumed run."""

    def load_backbones(self) -> None:
        """Fetch and load the pretrained parts that a new run starts from. Not called for a checkpoint."""

    def group_settings(self, optimizer: OptimizerConfig) -> dict[str, tuple[float, float]]:
        """Peak rate and weight decay by parameter, where a preset of LeRobot's has groups."""
        return {}

    def after_step(self) -> None:
        """Runs without gradients after each update. Under FSDP the parameters are sharded DTensors."""
