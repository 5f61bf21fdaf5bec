"""Random episodes in memory, and the files of a vision-language model but for its weights."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from paceline.data.lerobot.samples import LeRobotSamples
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, Stats, Windows

TASKS = ["Lift the cube", "Open the lid now"]
_MARKERS = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "image_token": "<image>",
    "end_of_utterance_token": "<end_of_utterance>",
}


class _Source:
    config = None


class _Frames:
    """A camera whose frames are all cached."""

    is_cached = is_filled = True
    planes = None

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels, self.shape, self.size = pixels, pixels.shape, pixels.nbytes

    def fill(self, part: int, parts: int) -> tuple[()]:
        return ()

    def read(self, slots: np.ndarray) -> np.ndarray:
        return self.pixels[slots]


class _Samples(LeRobotSamples):
    def describe(self) -> str:
        return "in memory"


class SyntheticDataset:
    """Two episodes that stand in for a `Dataset`, whose readers need pyarrow and av. Its `Samples` are real."""

    tasks, fingerprint, is_cacheable = TASKS, "synthetic", True

    def __init__(self, frames: int, cameras: int, size: tuple[int, int], joints: int) -> None:
        rng = np.random.default_rng(0)
        names = [f"observation.images.camera{number}" for number in range(cameras)]
        self.features = {
            STATE: Feature(FeatureType.STATE, (joints,)),
            **{name: Feature(FeatureType.VISUAL, (3, *size)) for name in names},
            **({} if cameras else {ENV_STATE: Feature(FeatureType.ENV, (16,))}),  # as PushT's keypoints
            ACTION: Feature(FeatureType.ACTION, (joints,)),
        }
        self._frames = {
            name: _Frames(rng.integers(256, size=(frames, *size, 3), dtype=np.uint8)) for name in names
        }
        vectors = {
            key: rng.normal(size=(frames, *feature.shape)).astype(np.float32)
            for key, feature in self.features.items()
            if key not in names
        }
        first = frames // 2
        self._table = SimpleNamespace(
            vectors=vectors, tasks=TASKS, task_ids=np.repeat([0, 1], [first, frames - first])
        )
        source = _Source()
        self._episodes = [
            SimpleNamespace(start=start, length=end - start, source=source)
            for start, end in ((0, first), (first, frames))
        ]

    @property
    def stats(self) -> Stats:
        of_vectors = {"mean": 0, "std": 1, "min": -4, "max": 4, "q01": -2.3, "q99": 2.3}
        of_images = {"mean": 0.5, "std": 0.29, "min": 0, "max": 1}
        stats = {}
        for key, feature in self.features.items():
            values, shape = (of_images, (3, 1, 1)) if key in self._frames else (of_vectors, feature.shape)
            stats[key] = {name: np.full(shape, value, np.float32) for name, value in values.items()}
        return stats

    def samples(self, windows: Windows) -> LeRobotSamples:
        frames = {key: each for key, each in self._frames.items() if key in windows.offsets}
        return _Samples(self._table, self._episodes, windows, frames)

    def frames_identity(self, key: str) -> str:
        return f"{key} {self._frames[key].pixels.shape}"


def write_vlm(folder: Path, tiny: bool) -> str:
    """Sized as SmolVLM2-500M. A token is a byte, so the tasks are as long as real ones of a dozen words."""
    folder.mkdir(exist_ok=True)
    # Byte-level tokenizers show the unprintable bytes, from 0 on, as the characters from 256 on.
    symbols = ["<pad>", "<|endoftext|>", *_MARKERS.values(), *map(chr, [*range(33, 127), *range(256, 289)])]
    tower = (24, 48, 1, 2, 32, 8) if tiny else (768, 3072, 12, 12, 512, 16)
    text = (32, 64, 2, 4, 2, 8, 160) if tiny else (960, 2560, 32, 15, 5, 64, 49_280)
    shared = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
            "model": {"type": "BPE", "vocab": {symbol: n for n, symbol in enumerate(symbols)}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "pad_token": "<pad>",
            "extra_special_tokens": _MARKERS,
        },
        "processor_config.json": {"image_seq_len": 4 if tiny else 64, "processor_class": "SmolVLMProcessor"},
        "preprocessor_config.json": {"image_processor_type": "SmolVLMImageProcessor"},
        "config.json": {
            "model_type": "smolvlm",
            "scale_factor": 2 if tiny else 4,
            "tie_word_embeddings": False,
            "vision_config": dict(zip((*shared, "image_size", "patch_size"), tower, strict=True)),
            "text_config": {"model_type": "llama", "rms_norm_eps": 1e-5}
            | dict(zip((*shared, "num_key_value_heads", "head_dim", "vocab_size"), text, strict=True)),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
