"""LeRobot's own pipelines, in the place of our processor."""

import json
import pkgutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.bridge.config import REWARD, REWARD_AS_OBSERVED, refusals
from paceline.compat.files import WEIGHTS_FILE
from paceline.compat.pretrained import Pretrained
from paceline.compat.processors import POSTPROCESSOR, PREPROCESSOR
from paceline.compat.trust import RUN_HUB_CODE
from paceline.errors import UserError
from paceline.features import Batch, Stats, pad_key
from paceline.policies.processor import Processor
from paceline.policies.registry import TRUST


@dataclass(frozen=True)
class SavedPipelines:
    """A checkpoint's files but its weights, in memory, since other hosts may not see its folder."""

    files: dict[str, bytes]
    keep_stats: bool
    is_resumed: bool = False

    def steps(self, pipeline: str) -> list[dict[str, Any]]:
        return json.loads(self.files[f"{pipeline}.json"])["steps"]


def read_pipelines(
    pretrained: Pretrained, keep_stats: bool, is_resumed: bool = False
) -> SavedPipelines | None:
    """None for a checkpoint from before LeRobot had them."""
    if pretrained.processing is None:
        return None
    pretrained.fetch_tensors()
    files = [path for path in pretrained.folder.iterdir() if path.suffix in (".json", ".safetensors")]
    return SavedPipelines(
        {path.name: path.read_bytes() for path in files if path.name != WEIGHTS_FILE}, keep_stats, is_resumed
    )


class BridgedProcessor(Processor):
    def __init__(self, config: Any, stats: Stats, saved: SavedPipelines | None = None) -> None:
        from lerobot.policies import make_pre_post_processors

        # Ours refuses a feature without statistics, which LeRobot's would leave raw without a word.
        super().__init__(_without_features(config) if saved and saved.keep_stats else config, stats)
        self.config = config
        theirs = config.theirs()
        tensors = {key: {name: torch.tensor(v) for name, v in each.items()} for key, each in stats.items()}
        with refusals(config.type), tempfile.TemporaryDirectory() as folder:
            theirs.validate_features()  # which adds the features that some policies make up
            options: dict[str, Any] = {} if saved and saved.keep_stats else {"dataset_stats": tensors}
            if saved is not None:
                if not config.trusted:
                    _refuse_code(saved, theirs)
                for name, content in saved.files.items():
                    Path(folder, name).write_bytes(content)
                options |= {"pretrained_path": folder, **_overrides(theirs, saved, tensors)}
            self.before, self.after = make_pre_post_processors(theirs, **options)

    def __call__(self, batch: Batch) -> Batch:
        batch = batch | {key: _as_floats(batch[key]) for key in self.config.cameras if key in batch}
        if REWARD_AS_OBSERVED in batch:
            batch[REWARD] = batch.pop(REWARD_AS_OBSERVED).flatten(1)
            batch[pad_key(REWARD)] = batch.pop(pad_key(REWARD_AS_OBSERVED))
        return self.before(batch) | {key: batch[key] for key in batch.keys() & {"index"}}


def _without_features(config: Any) -> Any:
    return replace(config, input_features={}, output_features={})


def _as_floats(images: Tensor) -> Tensor:
    return (images / 255 if images.dtype == torch.uint8 else images).contiguous()


def _overrides(theirs: Any, saved: SavedPipelines, stats: dict[str, Any]) -> dict[str, Any]:
    """What a run changes in saved pipelines. Its batches have already been renamed."""
    changes: dict[str, Any] = {
        PREPROCESSOR: {
            "device_processor": {"device": theirs.device},
            "rename_observations_processor": {"rename_map": {}},
        },
        POSTPROCESSOR: {},
    }
    if not saved.keep_stats:
        scaling = {"norm_map": theirs.normalization_mapping, "stats": stats}
        features = theirs.input_features | theirs.output_features
        changes[PREPROCESSOR]["normalizer_processor"] = scaling | {"features": features}
        changes[POSTPROCESSOR]["unnormalizer_processor"] = scaling | {"features": theirs.output_features}
    if getattr(theirs, "use_relative_actions", False):
        changes[PREPROCESSOR]["relative_actions_processor"] = {
            "enabled": True,
            "exclude_joints": getattr(theirs, "relative_exclude_joints", []),
            "action_names": getattr(theirs, "action_feature_names", None),
        }
        changes[POSTPROCESSOR]["absolute_actions_processor"] = {"enabled": True}
    return {
        f"{pipeline.removeprefix('policy_')}_overrides": {
            name: wanted[name]
            for step in saved.steps(pipeline)
            if (name := step.get("registry_name")) in wanted
        }
        for pipeline, wanted in changes.items()
    }


def _refuse_code(saved: SavedPipelines, theirs: Any) -> None:
    # A new run of such a policy loads a tokenizer's code from the Hub, so its resume may do so again.
    has_run_it = saved.is_resumed and theirs.type in RUN_HUB_CODE
    for step in saved.steps(PREPROCESSOR) + saved.steps(POSTPROCESSOR):
        if "registry_name" in step:
            name = str(step["registry_name"])
            runs_code = name.startswith(("action_tokenizer", "groot")) and not has_run_it
        else:
            name = str(step.get("class"))
            runs_code = not _is_unregistered_step(name, type(theirs).__module__.partition(".")[0])
        if runs_code:
            raise UserError(
                f"The checkpoint's processor has the step {name}, which runs code that it names. {TRUST}."
            )


def _is_unregistered_step(name: str, package: str) -> bool:
    """LeRobot saves only these by their class, but on loading calls whatever is named, with any arguments."""
    from lerobot.processor import ProcessorStep

    if name.partition(".")[0] != package:
        return False
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return False
    return (
        isinstance(found, type) and issubclass(found, ProcessorStep) and not hasattr(found, "_registry_name")
    )
