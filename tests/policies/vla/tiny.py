"""The cheapest real VLAs. They need no network: a folder stands in for the published VLM."""

import json
from pathlib import Path

import numpy as np
import torch

from paceline.config.registry import config_class
from paceline.features import ACTION, STATE, TASK, Feature, FeatureType, pad_key
from paceline.rng import draw

VLAS = ("smolvla", "pi0", "pi05")
CAMERAS = {"observation.images.top": (3, 24, 40), "observation.images.wrist": (3, 36, 20)}
TASKS = ("Move to the red disc.", "pick up the_cube and put it down\n", "Move to the blue disc.")
_MARKERS = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "image_token": "<image>",
    "end_of_utterance_token": "<end_of_utterance>",
}


def write_vlm(folder, *, width=32, depth=5, image_size=32, tower_width=24) -> Path:
    """The files of a published SmolVLM2, but for its weights. pi0 and pi0.5 use its tokenizer too."""
    from tokenizers import ByteLevelBPETokenizer

    folder = Path(folder)
    folder.mkdir(parents=True)
    tokenizer = ByteLevelBPETokenizer()
    words = [*TASKS, "Task: State: Action:"]
    tokenizer.train_from_iterator(words, 320, 1, False, ["<pad>", "<|endoftext|>", *_MARKERS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "pad_token": "<pad>",
            "extra_special_tokens": _MARKERS,
        },
        "processor_config.json": {"image_seq_len": 4, "processor_class": "SmolVLMProcessor"},
        "preprocessor_config.json": {"image_processor_type": "SmolVLMImageProcessor"},
        "config.json": {
            "model_type": "smolvlm",
            "scale_factor": 2,
            "tie_word_embeddings": False,
            "vision_config": {
                "hidden_size": tower_width,
                "intermediate_size": 2 * tower_width,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "image_size": image_size,
                "patch_size": image_size // 4,
            },
            "text_config": {
                "model_type": "llama",
                "hidden_size": width,
                "intermediate_size": 2 * width,
                "num_hidden_layers": depth,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "head_dim": width // 4,
                "rms_norm_eps": 1e-5,
                "vocab_size": 320,
            },
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def tiny_fields(kind, vlm):
    """Config fields, given a folder from `write_vlm`."""
    shared = {"chunk_size": 6, "n_action_steps": 4, "max_state_dim": 8, "max_action_dim": 8}
    if kind == "smolvla":
        own = {"vlm_model_name": str(vlm), "resize_imgs_with_padding": (32, 32), "num_vlm_layers": 4}
        return shared | own | {"num_steps": 3, "load_vlm_weights": False}
    own = {"paligemma_variant": "dummy", "action_expert_variant": "dummy", "tokenizer_name": str(vlm)}
    return shared | own | {"image_resolution": (28, 28), "num_inference_steps": 3}


def features(cameras=CAMERAS, state=4, action=3):
    inputs = {key: Feature(FeatureType.VISUAL, shape) for key, shape in cameras.items()}
    inputs[STATE] = Feature(FeatureType.STATE, (state,))
    return {"input_features": inputs, "output_features": {ACTION: Feature(FeatureType.ACTION, (action,))}}


def tiny_config(kind, vlm, **changes):
    return config_class(kind)(**tiny_fields(kind, vlm) | features() | changes)


def scrambled(policy, seed=0):
    """Moves every weight far from its start, where zeros, ones and even attention would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in policy.parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=scale)
    return policy


def make_stats(config):
    rng = np.random.default_rng(1)
    stats = {}
    for key in (STATE, ACTION):
        mean, std = rng.normal(size=config.features[key].shape), rng.uniform(1, 2, config.features[key].shape)
        named = {"mean": mean, "std": std, "q01": mean - 1.5 * std, "q99": mean + 2 * std}
        stats[key] = {name: values.astype(np.float32) for name, values in named.items()}
    return stats


def raw_batch(config, size=3, seed=0):
    """With prompts of several lengths, and chunks that run past their episode's end."""
    generator = torch.Generator().manual_seed(seed)
    batch = {
        key: torch.randint(256, (size, *config.features[key].shape), generator=generator, dtype=torch.uint8)
        for key in config.cameras
    }
    return batch | {
        STATE: 2 * torch.randn(size, *config.features[STATE].shape, generator=generator),
        ACTION: 2 * torch.randn(size, config.chunk_size, config.action_dim, generator=generator),
        pad_key(ACTION): torch.arange(config.chunk_size).flip(0) < 2 * torch.arange(size)[:, None],
        TASK: [TASKS[index % len(TASKS)] for index in range(size)],
    }


def make_draws(policy, size=3):
    return draw(policy.loss_draws(), seed=0, step=0, first=0, count=size)
