"""What a flag is besides its type and default. Each property is declared once, on the flag's field."""

import dataclasses
import operator
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

Group = Literal[
    "Data", "Policy", "Run", "Optimization", "Ranks and precision", "Checkpoints", "Evaluation", "Tracking"
]
Refusal = Literal["always", "never", "if overlooked"]


class Needs(NamedTuple):
    """A flag acts only while `acts` holds for the value of the flag `switch`."""

    switch: str
    remedy: str
    acts: Callable[[Any], bool] = bool
    refuse: Refusal = "if overlooked"
    """A sweep turns a switch off and keeps its details, so whoever names the switch is only reminded.
    Never refused are flags without which the same policy is trained."""


class Overruled(NamedTuple):
    """The flag `by`, where it has a value, decides what this one would."""

    by: str
    agree: Callable[[Any, Any], bool] = operator.eq
    refuse: bool = True
    """False for the precision, whose sources have a documented order, and of which the banner names the winner."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Properties:
    """Those of a section hold for every flag in it. A subclass that gives a field another default keeps them."""

    min: float | None = None
    choices: Collection[object] | None = None
    group: Group | None = None
    """The heading in --help of this flag of `TrainConfig`, and of those after it."""
    aliases: Collection[str] = ()
    """Other names, in full, that LeRobot has or had for it."""
    negative_is_off: bool = False
    """LeRobot turns it off with a negative number, as 0 does here."""

    may_change: bool = False
    """It leaves the training's mathematics alone, so a resume may change it without --allow_changes."""
    chooses_stats: bool = False
    """A resume that changes it can't keep the checkpoint's statistics."""
    affects_score: bool = True
    """For a simulator's flags: scores from before and after a change can't be compared."""
    reinterprets_weights: bool = False
    """No tensor's shape betrays it, yet with another value the same weights compute something else."""

    per_run: bool = False
    """For a policy's flags: not taken from a checkpoint, where it would, say, upload to the author's repository."""
    names_run: bool = False
    """For a tracker's flags: only the run that saved it takes it from a saved config."""
    instead_of: str | None = None
    """Another way to say the same: typing either displaces what a file says of the other."""
    locates_data: bool = False
    """Typing one such flag displaces what a file says of them all."""
    lerobot_can_omit: bool = False
    """For the dataset's and the fine-tune's flags that LeRobot lacks: it trains the same without."""

    rules: tuple[Needs | Overruled, ...] = ()
    """The conditions under which it has an effect."""
    training_only: bool = False
    only_pads: bool = False
    """It adds padding, which is masked."""
    neutral: Any = None
    """A value besides the default that asks for nothing."""


def flag(default: Any, *rules: Needs | Overruled, **properties: Any) -> Any:
    """A dataclass field with `Properties`. A callable `default` is its factory."""
    properties |= {"rules": rules} if rules else {}
    Properties(**properties)  # refuses a misspelt one
    if callable(default):
        return dataclasses.field(default_factory=default, metadata={"flag": properties})
    return dataclasses.field(default=default, metadata={"flag": properties})


class Retired(NamedTuple):
    """Stands where a removed field stood, as in `pin_memory = Retired("batches are always pinned")`.

    Stored configs that have the setting still open, and its value is dropped. If that changes what a stored run
    computes, training/setup/upgrades.py must say so too.
    """

    reason: str


def needs_on(switch: str, refuse: Refusal = "if overlooked") -> Needs:
    return Needs(switch, f"Add --{switch}=true", bool, refuse)


def needs_type(switch: str, kind: str) -> Needs:
    return Needs(switch, f"Use --{switch}={kind}", lambda value: value in (None, kind))


def needs_other(switch: str, *idle_values: Any) -> Needs:
    return Needs(switch, f"Choose another --{switch}", lambda value: value not in idle_values)


def switch_for(other: str, *values: Any, refuse: bool = True) -> Overruled:
    """Turning the flag on agrees with `other` being one of `values`."""
    return Overruled(other, lambda on, value: not on or value in values, refuse)
