"""The fixes that change what a run of an earlier format computes. Its resume names them, and asks."""

import shlex
from dataclasses import replace

from paceline.checkpoint.state import SavedRun
from paceline.config.train import TrainConfig
from paceline.optim.presets import resolve_optimization
from paceline.policies.act.config import ACTConfig
from paceline.policies.pi0.config import Pi0Config
from paceline.policies.smolvla.config import SmolVLAConfig

_PI05_TARGETS = r".*\.gemma_expert\..*\.[qv]_proj|model\.action_(in|out)_proj"


def as_it_ran(saved: SavedRun, config: TrainConfig) -> tuple[TrainConfig, dict[str, str]]:
    """The saved `config` as the settings that give the same training today, and why each of those may differ."""
    if saved.format_version > 1:
        return config, {}
    policy, rate, causes = config.policy, config.optimizer.lr or 0.0, {}

    def note(name: str, value: str, cause: str) -> None:
        causes[name] = f"{cause}; to go on like that, add --{name}={shlex.quote(value)}"

    if isinstance(policy, ACTConfig) and resolve_optimization(config)[0] != config.optimizer:
        config = replace(config, policy=replace(policy, optimizer_lr_backbone=rate))
        note(
            "policy.optimizer_lr_backbone", repr(rate), "an earlier Paceline gave the backbone the main rate"
        )
    if isinstance(policy, SmolVLAConfig) and not policy.load_vlm_weights and policy.pretrained_path is None:
        cause = (
            "an earlier Paceline left the vision-language model random by default, so better start a new run"
        )
        note("policy.load_vlm_weights", "false", cause)
    if policy.type == "pi05" and config.peft is not None and not config.peft.target_modules:
        config = replace(config, peft=replace(config.peft, target_modules=_PI05_TARGETS))
        note("peft.target_modules", _PI05_TARGETS, "an earlier Paceline didn't adapt the time MLP by default")
    return config, causes


def corrections(config: TrainConfig) -> list[str]:
    """What these settings now compute otherwise than in format 1. No flag brings those faults back."""
    if isinstance(config.policy, Pi0Config):
        return ["actions past an episode's end are now left out of the loss, as in LeRobot"]
    return []
