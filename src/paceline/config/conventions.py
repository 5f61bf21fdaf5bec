"""What the name of a policy's flag says of it. LeRobot's policies and users' own follow the same names."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from paceline.config.fields.properties import Needs, Overruled, needs_on, needs_other, needs_type, switch_for
from paceline.config.fields.schema import Setting, declared, settings
from paceline.config.optimizer import WARMS_UP
from paceline.config.policy import PolicyConfig
from paceline.config.registry import POLICY_TYPES, config_class

_PRESET = Needs("use_policy_training_preset", "Use --optimizer.* and --scheduler.*", refuse="always")
_ADAM = needs_other("optimizer.type", "sgd")
_COSINE = needs_type("scheduler.type", "cosine_decay_with_warmup")


def _rules(*rules: Needs | Overruled, **properties: Any) -> dict[str, Any]:
    return {"rules": rules, "training_only": True, **properties}


# These repeat flags of the run, and any policy may have them.
_CONVENTIONS = {
    "optimizer_*": _rules(_PRESET),
    "optimizer_lr": _rules(Overruled("optimizer.lr"), Overruled("scheduler.peak_lr")),
    "optimizer_lr_backbone": _rules(
        Overruled("optimizer.lr_by_name.backbone.*"), Overruled("optimizer.lr_by_name.backbone")
    ),
    "optimizer_weight_decay": _rules(Overruled("optimizer.weight_decay")),
    "optimizer_grad_clip_norm": _rules(Overruled("optimizer.grad_clip_norm")),
    "optimizer_betas": _rules(_ADAM, Overruled("optimizer.betas")),
    "optimizer_eps": _rules(_ADAM, Overruled("optimizer.eps")),
    "scheduler_*": _rules(_PRESET),
    "scheduler_name": _rules(needs_type("scheduler.type", "diffuser"), Overruled("scheduler.name")),
    "scheduler_warmup_steps": _rules(
        needs_other("scheduler.type", "constant"), *WARMS_UP, Overruled("scheduler.num_warmup_steps")
    ),
    "scheduler_decay_*": _rules(_COSINE),
    "scheduler_decay_steps": _rules(Overruled("scheduler.num_decay_steps")),
    "scheduler_decay_lr": _rules(Overruled("scheduler.decay_lr")),
    "compile_*": _rules(may_change=True),
    "compile_model": _rules(switch_for("accelerator.compile.enable", True, "auto")),
    "compile_mode": _rules(needs_on("policy.compile_model", "never"), Overruled("accelerator.compile.mode")),
    "gradient_checkpointing": _rules(
        switch_for("accelerator.activation_checkpointing.mode", "full"), may_change=True
    ),
}


def run_settings(run: type, policy: type[PolicyConfig]) -> dict[str, Setting]:
    """Every setting of a run's config class, when its policy is a `policy`."""
    own = settings(policy, "policy.")
    if getattr(policy, "type", None) not in POLICY_TYPES:
        # LeRobot's fields declare nothing, so they are taken to mean what ours of the same name do.
        for built_in in map(config_class, POLICY_TYPES):
            for name, ours in settings(built_in, "policy.").items():
                if (theirs := own.get(name)) and not declared(theirs.owner)[theirs.field.name]:
                    own[name] = replace(
                        ours, owner=theirs.owner, field=theirs.field, annotation=theirs.annotation
                    )
    for pattern, properties in reversed(_CONVENTIONS.items()):
        own |= {
            name: each.under(properties)
            for name, each in own.items()
            if fnmatchcase(name, f"policy.{pattern}")
        }
    return settings(run) | own
