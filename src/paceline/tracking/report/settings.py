"""The settings that tell the rows of an ablation's table apart."""

import json
import math
from collections.abc import Sequence
from typing import Any

from paceline.config.conventions import run_settings
from paceline.config.dotted import Dotted, flatten
from paceline.config.fields.properties import Needs
from paceline.config.fields.schema import Setting
from paceline.config.policy import PolicyConfig
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.config.serialization import encode
from paceline.config.train import TrainConfig

TRAINER = "trainer"
# A resume may change these, since they leave each step alone. Still they decide a score.
_DECIDE_A_SCORE = (
    *("steps", "epochs", "env.", "eval.n_episodes", "eval.max_episode_steps", "ema."),
    *("max_eval_samples", "validation.patience"),
)
_COME_WITH_A_TYPE = (
    *("policy.", "optimizer.betas", "optimizer.eps"),
    *("optimizer.momentum", "optimizer.nesterov", "optimizer.include_convolutions"),
)
_ACCUMULATION = "accelerator.gradient_accumulation.steps"
_MAKE_THE_BATCH = ("batch_size", "nproc", _ACCUMULATION)
_MAKE_LEROBOTS_BATCH = ("batch_size", _ACCUMULATION, "parallelism.dp_replicate", "parallelism.dp_shard")


def spell(value: Any) -> str:
    if value is None:
        return "–"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def deciding(config: dict[str, Any]) -> Dotted:
    """Those that bear on a score, but for the seed. Those that are newer than a run have their defaults."""
    known = _known(config.get("policy", {}).get("type"))
    values = flatten(config, known)
    if "steps" in values:  # there is a record of the training
        values = {TRAINER: "paceline"} | values if "nproc" in values else _of_lerobot(values)
        sections = {name.rpartition(".")[0] for name in values} | {"validation", "finetune"}
        values |= {
            name: encode(setting.default)
            for name, setting in known.items()
            if name not in values and name.rpartition(".")[0] in sections
        }
    kept = _DECIDE_A_SCORE + (() if values.get("global_batch_size") else _MAKE_THE_BATCH)

    def decides(name: str) -> bool:
        if name not in known:
            return True
        return known[name].affects_score and (not known[name].may_change or name.startswith(kept))

    return {
        name: value
        for name, value in values.items()
        if name != "seed" and value not in (None, {}) and decides(name)
    }


def follows_from_another(name: str, rows: Sequence[Dotted]) -> bool:
    """Whether it only comes and goes with a policy, an optimizer or a switch, which the table shows."""
    having = [row for row in rows if name in row]
    setting = _known(having[0].get("policy.type")).get(name)
    switches = [
        rule.switch
        for rule in (setting.rules if setting else ())
        if isinstance(rule, Needs)
        and any(not rule.acts(row[rule.switch]) for row in rows if rule.switch in row)
    ]
    if len(having) < len(rows):
        switches += [f"{name.partition('.')[0]}.type"] * name.startswith(_COME_WITH_A_TYPE)
        switches += [TRAINER] * (setting is None)
    return any(switch != name and _is_fixed_by(switch, name, rows) for switch in switches)


def _is_fixed_by(switch: str, name: str, rows: Sequence[Dotted]) -> bool:
    pairs = {(spell(row.get(switch)), spell(row.get(name))) for row in rows}
    return len(pairs) == len({position for position, _ in pairs})


def _of_lerobot(values: Dotted) -> Dotted:
    """Its file says the global batch and the moving average in other words."""
    ours: Dotted = {"ema.enable": "ema.type" in values}
    if "parallelism.dp_replicate" in values:  # earlier releases don't say how many ranks there were
        ours["global_batch_size"] = math.prod(values.get(name) or 1 for name in _MAKE_LEROBOTS_BATCH)
    return {TRAINER: "lerobot"} | values | ours


def _known(policy_type: Any) -> dict[str, Setting]:
    is_builtin = policy_type in tuple(POLICY_TYPES)
    return run_settings(TrainConfig, config_class(policy_type) if is_builtin else PolicyConfig)
