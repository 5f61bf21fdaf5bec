"""A checkpoint's tensors under LeRobot's names: in one file, in shards, or as a LoRA adapter and its base."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.compat.files import WEIGHTS_FILE, damaged, open_tensors, read_json
from paceline.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Base = tuple[str, str | None]
"""The policy that an adapter belongs to: a folder, or a Hub id and a commit."""

ADAPTER_SETTINGS, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."
# With one of these, a layer is no longer its base plus a multiple of the factors' product.
_VARIANTS = ("use_dora", "use_qalora", "alpha_pattern", "fan_in_fan_out", "alora_invocation_tokens")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_SETTINGS).exists() and not (folder / WEIGHTS_FILE).exists()


def read_base(folder: Path) -> Base:
    settings = read_json(folder / ADAPTER_SETTINGS)
    if not isinstance(base := settings.get("base_model_name_or_path"), str):
        raise damaged(folder / ADAPTER_SETTINGS, "it names no base")
    return base, settings.get("revision")


def weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    if (folder / WEIGHTS_FILE).exists() or not index.exists():
        return [folder / (ADAPTER_WEIGHTS if is_adapter(folder) else WEIGHTS_FILE)]
    try:
        return sorted({folder / Path(name).name for name in read_json(index)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(index, repr(error)) from error


class StoredTensors:
    """Each is read when it is asked for. `base` is the folder that an adapter in `folder` is merged onto."""

    def __init__(self, folder: Path, base: Path | None, current_name: Callable[[str], str]) -> None:
        self.places = {current_name(name): (file, name) for name, file in _open(base or folder)}
        """The open file that holds each tensor, and its name in there."""
        self.factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        if base is not None:
            self._read_adapter(folder, current_name)

    def _read_adapter(self, folder: Path, current_name: Callable[[str], str]) -> None:
        self._settings = settings = read_json(folder / ADAPTER_SETTINGS)
        faults = [f"{name}={settings[name]}" for name in _VARIANTS if settings.get(name)]
        if settings.get("peft_type") != "LORA":
            faults.append(f"peft_type={settings.get('peft_type')}")
        # Other ways to initialize change the base's weights, and the adapter doesn't hold that change.
        if (start := settings.get("init_lora_weights", True)) not in (True, False, "gaussian", "orthogonal"):
            faults.append(f"init_lora_weights={start}")
        for stored, file in _open(folder):
            layer, _, factor = stored.removeprefix(ADAPTER_PREFIX).partition(".lora_")
            name = current_name(f"{layer}.weight" if factor else layer.replace(".base_layer.", "."))
            if not factor:
                self.places[name] = (file, stored)
            elif name != f"{current_name(layer)}.weight":
                continue  # pi0's language head, which is never run, and only lends its weights
            elif factor in ("A.weight", "B.weight") and name in self.places:
                self.factors[name][factor[0]] = file.get_tensor(stored).float().flatten(1)
            else:
                faults.append(f"the tensor {stored}")
        faults += [f"one factor for {name}" for name, pair in self.factors.items() if len(pair) < 2]
        if faults:
            raise UserError(
                f"The adapter in {folder} has {faults[0]}, and only plain LoRA of its base's layers can be "
                "merged here. Merge it with peft's merge_and_unload, and save that policy."
            )

    def shape(self, name: str) -> list[int]:
        file, stored = self.places[name]
        return file.get_slice(stored).get_shape()

    def read(self, name: str) -> "Tensor":
        file, stored = self.places[name]
        tensor = file.get_tensor(stored)
        if (pair := self.factors.get(name)) is None:
            return tensor
        down, up = pair["A"], pair["B"]
        if (len(up), down.shape[1]) != tensor.flatten(1).shape:
            raise UserError(
                f"The adapter doesn't fit {name} of its base. Name the base that it was trained on."
            )
        divisor = len(down) ** 0.5 if self._settings.get("use_rslora") else len(down)
        return tensor.float() + (up @ down).view_as(tensor) * (self._settings.get("lora_alpha", 8) / divisor)


def _open(folder: Path) -> list[tuple[str, Any]]:
    files = map(open_tensors, weight_files(folder))
    return sorted({name: file for file in files for name in file.keys()}.items())  # noqa: SIM118 (not a dict)
