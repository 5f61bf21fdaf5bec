"""A policy as LeRobot's client expects to find it. The client compares every field with its robot's."""

from typing import Any

from paceline.deploy.serve.config import ServeConfig
from paceline.errors import UserError
from paceline.features import ACTION, TASK, FeatureType
from paceline.inference.chunks import Description


def capabilities(about: Description, config: ServeConfig, chunk_size: int) -> dict[str, Any]:
    settings = config.zenoh
    if about.history > 1 or about.frame_by_frame:
        need = f"reads the last {about.history} frames" if about.history > 1 else "must see every frame"
        raise UserError(
            f"This policy {need}, and LeRobot's client sends one frame for each chunk. "
            "Leave out --zenoh.port, and drive the robot with paceline.AsyncAgent."
        )
    if (fps := about.fps or settings.fps) is None:
        raise UserError("The checkpoint doesn't say its frame rate. Give the dataset's as --zenoh.fps.")
    if settings.fps not in (None, fps):
        raise UserError(
            f"The policy was trained at {fps:g} fps, and would move at another speed. Leave out --zenoh.fps."
        )
    vectors = {
        name: each.shape for name, each in about.features.items() if each.type is not FeatureType.VISUAL
    }
    vectors[ACTION] = (about.action_dim,)
    for name, joints in settings.joints.items():
        if vectors.get(name) != (len(set(joints)),) or len(set(joints)) < len(joints):
            sizes = ", ".join(f"{key} ({shape[0]})" for key, shape in vectors.items())
            raise UserError(
                f"--zenoh.joints doesn't fit {name}. Give distinct names for the joints of: {sizes}."
            )
        recorded = about.joints.get(name, joints)
        if any(new != old and new in recorded for new, old in zip(joints, recorded, strict=True)):
            raise UserError(
                f"--zenoh.joints reorders {name}. Give the robot's names in the dataset's order: "
                f"{', '.join(recorded)}. The client orders its joints by name."
            )
    theirs = {new: old for old, new in config.rename_map.items() if new != TASK and "/" not in old}

    def feature(name: str) -> dict[str, Any]:
        if name in vectors:
            shape, stem = list(vectors[name]), "command" if name == ACTION else "state"
            unnamed = [f"{stem}_{place}" for place in range(shape[0])] if len(shape) == 1 else []
            names = settings.joints.get(name) or about.joints.get(name) or unnamed
            own = {"shape": shape, "dtype": "float32", "kind": "tensor", "names": names}
        else:
            channels, *size = about.features[name].shape
            own = {"shape": [*size, channels], "dtype": "uint8", "kind": "rgb", "names": []}
        return {"name": theirs.get(name, name), **own, "semantics": settings.semantics}

    return {
        "modes": ["chunk", *["rtc_guided"] * about.real_time_chunking],
        "prediction_steps": chunk_size,
        "execution_steps": about.n_action_steps,
        "action_interval": 1 / fps,
        "features": [feature(name) for name in about.features],
        "action_feature": feature(ACTION),
        "retains_session_state": False,
    }
