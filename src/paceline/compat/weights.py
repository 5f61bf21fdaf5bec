"""A checkpoint's tensors, under LeRobot's names on disk and ours in memory."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from paceline.compat import files
from paceline.compat.adapters import adapter_for
from paceline.compat.adapters.base import Renames, rewrite
from paceline.compat.processors import PREPROCESSOR
from paceline.config.policy import PolicyConfig
from paceline.errors import UserError
from paceline.features import Stats
from paceline.policies.interface import Policy

logger = logging.getLogger(__name__)

# Up to LeRobot 0.3.3 the statistics were buffers of the model.
_STAT_MODULES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
# With one of these, a layer is no longer its base plus a multiple of the factors' product.
_VARIANTS = ("use_dora", "use_qalora", "alpha_pattern", "fan_in_fan_out", "alora_invocation_tokens")


def write_weights(folder: Path, config: PolicyConfig, weights: Mapping[str, Tensor]) -> None:
    adapter = adapter_for(config.type)
    stored = {adapter.stored_name(config, name): adapter.stored_form(name, weights[name]) for name in weights}
    stored |= adapter.extra_weights(config, weights)
    seen: set[int] = set()
    for name, tensor in stored.items():
        # safetensors refuses one tensor under two names.
        stored[name] = tensor.clone().contiguous() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    save_file(stored, folder / files.WEIGHTS_FILE, metadata={"format": "pt"})


def tied_names(policy: Policy) -> list[list[str]]:
    """The names of each tensor that has several."""
    names = defaultdict(list)
    for name, tensor in policy.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return [sorted(group) for group in names.values() if len(group) > 1]


def is_sound(tensor: Tensor, is_buffer: bool) -> bool:
    """Finite; but a buffer may hold infinities, as an attention mask does."""
    if not tensor.numel() or not tensor.is_floating_point():
        return True
    extremes = torch.stack(tensor.aminmax())
    return bool((~extremes.isnan() if is_buffer else extremes.isfinite()).all())


def read_embedded_stats(folder: Path, config: PolicyConfig) -> Stats:
    """The statistics inside the weights of a checkpoint that has no processors."""
    tensors = files.open_tensors(folder / files.WEIGHTS_FILE)
    buffers = [name for name in tensors.keys() if name.startswith(_STAT_MODULES)]  # noqa: SIM118 (not a dict)
    if not buffers and set(config.normalization_mapping.values()) != {"IDENTITY"}:
        raise files.damaged(folder / f"{PREPROCESSOR}.json", "no statistics")
    keys = {f"buffer_{key.replace('.', '_')}": key for key in config.features}
    stats: Stats = {}
    for name in buffers:
        *_, buffer, statistic = name.split(".")
        values = tensors.get_tensor(name).float()
        if buffer in keys and values.isfinite().all():  # infinite means unset
            stats.setdefault(keys[buffer], {})[statistic] = values.numpy().copy()
    return stats


class StoredTensors:
    """Those in one file, in shards, or in a LoRA adapter that is merged onto `base`. Each is read on demand."""

    def __init__(self, folder: Path, base: Path | None, older_names: Renames) -> None:
        self.places = {rewrite(name, older_names): (file, name) for name, file in _open(base or folder)}
        """The open file that holds each tensor, and its name in there."""
        self.factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        if base is not None:
            self._read_adapter(folder, older_names)

    def _read_adapter(self, folder: Path, older_names: Renames) -> None:
        self._settings = settings = files.read_json(folder / files.ADAPTER_SETTINGS)
        faults = [f"{name}={settings[name]}" for name in _VARIANTS if settings.get(name)]
        if settings.get("peft_type") != "LORA":
            faults.append(f"peft_type={settings.get('peft_type')}")
        # Other ways to initialize change the base's weights, and the adapter doesn't hold that change.
        if (start := settings.get("init_lora_weights", True)) not in (True, False, "gaussian", "orthogonal"):
            faults.append(f"init_lora_weights={start}")
        for stored, file in _open(folder):
            layer, _, factor = stored.removeprefix(files.ADAPTER_PREFIX).partition(".lora_")
            name = rewrite(f"{layer}.weight" if factor else layer.replace(".base_layer.", "."), older_names)
            if not factor:
                self.places[name] = (file, stored)
            elif name != f"{rewrite(layer, older_names)}.weight":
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

    def read(self, name: str) -> Tensor:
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
    opened = map(files.open_tensors, files.weight_files(folder))
    return sorted({name: file for file in opened for name in file.keys()}.items())  # noqa: SIM118 (not a dict)


class StoredWeights(Mapping[str, Tensor]):
    """A value for each key of `policy.state_dict()`, read from the file and checked when it is asked for."""

    def __init__(
        self,
        folder: Path,
        base: Path | None,
        saved_config: PolicyConfig,
        policy: Policy,
        restart_resized: bool,
    ) -> None:
        self._path = paths[0] if len(paths := files.weight_files(folder)) == 1 else folder
        self._configs = (saved_config, policy.config)
        self._adapter = adapter = adapter_for(saved_config.type)
        self._stored = StoredTensors(folder, base, adapter.older_names)
        shapes = {name: tuple(tensor.shape) for name, tensor in policy.state_dict().items()}
        stored = dict.fromkeys(name for name in self._stored.places if not name.startswith(_STAT_MODULES))
        wanted = {name: adapter.stored_name(policy.config, name, saved_config) for name in shapes}
        used = set(wanted.values())
        for names in tied_names(policy):  # of which a file may hold only one
            kept = [wanted[name] for name in names if wanted[name] in stored]
            wanted |= {name: kept[0] for name in names if kept and wanted[name] not in stored}
            adapted = [wanted[name] for name in names if wanted[name] in self._stored.factors]
            self._refuse("An adapter of tied layers can't be merged. Use it in LeRobot.", tied=adapted)
        self._buffers = dict(policy.named_buffers(remove_duplicate=False)).keys()
        self._refuse(
            "Use a whole checkpoint, and leave the policy's architecture as it was saved.",
            missing=[source for source in wanted.values() if source not in stored],
            surplus=[
                name for name in stored if name not in used and not adapter.is_unused(name, *self._configs)
            ],
        )
        self._sources = wanted

        resized = {name: saved for name in shapes if (saved := self._shape(name)) != shapes[name]}
        changes = [f"{name} {saved} -> {shapes[name]}" for name, saved in resized.items()]
        if not restart_resized:
            self._refuse("To train those afresh, add --finetune.restart_resized=true.", misshapen=changes)
        weights = dict(policy.named_parameters(remove_duplicate=False))
        self._refuse(
            "Frozen, these would stay random. Let them train, or leave their sizes as they were saved.",
            resized=[name for name in resized if name in weights and not weights[name].requires_grad],
        )
        self.restarted = _fresh_tensors(policy.config, resized) if resized else {}
        if resized:
            logger.warning("These tensors start afresh: %s.", "; ".join(changes))

    def _refuse(self, remedy: str, **faults: list[str]) -> None:
        lines = [
            f"  {len(names)} {fault}: {', '.join(names[:6])}{', …' if len(names) > 6 else ''}"
            for fault, names in faults.items()
            if names
        ]
        if lines:
            raise UserError("\n".join([f"The tensors in {self._path} don't fit the policy.", *lines, remedy]))

    def _shape(self, name: str) -> tuple[int, ...]:
        outline = torch.empty(self._stored.shape(self._sources[name]), device="meta")
        return tuple(self._adapter.our_form(name, outline, *self._configs).shape)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.restarted:
            return self.restarted[name]
        source = self._sources[name]
        tensor = self._stored.read(source)
        if not is_sound(tensor, is_buffer=name in self._buffers):
            raise UserError(f"{source} in {self._path} has non-finite values. Use an earlier checkpoint.")
        return self._adapter.our_form(name, tensor, *self._configs)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _fresh_tensors(config: PolicyConfig, names: Collection[str]) -> dict[str, Tensor]:
    """Initial values that are the same on all ranks, without allocating the rest of the model."""
    with torch.device("meta"):
        outline = config.build()
    fresh = {}
    for name in names:
        owner, _, attribute = name.rpartition(".")
        module = outline.get_submodule(owner).to_empty(device="cpu", recurse=False)
        if not callable(reset := getattr(module, "reset_parameters", None)):
            raise UserError(f"{name} can't start afresh. Leave the policy's architecture as it was saved.")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(owner.encode()))
            reset()
        fresh[name] = getattr(module, attribute).detach()
    return fresh
