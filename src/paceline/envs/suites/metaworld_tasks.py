"""Meta-World's fifty tasks, and the two wordings of their instructions: Paceline's and LeRobot's."""

import importlib.util
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from paceline.config.text import read_json
from paceline.errors import UserError

INSTRUCTIONS_FILE = "PACELINE_METAWORLD_INSTRUCTIONS"
_IN_LEROBOT = "sim/integrations/metaworld_config.json"
_SENTENCES = "TASK_DESCRIPTIONS"

# The groups are those of Seo et al., "Masked World Models for Visual Control" (2022), as LeRobot 0.7.1 lists them.
# A task's place in its group is its task_id in eval_info.json.
_GROUPS = {
    "easy": "button-press button-press-topdown button-press-topdown-wall button-press-wall coffee-button "
    "dial-turn door-close door-lock door-open door-unlock drawer-close drawer-open faucet-close "
    "faucet-open handle-press handle-press-side handle-pull handle-pull-side lever-pull plate-slide "
    "plate-slide-back plate-slide-back-side plate-slide-side reach reach-wall window-close "
    "window-open peg-unplug-side",
    "medium": "basketball bin-picking box-close coffee-pull coffee-push hammer peg-insert-side push-wall soccer "
    "sweep sweep-into",
    "hard": "assembly hand-insert pick-out-of-hole pick-place push push-back",
    "very_hard": "shelf-place disassemble stick-pull stick-push pick-place-wall",
}
BY_DIFFICULTY = {group: [f"{name}-v3" for name in names.split()] for group, names in _GROUPS.items()}
NAMES = sorted(name for names in BY_DIFFICULTY.values() for name in names)


def own_instruction(name: str) -> str:
    return name.removesuffix("-v3").replace("-", " ")


def trained_instructions(names: Sequence[str], trained: Sequence[str]) -> list[str]:
    """For a policy whose data had the instructions `trained`. A checkpoint of LeRobot's lists none."""
    known, ours = {*trained}, {*map(own_instruction, NAMES)}
    own = [own_instruction(name) for name in names]
    if known and (known <= ours or known >= {*own}):
        return own
    theirs = _lerobots_instructions(trained)
    knows_theirs = not known or not known.isdisjoint(theirs.values())
    if not knows_theirs and known.isdisjoint(ours):
        raise UserError(
            f"The policy was trained on instructions such as {trained[0]!r}, which are neither Paceline's nor "
            f"LeRobot's for Meta-World. For one task, pass --env.prompt. For several, set {INSTRUCTIONS_FILE} to a "
            f'file such as {{"{_SENTENCES}": {{"{names[0]}": "Its instruction"}}}}.'
        )
    if missing := [name for name in names if name not in theirs and own_instruction(name) not in known]:
        raise UserError(
            f"{_instructions_file()} has no instruction for {missing[0]}. Add it, or leave the task out."
        )
    return [
        text if text in known or not knows_theirs else theirs[name]
        for name, text in zip(names, own, strict=True)
    ]


def _instructions_file() -> Path | None:
    """The user's, or else that of the installed LeRobot, whose import would take seconds."""
    if chosen := os.environ.get(INSTRUCTIONS_FILE):
        return Path(chosen).expanduser()
    found = importlib.util.find_spec("lerobot")
    files = (Path(folder, _IN_LEROBOT) for folder in (found and found.submodule_search_locations) or ())
    return next(filter(Path.is_file, files), None)


def _lerobots_instructions(trained: Sequence[str]) -> dict[str, str]:
    copy = f"a copy of LeRobot's file lerobot/{_IN_LEROBOT}"
    if (file := _instructions_file()) is None:
        example = shlex.quote(trained[0] if trained else "ITS SENTENCE")
        raise UserError(
            "The policy needs the instructions that it was trained on, and they aren't Paceline's own. For those of "
            f"LeRobot's Meta-World data, install LeRobot 0.7.1, or set {INSTRUCTIONS_FILE} to {copy}. "
            f"For one task, a flag such as --env.prompt={example} will do."
        )
    content = read_json(file) if file.is_file() else None
    sentences = content.get(_SENTENCES) if isinstance(content, dict) else None
    if not isinstance(sentences, dict) or not all(isinstance(each, str) for each in sentences.values()):
        raise UserError(
            f"{file} is no file with a sentence for each task under {_SENTENCES}. "
            f"Set {INSTRUCTIONS_FILE} to {copy}."
        )
    return sentences
