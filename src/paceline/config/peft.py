"""Low-rank adapters, under the names that LeRobot gives their settings."""

from dataclasses import dataclass

from paceline.config.checks import at_least, one_of
from paceline.config.section import Section


@dataclass
class PeftConfig(Section):
    method_type: str = "LORA"
    """LORA. Any --peft flag turns it on."""
    r: int = 16
    """The rank of each adapter."""
    lora_alpha: int | None = None
    """An adapter's output is multiplied by lora_alpha / r. By default 8."""
    target_modules: list[str] | str | None = None
    """The layers to adapt, by LeRobot's names: a list of endings, a regular expression, or all-linear."""
    full_training_modules: list[str] | None = None
    """Endings of the names of modules that train whole, beside the adapters."""
    init_type: str | None = None
    """gaussian, or by default uniform. Either way an adapter starts with no effect."""

    def __post_init__(self) -> None:
        self.method_type = self.method_type.upper()
        one_of(("LORA",), self, "peft.", "method_type")
        one_of(("gaussian",), self, "peft.", "init_type")
        at_least(1, self, "peft.", "r", "lora_alpha")

    @property
    def alpha(self) -> int:
        return self.lora_alpha or 8
