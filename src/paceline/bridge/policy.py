"""One of LeRobot's models, as a policy."""

import dataclasses
import math
import re
from typing import Any

import torch

from paceline.bridge.config import BridgedConfig, refusals
from paceline.config.optimizer import OptimizerConfig
from paceline.errors import UserError
from paceline.features import SAMPLE_WEIGHT, Batch
from paceline.policies.module import ModulePolicy

_TOWERS = re.compile("vision|visual|vlm|language|text_|llm|backbone|vae")


class BridgedPolicy(ModulePolicy):
    config: BridgedConfig

    def __init__(self, config: BridgedConfig) -> None:
        from lerobot.policies import get_policy_class

        with refusals(config.type):
            facts = {"dataset_meta": config.data_facts} if config.data_facts else {}
            super().__init__(get_policy_class(config.type)(config.theirs(), **facts), config)
        self._count_vqbet_passes(-math.inf)  # a copy for validation must stay in the phase of its weights

    def load_backbones(self) -> None:
        """The model has loaded what it loads. A weight that comes out otherwise under another seed is random."""
        config, frozen = self.config, self._frozen_towers()
        if base := self.module.config.pretrained_path:
            raise UserError(
                f"LeRobot starts {config.type} from {base}. Use --policy.path={base} in place of its type."
            )
        if not (config.reads_task and frozen):
            return
        with torch.random.fork_rng():
            torch.manual_seed(torch.initial_seed() + 1)
            twin = dict(BridgedPolicy(config).named_parameters())
        # Most of it, since a loaded embedding may have gained a few tokens.
        random = [name for name, each in frozen.items() if 2 * (each != twin[name]).sum() > each.numel()]
        if random:
            raise UserError(
                f"--policy.type={config.type} starts with random values in {random[0]}, which is frozen, so it "
                "would stay random. Start from trained weights, with --policy.path in place of --policy.type; "
                "or let it train."
            )

    def _frozen_towers(self) -> dict[str, torch.Tensor]:
        """But for language heads, which some models freeze because nothing reads them."""
        weights = ((name, each) for name, each in self.named_parameters() if not each.requires_grad)
        return {name: each for name, each in weights if _TOWERS.search(name) and "lm_head" not in name}

    def start_at(self, step: int, accumulation: int) -> None:
        """VQ-BeT ends its first phase by a count of forward passes that no checkpoint holds.

        Set from the step, it ends after n_vqvae_training_steps updates, whatever the resumes and accumulation.
        """
        length = getattr(self.config, "n_vqvae_training_steps", 0)
        self._count_vqbet_passes(length - (length - step) * accumulation)

    @property
    def predicts(self) -> bool:
        """It acts through `BridgedPredictor`, one frame at a time."""
        return False

    def after_step(self) -> None:
        self._optional("update")

    def group_settings(self, optimizer: OptimizerConfig) -> dict[str, tuple[float, float]]:
        """Read off the optimizer that LeRobot would build, at the run's rate and decay."""
        if not self.config.uses_groups:
            return {}
        preset = self.module.config.get_optimizer_preset()
        preset = dataclasses.replace(preset, lr=optimizer.lr, weight_decay=optimizer.weight_decay)
        theirs = preset.build(self.module.get_optim_params())
        settings: dict[int, tuple[float, float]] = {}
        for group in theirs.param_groups:
            if any(group.get(name) != theirs.defaults.get(name) for name in ("betas", "eps", "momentum")):
                raise UserError(
                    f"The groups of {self.config.type} differ in more than rate and decay, which Paceline's "
                    "optimizer can't do. Add --use_policy_training_preset=false."
                )
            settings |= {id(each): (group["lr"], group["weight_decay"]) for each in group["params"]}
        return {name: settings.get(id(each), (0.0, 0.0)) for name, each in self.named_parameters()}

    def _call(self, batch: Batch) -> Any:
        # LeRobot's loop calls train() before every step, which undoes an eval() inside forward.
        modes = [(module, module.training) for module in self.modules()]
        result = self._weighted(dict(batch)) if SAMPLE_WEIGHT in batch else self.module(dict(batch))
        for module, training in modes:
            module.training = training
        return result

    def _weighted(self, batch: Batch) -> Any:
        if "reduction" not in self._signature.parameters:
            raise UserError(
                f"LeRobot's {self.config.type} gives no loss for each sample, which --sample_weighting needs. "
                "Use --dataset.frame_weights."
            )
        weights = batch.pop(SAMPLE_WEIGHT)
        losses, metrics = self.module(batch, reduction="none")
        return (losses * weights).mean(), metrics

    def _count_vqbet_passes(self, passes: float) -> None:
        if self.config.type == "vqbet":
            self.module.vqbet.action_head.vqvae_model.optimized_steps = passes
