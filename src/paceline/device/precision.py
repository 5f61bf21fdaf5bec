"""The dtype of the computation, and where that choice came from."""

from dataclasses import dataclass

import torch

from paceline.config.policy import PolicyConfig
from paceline.errors import UserError

_DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LACK_FLOAT64 = ("mps",)


@dataclass(frozen=True)
class Precision:
    name: str
    """no, bf16 or fp16, as the flag has it."""
    origin: str
    device_type: str

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    def autocast(self, keep_casts: bool = True) -> torch.autocast:
        """With `keep_casts`, each weight's rounded copy stays in memory until the end."""
        mixed = self.name != "no"
        return torch.autocast(self.device_type, self.dtype if mixed else None, mixed, keep_casts)

    def __str__(self) -> str:
        return f"{'fp32' if self.name == 'no' else self.name} ({self.origin})"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in _LACK_FLOAT64 else torch.float64


def resolve_precision(
    flag: str | None, policy: PolicyConfig, launcher: str | None, device: torch.device
) -> Precision:
    """`flag` is --accelerator.mixed_precision, and `launcher` is `launcher_settings().precision`."""
    on_gpu = device.type == "cuda"
    native_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    choices = [
        (flag, "from --accelerator.mixed_precision"),
        (policy.use_amp and ("fp16" if on_gpu else "bf16"), "from --policy.use_amp"),
        ({"bfloat16": "bf16", "float16": "fp16"}.get(str(policy.dtype)), "from --policy.dtype"),
        (launcher, "from the launcher"),
        ("bf16" if native_bf16 else "no", "the default"),
    ]
    name, origin = next((name, origin) for name, origin in choices if name)
    if name == "bf16" and on_gpu and not torch.cuda.is_bf16_supported():
        raise UserError(f"This GPU has no bf16 ({origin}). Use --accelerator.mixed_precision=fp16.")
    return Precision(name, origin, device.type)
