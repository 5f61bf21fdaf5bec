"""Each policy at LeRobot's defaults, and at a size that a CPU runs in a moment."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.gpu.synthetic import SyntheticDataset, write_vlm
from paceline.config.policy import PolicyConfig
from paceline.config.registry import config_class
from paceline.policies.features import bind_features

EPOCH_STEPS = 4

_TINY_VLA = {"chunk_size": 6, "n_action_steps": 4, "max_state_dim": 8, "max_action_dim": 8}
_TINY_PI0 = _TINY_VLA | {
    "paligemma_variant": "dummy",
    "action_expert_variant": "dummy",
    "image_resolution": (28, 28),
    "num_inference_steps": 2,
}
TINY_FIELDS: dict[str, dict[str, Any]] = {
    "act": {
        "chunk_size": 6,
        "n_action_steps": 4,
        "dim_model": 16,
        "n_heads": 2,
        "dim_feedforward": 32,
        "n_encoder_layers": 1,
        "n_vae_encoder_layers": 1,
    },
    "diffusion": {
        "horizon": 8,
        "n_action_steps": 4,
        "drop_n_last_frames": 0,
        "down_dims": (8, 16),
        "n_groups": 2,
        "diffusion_step_embed_dim": 8,
        "num_inference_steps": 3,
        "crop_shape": (36, 36),
    },
    "smolvla": _TINY_VLA | {"resize_imgs_with_padding": (32, 32), "num_steps": 2},
    "pi0": _TINY_PI0,
    "pi05": _TINY_PI0,
}


@dataclass(frozen=True)
class Case:
    kind: str
    batch: int
    cameras: int
    image: tuple[int, int]
    joints: int
    steps: int
    """In each of three timed rounds."""
    aim: str = ""
    tiny: bool = False

    def __str__(self) -> str:
        return f"{'tiny ' * self.tiny}{self.kind}, batch {self.batch}, {self.cameras} × {self.image[0]}×{self.image[1]}"

    def shrunk(self) -> "Case":
        return replace(self, batch=2, cameras=1, image=(40, 40), joints=3, steps=1, aim="", tiny=True)

    def dataset(self) -> SyntheticDataset:
        return SyntheticDataset(EPOCH_STEPS * self.batch, self.cameras, self.image, self.joints)

    def policy(self, dataset: SyntheticDataset, scratch: Path) -> PolicyConfig:
        return bind_features(config_class(self.kind)(**self.fields(scratch)), dataset.features)

    def fields(self, scratch: Path) -> dict[str, Any]:
        """With random weights, so that nothing is downloaded."""
        fields = dict(TINY_FIELDS[self.kind]) if self.tiny else {}
        if self.kind in ("act", "diffusion"):
            fields["pretrained_backbone_weights"] = None
        else:
            name = "vlm_model_name" if self.kind == "smolvla" else "tokenizer_name"
            fields[name] = write_vlm(scratch / ("tiny_vlm" if self.tiny else "vlm"), self.tiny)
        if self.kind == "smolvla":
            fields["load_vlm_weights"] = False
        return fields


CASES = {
    case.kind: case
    for case in (
        Case("act", batch=8, cameras=2, image=(480, 640), joints=14, steps=10, aim="3×"),
        Case("diffusion", batch=64, cameras=1, image=(96, 96), joints=2, steps=10, aim="3×"),
        Case("smolvla", batch=32, cameras=2, image=(480, 640), joints=6, steps=8, aim="5×"),
        Case("pi0", batch=8, cameras=2, image=(224, 224), joints=14, steps=4, aim="45% MFU"),
        Case("pi05", batch=8, cameras=2, image=(224, 224), joints=14, steps=4),
    )
}
