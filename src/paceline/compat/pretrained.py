"""LeRobot's pretrained_model folder, both ways. Reading its settings imports no torch."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.checkpoint.checksums import verify_processors, verify_weights
from paceline.checkpoint.paths import AVERAGED_WEIGHTS, SCORED, WEIGHTS, locate, through_links
from paceline.compat import files
from paceline.compat.adapters import adapter_for
from paceline.compat.adapters.base import Json
from paceline.compat.hub import download_policy, is_hub_id
from paceline.compat.policy_config import read_policy_fields, write_policy_fields
from paceline.compat.processors import PREPROCESSOR, Processing, read_processors, read_stats, write_processors
from paceline.compat.robot import in_policy_order
from paceline.compat.settings.trust import refuse_code
from paceline.config.fields.schema import own_settings
from paceline.config.policy import PolicyConfig
from paceline.config.registry import import_config_class
from paceline.config.serialization import decode, encode
from paceline.errors import UserError
from paceline.features import Stats
from paceline.policies.builtin import BuiltinConfig
from paceline.policies.flow.config import FlowConfig
from paceline.policies.flow.pretrained import read_folder
from paceline.robot import Robot

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.compat.weights import StoredWeights
    from paceline.policies.interface import Policy

CONFIG = "config.json"


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    config: PolicyConfig
    processing: Processing | None
    """None for a checkpoint of LeRobot 0.3.3 or before, which has its statistics among its weights."""
    repo_id: str | None
    """The Hub repository, whose tensors are fetched when they are first needed: that may take minutes."""

    @property
    def robot(self) -> Robot:
        return self.processing.robot if self.processing else Robot()

    @cached_property
    def stats(self) -> Stats:
        from paceline.compat.weights import read_embedded_stats

        self.fetch_tensors()
        if self.processing is None:
            return read_embedded_stats(self.folder, self.config)
        return read_stats(self.config, self.processing)

    def weights(self, policy: "Policy", *, restart_resized: bool = False) -> "StoredWeights":
        """With `restart_resized`, a tensor of another shape than the saved one gets fresh values."""
        from paceline.compat.weights import StoredWeights

        self.fetch_tensors()
        base = self._fetch_base() if files.is_adapter(self.folder) else None
        return StoredWeights(self.folder, base, self.config, policy, restart_resized)

    def _fetch_base(self) -> Path:
        name, revision = files.read_base(self.folder)
        try:
            base = read_pretrained(name, revision)
            if files.is_adapter(base.folder):
                raise UserError("That is an adapter too.")
        except UserError as error:
            raise UserError(
                f"This policy is a LoRA adapter, and needs its base, {name}. {error}\n"
                f"If the base has moved, correct base_model_name_or_path in {self.folder / files.ADAPTER_SETTINGS}."
            ) from error
        base.fetch_tensors()
        return base.folder

    def fetch_tensors(self) -> None:
        needed = [*files.weight_files(self.folder), *(self.processing.stat_files if self.processing else ())]
        if self.repo_id is not None and not all(path.exists() for path in needed):
            download_policy(self.repo_id, self.folder.name, "*.safetensors")
        verify_weights(self.folder)


def save_pretrained(
    folder: Path, config: PolicyConfig, weights: Mapping[str, "Tensor"], stats: Stats
) -> None:
    from paceline.compat.weights import write_weights

    write_all_but_weights(folder, config, stats)
    write_weights(folder, config, weights)


def write_all_but_weights(folder: Path, config: PolicyConfig, stats: Stats, **more_fields: Any) -> None:
    from paceline.device.selection import default_device  # which imports torch

    folder.mkdir(parents=True, exist_ok=True)
    config = replace(config, device=config.device or default_device())
    fields = write_policy_fields(config) | more_fields
    if "pretrained_backbone_weights" in fields:
        fields["pretrained_backbone_weights"] = None  # or LeRobot would download them, only to overwrite them
    files.write_json(folder / CONFIG, fields)
    write_processors(folder, config, stats)


def read_pretrained(path: str | Path, revision: str | None = None, *, trusted: bool = False) -> Pretrained:
    """`path` is a pretrained_model folder, a checkpoint, a run or a Hub id. A `trusted` one may import its class."""
    local = Path(path).expanduser()
    repo_id = str(path) if is_hub_id(str(path)) and not through_links(local).exists() else None
    folder = _locate(local) if repo_id is None else download_policy(repo_id, revision, "*.json")
    verify_processors(folder)
    per_run = [name for name, setting in own_settings(PolicyConfig).items() if setting.per_run]
    fields = {name: value for name, value in files.read_json(folder / CONFIG).items() if name not in per_run}
    try:
        fields = read_policy_fields(fields) | {"pretrained_path": str(path), "pretrained_revision": revision}
        if trusted and fields.get("type"):
            import_config_class(str(fields["type"]))
        config = decode(PolicyConfig, fields)
    except UserError as error:
        raise UserError(f"{folder / CONFIG} can't be used: {error}") from error

    processing = read_processors(folder, config) if (folder / f"{PREPROCESSOR}.json").exists() else None
    modes = processing.normalization_mapping if processing else None
    if modes is None:
        modes = fields.get("normalization_mapping", type(config)().normalization_mapping)
    # LeRobot leaves a type without an entry as it is, and the weights were trained that way.
    raw = {feature.type.value: "IDENTITY" for feature in config.features.values()}
    changes: Json = {"normalization_mapping": raw | modes}
    if processing and processing.tokenizer_name and hasattr(config, "tokenizer_name"):
        changes["tokenizer_name"] = processing.tokenizer_name
    if processing and (names := getattr(config, "action_feature_names", None)):
        changes["action_feature_names"] = in_policy_order(processing.robot, names)
    if processing and isinstance(config, BuiltinConfig):
        changes = processing.settings | changes
    if processing and processing.artifacts:
        changes |= _read_artifacts(folder, config, processing.artifacts, repo_id)
    return Pretrained(folder, _as_trained(folder, replace(config, **changes)), processing, repo_id)


def _as_trained(folder: Path, config: PolicyConfig) -> PolicyConfig:
    """With the settings that config.json can't hold, so that a fine-tune goes on as its base was trained."""
    path, names = folder / files.OUR_NAME, adapter_for(config.type).training_fields
    if not (names and path.exists()):
        return config
    trained = files.read_json(path).get("policy", {})
    try:
        return replace(config, **{name: trained[name] for name in names if name in trained})
    except (UserError, TypeError) as error:
        raise files.damaged(path, error) from error


def _read_artifacts(
    folder: Path, config: PolicyConfig, artifacts: Mapping[str, str], repo_id: str | None
) -> Json:
    if repo_id is not None:  # each is a file or a subfolder
        patterns = (glob.escape(path) + inner for path in artifacts.values() for inner in ("", "/*"))
        download_policy(repo_id, folder.name, *patterns, subfolders=True)
    for part in (folder / path for path in artifacts.values()):
        if not (part.is_file() or any(part.glob("*"))):
            raise files.damaged(part, "it is empty")
    if isinstance(config, FlowConfig) and "tokenizer_name" in artifacts:
        return {"tokenizer_files": read_folder(folder / artifacts["tokenizer_name"])}
    return {}


def load_config(
    path: str | Path, *, revision: str | None = None, trust_remote_code: bool = False, **settings: Any
) -> PolicyConfig:
    """What --policy.path gives: a checkpoint's settings, which start a policy from its weights.

    `path` is a pretrained_model folder, a checkpoint, a run's folder or a Hub id. `settings` replace saved ones.
    """
    saved = encode(read_pretrained(path, revision, trusted=trust_remote_code).config)
    if not trust_remote_code:
        refuse_code({f"policy.{name}": value for name, value in saved.items()}, str(path))
    if "device" in settings:
        settings["device"] = settings["device"] and str(settings["device"])
    config = decode(PolicyConfig, saved | encode(settings))
    config.allow_remote_code(trust_remote_code)
    return config


def _locate(path: Path) -> Path:
    """A folder of weights means itself. A run or a checkpoint means the weights that it scored."""
    # A copy may have lost this link, or made it a folder, which no checksum covers.
    if path.name == SCORED and (through_links(path.parent) / WEIGHTS).is_dir():
        path = path.parent
    folder = locate(path)
    named = through_links(path).resolve()
    names_weights = folder.resolve() in (named, named.parent)
    if (
        names_weights
        or folder.name != WEIGHTS
        or not (average := folder.with_name(AVERAGED_WEIGHTS)).is_dir()
    ):
        return folder
    settings = files.read_json(folder / files.OUR_NAME) if (folder / files.OUR_NAME).exists() else {}
    return average if settings.get("ema", {}).get("use_for_eval", True) else folder
