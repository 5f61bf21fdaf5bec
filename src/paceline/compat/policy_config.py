"""A policy's settings as LeRobot's config.json holds them, in any of its releases."""

from paceline.compat.adapters import adapter_for
from paceline.compat.adapters.base import Json
from paceline.config.policy import PolicyConfig
from paceline.config.serialization import encode
from paceline.errors import UserError
from paceline.features import FeatureType, vector_type


def write_policy_fields(config: PolicyConfig) -> Json:
    adapter = adapter_for(config.type)
    elsewhere = (*adapter.step_fields, *adapter.training_fields)
    return adapter.write_config(
        {name: value for name, value in encode(config).items() if name not in elsewhere}
    )


def read_policy_fields(fields: Json) -> Json:
    """LeRobot's fields -> those that `decode` takes. Fields that it doesn't know stay, for it to refuse."""
    fields = _with_features(fields) if "input_shapes" in fields else dict(fields)
    fields.pop("use_peft", None)  # the files show whether a checkpoint is an adapter
    fields.pop("trust_remote_code", None)  # no file vouches for itself
    adapter = adapter_for(str(fields.get("type")))
    return adapter.read_config(
        {name: value for name, value in fields.items() if name not in adapter.idle_fields}
    )


def _with_features(old: Json) -> Json:
    """Until early 2025 there was no `type`, and shapes and modes of normalization were listed by key."""
    fields = dict(old)
    if "type" not in fields and (marks := fields.keys() & {"n_vae_encoder_layers", "down_dims"}):
        fields["type"] = "diffusion" if "down_dims" in marks else "act"
    mapping: dict[str, str] = {}
    for side in ("input", "output"):
        shapes, modes = fields.pop(f"{side}_shapes"), fields.pop(f"{side}_normalization_modes", None) or {}
        fields[f"{side}_features"] = {}
        for key, shape in shapes.items():
            kind = (FeatureType.VISUAL if key.startswith("observation.image") else vector_type(key)).value
            mode = modes.get(key, "identity").upper()
            if mapping.setdefault(kind, mode) != mode:
                raise UserError(
                    f"{key} is normalized unlike other {kind} features, which can't be expressed."
                )
            fields[f"{side}_features"][key] = {"type": kind, "shape": shape}
    return fields | {"normalization_mapping": mapping}
