"""Fine-tuning through low-rank adapters.

peft replaces each chosen layer by one that holds the frozen `base_layer` and two trainable factors. Outside
of training, the policy is a plain one: it is evaluated and exported with the factors merged into the base.
"""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from paceline.compat.files import Base, is_adapter, read_base
from paceline.compat.lora import DOWN, UP, adapted_layers, choose_modules
from paceline.compat.pretrained import read_pretrained
from paceline.config.finetune import PeftConfig
from paceline.config.train import TrainConfig
from paceline.distributed.shards import whole
from paceline.errors import UserError
from paceline.policies.interface import Policy

ADAPTER = "pretrained_adapter"
_BASE = ".base_layer."


def add_adapters(policy: Policy, settings: PeftConfig) -> None:
    """Only the adapters and the settings' full_training_modules train, whatever the policy's settings say."""
    if not policy.takes_adapters:
        raise UserError(
            f"--peft is for smolvla, pi0 and pi05. To train a part of {policy.config.type}, "
            "use --optimizer.freeze."
        )
    try:
        import peft
    except ModuleNotFoundError as error:
        raise UserError("--peft needs peft. Install it: pip install 'paceline[peft]'") from error

    adapted, trained_whole = choose_modules(policy, settings)
    if not adapted:
        raise UserError("--peft.full_training_modules leaves no layer to adapt. Narrow it.")
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=settings.r, lora_alpha=settings.alpha, target_modules=adapted), policy
    )
    for name in trained_whole:
        policy.get_submodule(name).requires_grad_(True)
    for module in policy.unread_modules():
        module.requires_grad_(False)


class WithFreshAdapters(Mapping[str, Tensor]):
    """The weights for an adapted policy, from those of the plain one."""

    def __init__(self, plain: Mapping[str, Tensor], policy: Policy, settings: PeftConfig, seed: int) -> None:
        self._plain, self._settings, self._seed = plain, settings, seed
        self._shapes = {name: tensor.shape for name, tensor in policy.state_dict().items()}

    def __getitem__(self, name: str) -> Tensor:
        # Drawn here and not by peft, which has nothing to write to on the meta device.
        shape = self._shapes[name]
        if name.endswith(UP):
            return torch.zeros(shape)
        if not name.endswith(DOWN):
            return self._plain[name.replace(_BASE, ".")]
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
        if self._settings.init_type == "gaussian":
            return torch.randn(shape, generator=generator) / self._settings.r
        return (2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


@torch.no_grad()
def merged(weights: Mapping[str, Tensor], settings: PeftConfig | None) -> dict[str, Tensor]:
    """The weights of the plain policy that computes the same. A collective, if they are sharded."""
    plain = {name.replace(_BASE, "."): w for name, w in weights.items() if not name.endswith((DOWN, UP))}
    if settings is not None:
        for layer in adapted_layers(weights):
            base, down, up = (whole(weights[layer + part]) for part in (f"{_BASE}weight", DOWN, UP))
            plain[f"{layer}.weight"] = torch.addmm(base.float(), up, down, alpha=settings.alpha / settings.r)
    return plain


def unmerged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What merging loses, and a resume needs."""
    return {name: w for name, w in weights.items() if name.endswith((f"{_BASE}weight", DOWN, UP))}


def find_base(config: TrainConfig, resumed: Path | None) -> Base | None:
    """Exactly the weights that the run began with, though a run's `last` or a Hub branch may move on."""
    if config.peft is None or config.policy.pretrained_path is None:
        return None
    if resumed is not None:
        return read_base(resumed / ADAPTER) if (resumed / ADAPTER).exists() else None
    base = read_pretrained(config.policy.pretrained_path, config.policy.pretrained_revision)
    if is_adapter(base.folder):  # LeRobot can't put one adapter on another, so only merged weights are saved
        return None
    return (str(base.folder), None) if base.repo_id is None else (base.repo_id, base.folder.name)
