"""LeRobot's own pipelines, in the place of our processor."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.bridge.config import REWARD, REWARD_AS_OBSERVED, refusals
from paceline.compat.files import weight_files
from paceline.compat.pretrained import Pretrained
from paceline.compat.robot import POSTPROCESSOR, PREPROCESSOR, policy_steps
from paceline.features import SAMPLE_WEIGHT, Batch, Stats, pad_key
from paceline.policies.flow.pretrained import read_folder, write_folder
from paceline.policies.processor import Processor


@dataclass(frozen=True)
class SavedPipelines:
    """A checkpoint's files but its weights, in memory, since other hosts may not see its folder."""

    files: dict[str, bytes]
    keep_stats: bool
    is_resumed: bool = False


def read_pipelines(
    pretrained: Pretrained, keep_stats: bool, is_resumed: bool = False
) -> SavedPipelines | None:
    """None for a checkpoint from before LeRobot had them."""
    if pretrained.processing is None:
        return None
    pretrained.fetch_tensors()
    folder = pretrained.folder
    paths = {path for path in folder.iterdir() if path.suffix in (".json", ".safetensors")}
    paths |= {folder / part for part in pretrained.processing.artifacts.values()}
    files: dict[str, bytes] = {}
    for path in paths - {*weight_files(folder)}:
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            files |= {f"{name}/{inner}": content for inner, content in read_folder(path).items()}
        else:
            files[name] = path.read_bytes()
    for name in (f"{PREPROCESSOR}.json", f"{POSTPROCESSOR}.json"):
        pipeline = json.loads(files[name])
        files[name] = json.dumps(pipeline | {"steps": policy_steps(pipeline["steps"])}).encode()
    return SavedPipelines(files, keep_stats, is_resumed)


class BridgedProcessor(Processor):
    def __init__(self, config: Any, stats: Stats, saved: SavedPipelines | None = None) -> None:
        from lerobot.policies import make_pre_post_processors

        keeps_stats = saved is not None and saved.keep_stats
        # Ours refuses a feature without statistics, which LeRobot's would leave raw without a word.
        super().__init__(
            replace(config, input_features={}, output_features={}) if keeps_stats else config, stats
        )
        self.config = config
        theirs = config.theirs()
        tensors = {key: {name: torch.tensor(v) for name, v in each.items()} for key, each in stats.items()}
        if saved and not (keeps_stats or saved.is_resumed) and getattr(theirs, "recipe", None) is not None:
            saved = None  # the base's would render its own recipe, and not this run's
        with refusals(config.type):
            theirs.validate_features()  # which adds the features that some policies make up
            options: dict[str, Any] = {} if keeps_stats else {"dataset_stats": tensors}
            if saved is not None:
                # Kept, since a step may read it when first called.
                self._folder = tempfile.TemporaryDirectory()
                write_folder(Path(self._folder.name), saved.files)
                options |= {"pretrained_path": self._folder.name, **_overrides(theirs, saved, tensors)}
            self.before, self.after = make_pre_post_processors(theirs, **options)

    def __call__(self, batch: Batch) -> Batch:
        batch = batch | {key: _as_floats(batch[key]) for key in self.config.cameras if key in batch}
        if REWARD_AS_OBSERVED in batch:
            batch[REWARD] = batch.pop(REWARD_AS_OBSERVED).flatten(1)
            batch[pad_key(REWARD)] = batch.pop(pad_key(REWARD_AS_OBSERVED))
        return self.before(batch) | {key: batch[key] for key in batch.keys() & {"index", SAMPLE_WEIGHT}}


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
            for step in json.loads(saved.files[f"{pipeline}.json"])["steps"]
            if (name := step.get("registry_name")) in wanted
        }
        for pipeline, wanted in changes.items()
    }
