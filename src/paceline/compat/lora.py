"""LoRA as LeRobot knows it: the layers that its flags name, and its folder for an adapter."""

import re
from collections.abc import Collection
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from paceline.compat.adapters import adapter_for
from paceline.compat.adapters.base import Weights
from paceline.compat.files import ADAPTER_PREFIX, ADAPTER_SETTINGS, ADAPTER_WEIGHTS, Base, write_json
from paceline.compat.pretrained import write_all_but_weights
from paceline.config.finetune import PeftConfig
from paceline.config.policy import PolicyConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.features import Stats
from paceline.policies.interface import Policy

DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"
"""How peft's names of an adapted layer's two factors end."""
_DEFAULT_TARGETS = (
    r".*\.(lm|gemma)_expert\..*\.[qv]_proj"
    r"|model\.(state_proj|action_(in|out)_proj|(action_)?time_mlp_(in|out))"
)


def choose_modules(policy: Policy, settings: PeftConfig) -> tuple[list[str], list[str]]:
    """Our names of the linear layers to adapt, and of the modules with weights that train whole."""
    owners = [name.removesuffix(".weight") for name in policy.state_dict() if name.endswith(".weight")]
    theirs = {name: _their_name(policy.config, name) for name in owners}
    whole = []
    for ending in settings.full_training_modules or ():
        found = [name for name in owners if f".{ending}." in f".{_as_spelt(theirs[name], ending)}."]
        whole += _some(found, ending, "full_training_modules", theirs.values())

    linear = {name: theirs[name] for name in owners if isinstance(policy.get_submodule(name), nn.Linear)}
    adapted = []
    for spelling, pattern in _patterns(settings.target_modules).items():
        found = [name for name in linear if pattern.fullmatch(_as_spelt(linear[name], spelling))]
        adapted += _some(found, spelling, "target_modules", linear.values())
    return [name for name in dict.fromkeys(adapted) if name not in whole], list(dict.fromkeys(whole))


def adapted_layers(weights: Weights) -> list[str]:
    return [name.removesuffix(DOWN) for name in weights if name.endswith(DOWN)]


def save_adapter(
    folder: Path, run: TrainConfig, base: Base, weights: Weights, trainable: Collection[str], stats: Stats
) -> None:
    """The factors among `weights`, and the other `trainable` ones whole."""
    config, settings = run.policy, run.peft
    assert settings is not None
    stored_name = adapter_for(config.type).stored_name
    whole = {stored_name(config, name): weights[name] for name in trainable if not name.endswith((DOWN, UP))}
    layers = {layer: _their_name(config, layer) for layer in adapted_layers(weights)}
    factors = {
        theirs + part.replace(".default", ""): weights[ours + part]
        for ours, theirs in layers.items()
        for part in (DOWN, UP)
    }
    write_all_but_weights(folder, config, stats, use_peft=True)
    save_file(
        {ADAPTER_PREFIX + name: weight for name, weight in (whole | factors).items()},
        folder / ADAPTER_WEIGHTS,
        metadata={"format": "pt"},
    )
    description = {
        "peft_type": "LORA",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "r": settings.r,
        "lora_alpha": settings.alpha,
        "target_modules": list(layers.values()),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}),
    }
    write_json(folder / ADAPTER_SETTINGS, description)


def _their_name(config: PolicyConfig, module: str) -> str:
    return adapter_for(config.type).stored_name(config, f"{module}.weight").removesuffix(".weight")


def _as_spelt(name: str, target: str) -> str:
    """Up to LeRobot 0.6.1, the names in pi0's tower had one more part."""
    return name.replace(".vision_tower.", ".vision_tower.vision_model.") if "vision_model" in target else name


def _patterns(targets: list[str] | str | None) -> dict[str, re.Pattern[str]]:
    if isinstance(targets, list) and targets:
        return {ending: re.compile(rf"(.*\.)?{re.escape(ending)}") for ending in targets}
    expression = targets if isinstance(targets, str) and targets else _DEFAULT_TARGETS
    try:
        return {expression: re.compile(".*" if expression == "all-linear" else expression)}
    except re.error as error:
        raise UserError(f"--peft.target_modules={targets} is no regular expression: {error}.") from error


def _some(found: list[str], spelling: str, flag: str, names: Collection[str]) -> list[str]:
    if not found:
        endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise UserError(
            f"{spelling!r} in --peft.{flag} matches no layer. Give a list of endings, such as "
            f"--peft.{flag}='[q_proj,v_proj]'. Those of this policy are: {endings}."
        )
    return found
