"""Each flag of lerobot-train and lerobot-eval is read, said to have no effect, or refused.

tests/oracle/test_flags.py checks the list against LeRobot.
"""

import json
from pathlib import Path

import pytest

from paceline.cli.flags import parse_eval, parse_train
from paceline.compat.settings.flags import ALIASES
from paceline.config.serialization import encode
from paceline.errors import UserError

FLAGS = json.loads(Path(__file__).with_name("lerobot_flags.json").read_text())
COMMANDS = {
    "train": (parse_train, ["--policy.type=act", "--policy.pretrained_path=somewhere"]),
    "eval": (parse_eval, ["--policy.type=act", "--policy.pretrained_path=somewhere", "--env.type=pusht"]),
}
# In LeRobot any flag of these sections turns the feature on, even at its default.
OFF_UNLESS_NAMED = ("reward_model.", "sample_weighting.", "policy.rtc_config.", "env.server.")
KEPT_AS = ALIASES | {"policy.text_tokenizer_name": "policy.tokenizer_name", "policy.use_peft": "peft"}
VARIANTS = [
    (command, context, flags)
    for command in COMMANDS
    for context, flags in (FLAGS["train"] | FLAGS[command]).items()
    if command == "train" or not context.startswith(("--optimizer", "--scheduler", "--ema"))
]


def another(default):
    """A value that differs from the default; of the wrong type, where the default is null."""
    if isinstance(default, bool):
        return not default
    if isinstance(default, int | float):
        return default + 1 if isinstance(default, int) else default / 2 or 0.5
    if isinstance(default, list):
        return [another(item) for item in default] or ["x"]
    return {"a": "b"} if isinstance(default, dict) else "x"


def outcome(command, context, name, value, capsys):
    parse, base = COMMANDS[command]
    typed = value if isinstance(value, str) else json.dumps(value)
    try:
        config = parse([*base, *context.split(), f"--{name}={typed}"])
    except UserError as error:
        message = str(error)
        if "at once, as JSON" in message:
            return "part of a mapping"
        assert "is not a flag" not in message
        assert "is not a setting" not in message
        assert KEPT_AS.get(name, name).rpartition(".")[2] in message, message
        assert "\n" not in message
        return "refused"
    if f"--{name} has no effect: " in capsys.readouterr().err:
        return "no effect"
    if config.policy.runs_saved_pipelines and name == "policy.trust_remote_code":
        return "honoured" if config.policy.trusted == value else "dropped"
    found = encode(config)
    for key in (name if name.removeprefix("policy.") in found["policy"] else KEPT_AS.get(name, name)).split(
        "."
    ):
        found = found.get(key, "absent") if isinstance(found, dict) else "absent"
    return "honoured" if (bool(found) if name == "policy.use_peft" else found) == value else "dropped"


def walk(command, context, flags, capsys):
    assert flags
    changed = {
        name: outcome(command, context, name, another(default), capsys) for name, default in flags.items()
    }
    assert [name for name, result in changed.items() if result == "dropped"] == []
    for name, default in flags.items():
        if default is not None and not name.startswith(OFF_UNLESS_NAMED):
            assert outcome(command, context, name, default, capsys) != "refused", f"{name} at its default"


@pytest.mark.parametrize(("command", "context", "flags"), VARIANTS, ids=[" ".join(v[:2]) for v in VARIANTS])
def test_no_flag_is_unknown_or_silently_dropped(command, context, flags, capsys):
    parse, base = COMMANDS[command]
    try:
        config = parse([*base, *context.split()])
    except UserError as error:
        assert context.partition("=")[2] in str(error)
        assert "one of" in str(error)
        return
    if (
        config.policy.runs_saved_pipelines
    ):  # LeRobot is installed; tests/oracle/test_flags.py walks these flags
        assert context == f"--policy.type={config.policy.type}"
    else:
        walk(command, context, flags, capsys)
