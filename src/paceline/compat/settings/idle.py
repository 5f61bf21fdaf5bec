"""Flags that another setting would leave without effect. Each is made to win, refused, or said to be idle.

Only what the user asks for now is judged: a checkpoint or a saved config has a value for every setting.
"""

import dataclasses
import json
import logging
import operator
import shlex
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from paceline.config.dotted import Dotted
from paceline.config.evaluation import EvalRunConfig
from paceline.config.schema import Setting, settings
from paceline.config.text import is_null
from paceline.config.train import TrainConfig
from paceline.errors import UserError

logger = logging.getLogger(__name__)


class Needs(NamedTuple):
    """`flags`, which are patterns, act only while `acts` holds for the value of the setting `switch`."""

    flags: str
    switch: str
    remedy: str
    acts: Callable[[Any], bool] = bool
    refuse: Literal["always", "never", "if overlooked"] = "if overlooked"
    """A sweep turns a switch off and keeps its details, so whoever names the switch is only reminded.
    Never refused are flags without which the same policy is trained."""


def _on(flags: str, switch: str, refuse: Any = "if overlooked") -> Needs:
    return Needs(flags, switch, f"Add --{switch}=true", bool, refuse)


def _unless(flags: str, switch: str, *values: Any) -> Needs:
    return Needs(flags, switch, f"Choose another --{switch}", lambda value: value not in values)


def _only_for(flags: str, switch: str, kind: str) -> Needs:
    return Needs(flags, switch, f"Use --{switch}={kind}", lambda value: value in (None, kind))


def _is_unset(value: Any) -> bool:
    return value is None


_PRESET = "policy.optimizer_* policy.scheduler_*"
_WARMUP = "policy.scheduler_warmup_steps scheduler.num_warmup_steps"
_UPLOAD = "policy.repo_id policy.private policy.tags policy.license"
_FIRST_WEIGHTS = "The checkpoint has those weights. Start a new policy"
_WHOLE_VLM = "Add --policy.train_expert_only=false"
_TRAINED_PARTS = "policy.train_expert_only policy.freeze_vision_encoder policy.train_state_proj"

NEEDS = (
    Needs(_PRESET, "use_policy_training_preset", "Use --optimizer.* and --scheduler.*", refuse="always"),
    _unless("policy.optimizer_betas policy.optimizer_eps", "optimizer.type", "sgd"),
    Needs("optimizer.dampening", "optimizer.momentum", "Add --optimizer.momentum"),
    _unless("policy.scheduler_warmup_steps", "scheduler.type", "constant"),
    _unless(_WARMUP, "scheduler.name", "constant"),
    _unless(_WARMUP, "policy.scheduler_name", "constant"),
    _only_for("policy.scheduler_decay_*", "scheduler.type", "cosine_decay_with_warmup"),
    _only_for("policy.scheduler_name", "scheduler.type", "diffuser"),
    _unless("scheduler.num_cycles", "scheduler.decay_type", "linear", "1-sqrt"),
    Needs("ema.inv_gamma ema.power ema.m??_decay", "ema.decay", "Drop --ema.decay", _is_unset, "always"),
    _only_for("accelerator.grad_scaler.*", "accelerator.mixed_precision", "fp16"),
    _on("dataset.image_transforms.*", "dataset.image_transforms.enable"),
    _on("policy.kl_weight policy.latent_dim policy.n_vae_encoder_layers", "policy.use_vae"),
    _unless("policy.beta_start policy.beta_end", "policy.beta_schedule", "squaredcos_cap_v2"),
    _on("policy.clip_sample_range", "policy.clip_sample"),
    _unless("policy.self_attn_every_n_layers", "policy.attention_mode", "self_attn"),
    _on("policy.relative_exclude_joints", "policy.use_relative_actions"),
    Needs(_TRAINED_PARTS, "peft.r", "Use --peft.full_training_modules", operator.not_, "never"),
    Needs("policy.freeze_vision_encoder", "policy.train_expert_only", _WHOLE_VLM, operator.not_),
    Needs("policy.pretrained_revision", "policy.pretrained_path", "Add --policy.path", refuse="always"),
    Needs("policy.pretrained_backbone_weights", "policy.pretrained_path", _FIRST_WEIGHTS, operator.not_),
    Needs("policy.load_vlm_weights", "policy.pretrained_path", _FIRST_WEIGHTS, operator.not_, "never"),
    _unless("dataset.use_imagenet_stats", "finetune.stats", "checkpoint"),
    _on("policy.compile_mode", "policy.compile_model", "never"),
    _on("accelerator.compile.*", "accelerator.compile.enable", "never")._replace(
        acts=lambda on: on is not False
    ),
    _on(_UPLOAD, "policy.push_to_hub", "never"),
    _on("ema.*", "ema.enable", "never"),
    _on("profiler.wait profiler.warmup profiler.active", "profiler.enable", "never"),
    _on("wandb.*", "wandb.enable", "never"),
    _on("trackio.*", "trackio.enable", "never"),
    Needs(
        "trackio.private trackio.space_id",
        "trackio.push_to_hub",
        "Allow uploads",
        lambda on: on is not False,
        "never",
    ),
    _on("keep_last save_minutes", "save_checkpoint", "never"),
    Needs("eval.* env_eval_freq", "env.type", "Add --env.type", refuse="never"),
    Needs("eval.*", "env_eval_freq", "Raise --env_eval_freq", refuse="never"),
    Needs("prefetch_factor", "num_workers", "Raise --num_workers", refuse="never"),
    Needs("dataset.cache_dir", "dataset.cache_gb", "Raise --dataset.cache_gb", refuse="never"),
)

_ASKS_FOR_NOTHING = {
    "env_eval_freq": 0,
    "optimizer.dampening": 0,
    "policy.freeze_vision_encoder": True,
    "trackio.push_to_hub": False,
}
_MASKED = ("policy.empty_cameras", "policy.prefix_length")
_FOR_TRAINING = f"""
    {_PRESET} {_UPLOAD} {_TRAINED_PARTS} policy.push_to_hub policy.compile_* policy.gradient_checkpointing
    policy.dropout policy.kl_weight policy.drop_n_last_frames policy.crop_is_random policy.time_sampling_*
    policy.do_mask_loss_for_padding policy.pretrained_backbone_weights policy.load_vlm_weights
"""


class Overruled(NamedTuple):
    """The setting `by`, where it has a value, decides what `flag` would."""

    flag: str
    by: str
    agree: Callable[[Any, Any], bool] = operator.eq
    refuse: bool = True
    """False for the precision, whose sources have a documented order, and of which the banner names the winner."""


def _switches(flag: str, by: str, *values: Any) -> Overruled:
    return Overruled(flag, by, lambda on, other: not on or other in values)


_MIXED = {"bfloat16": "bf16", "float16": "fp16"}
OVERRULED = (
    *(
        Overruled(f"policy.optimizer_{name}", f"optimizer.{name}")
        for name in ("lr", "weight_decay", "betas", "eps", "grad_clip_norm")
    ),
    Overruled("policy.optimizer_lr", "scheduler.peak_lr"),
    Overruled("policy.optimizer_lr_backbone", "optimizer.lr_by_name.backbone.*"),
    Overruled("policy.optimizer_lr_backbone", "optimizer.lr_by_name.backbone"),
    Overruled("policy.scheduler_name", "scheduler.name"),
    Overruled("policy.scheduler_warmup_steps", "scheduler.num_warmup_steps"),
    Overruled("policy.scheduler_decay_steps", "scheduler.num_decay_steps"),
    Overruled("policy.scheduler_decay_lr", "scheduler.decay_lr"),
    Overruled("policy.compile_mode", "accelerator.compile.mode"),
    _switches("policy.compile_model", "accelerator.compile.enable", True),
    _switches("policy.gradient_checkpointing", "accelerator.activation_checkpointing.mode", "full"),
    _switches("policy.use_amp", "accelerator.mixed_precision", "bf16", "fp16")._replace(refuse=False),
    Overruled(
        "policy.dtype",
        "accelerator.mixed_precision",
        lambda own, other: _MIXED.get(own, other) == other,
        refuse=False,
    ),
    _switches("save_freq", "save_epochs"),
    _switches("eval_steps", "eval_epochs"),
)

# No tensor's shape betrays these, yet with another value the same weights compute something else.
_MEANING_OF_WEIGHTS = """
    policy.n_heads policy.feedforward_activation policy.replace_final_stride_with_dilation policy.n_groups
    policy.prediction_type policy.beta_* policy.num_train_timesteps policy.resize_shape policy.crop_shape
    policy.crop_ratio policy.m??_period policy.attention_mode policy.self_attn_every_n_layers
    policy.add_image_special_tokens policy.centre_images
"""
_ABSENT: Any = object()


def settle_idle(
    config: TrainConfig | EvalRunConfig, known: Mapping[str, Setting], typed: Dotted, written: Collection[str]
) -> None:
    """`typed` is the command line, and `written` names the settings in a file that a person wrote."""
    rank = dict.fromkeys(written, 1) | dict.fromkeys(typed, 2)
    given = [name for name in rank if name in known and _value(config, name) is not None]
    # A file is often a copy of one that spells out every default.
    asked = [name for name in given if name in typed or _is_changed(config, name, known[name])]
    # A run that is under way goes on as it began, or a requeued job would stop for good.
    goes_on = _resumes_unchanged(config)
    faults = [fault for name in asked for fault in _overruled(config, name, rank)]
    for name in asked:
        if fault := _switched_off(config, name, known[name], rank):
            faults.append(fault)
    paths = {typed.get(name) for name in ("policy.path", "policy.pretrained_path")}
    if sum(not is_null(path) for path in paths) > 1:
        faults.append(
            "--policy.path and --policy.pretrained_path both name the first weights. Leave one out."
        )
    if "policy.pretrained_path" in asked and "policy.path" not in rank and not goes_on:
        faults += _reinterpreted(config, known, rank)
    if faults and not goes_on:
        raise UserError("\n".join(faults))
    for fault in faults:
        logger.warning(fault)


def settle_assigned(config: TrainConfig) -> None:
    """The same for a config that Python code has built, which counts as a file that spells out every setting."""
    known, policy = settings(TrainConfig), config.policy
    if policy.pretrained_path is None and policy.builtin:
        known |= settings(type(policy), "policy.")
    else:  # what came from a checkpoint can't be told from what was asked for
        known = {name: setting for name, setting in known.items() if not name.startswith("policy.")}
    settle_idle(config, known, {}, known)


def _overruled(config: Any, name: str, rank: Mapping[str, int]) -> list[str]:
    """As everywhere, a flag overrides a file. Two that stand side by side must agree."""
    faults = []
    for rule in OVERRULED:
        if rule.flag != name or (other := _value(config, rule.by)) in (None, _ABSENT):
            continue
        section, _, field = rule.by.partition(".lr_by_name.")
        setting = f"{section}.lr_by_name" if field else rule.by
        if rule.agree(_value(config, name), other) or rank[name] < rank.get(setting, 0):
            continue
        if rank[name] == rank.get(setting) and not rule.refuse:
            logger.info("--%s has no effect with %s.", name, _flag(config, setting))
        elif rank[name] == rank.get(setting):
            faults.append(
                f"{_flag(config, name)} contradicts {_flag(config, setting)}. Leave one of them out."
            )
        elif field:
            del config.optimizer.lr_by_name[field]
        else:
            section, _, field = setting.rpartition(".")
            setattr(_value(config, section) if section else config, field, None)
    return faults


def _switched_off(config: Any, name: str, setting: Setting, rank: Mapping[str, int]) -> str | None:
    """Why `name` is to be refused. If it is idle and does no harm, that is said here."""
    asks_for_something = _is_changed(config, name, setting)
    if (
        name in _MASKED
        and _value(config, "policy.add_image_special_tokens") is not True
        and asks_for_something
    ):
        logger.info("--%s has no effect on a result: it adds padding, which is masked.", name)
    if isinstance(config, EvalRunConfig) and _matches(name, _FOR_TRAINING) and config.policy.builtin:
        logger.info("--%s has no effect: it is for training.", name)
        return None
    for rule in NEEDS:
        if name == rule.switch or not _matches(name, rule.flags):
            continue
        if (switch := _value(config, rule.switch)) is _ABSENT or rule.acts(switch):
            continue
        cause = f"without --{rule.switch}" if switch is None else f"with {_flag(config, rule.switch)}"
        is_overlooked = rule.switch not in rank and asks_for_something
        if rule.refuse == "always" or (rule.refuse == "if overlooked" and is_overlooked):
            return f"--{name} has no effect {cause}. {rule.remedy}, or leave it out."
        if asks_for_something:
            logger.info("--%s has no effect %s.", name, cause)
            break
    return None


def _reinterpreted(config: Any, known: Collection[str], rank: Collection[str]) -> list[str]:
    """--policy.pretrained_path takes a checkpoint's weights, and leaves its settings behind."""
    from paceline.compat.pretrained import read_pretrained

    path = config.policy.pretrained_path
    try:
        saved = dataclasses.replace(
            config, policy=read_pretrained(path, config.policy.pretrained_revision).config
        )
    except UserError:  # loading the weights will say so
        return []
    names = [name for name in known if _matches(name, _MEANING_OF_WEIGHTS) and name not in rank]
    lost = [
        _flag(saved, name) for name in names if _value(saved, name) not in (_ABSENT, _value(config, name))
    ]
    if not lost:
        return []
    return [
        f"The weights in {path} were trained with {' '.join(lost)}, which --policy.pretrained_path doesn't "
        "bring along. Use --policy.path, or give these flags a value."
    ]


def _resumes_unchanged(config: TrainConfig | EvalRunConfig) -> bool:
    if not isinstance(config, TrainConfig) or config.allow_changes or config.output_dir is None:
        return False
    return any(Path(config.output_dir).expanduser().glob("checkpoints/[0-9]*"))


def _is_changed(config: Any, name: str, setting: Setting) -> bool:
    field, value = setting.field, _value(config, name)
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return value not in (default, _ASKS_FOR_NOTHING.get(name))


def _value(config: Any, name: str) -> Any:
    """None inside a section that is null, and _ABSENT for a setting that this command or policy lacks."""
    if config is None or isinstance(config, dict):
        return (config or {}).get(name)
    first, _, rest = name.partition(".")
    found = getattr(config, first, _ABSENT)
    return _value(found, rest) if rest and found is not _ABSENT else found


def _flag(config: Any, name: str) -> str:
    value = _value(config, name)
    return f"--{name}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
