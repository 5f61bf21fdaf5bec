"""ACT in a LeRobot checkpoint."""

from typing import Any, ClassVar

from paceline.compat.adapters.base import RELATIVE_FIELDS, Adapter, Json, Weights, rewrite
from paceline.policies.act.config import ACTConfig
from paceline.policies.resnet.config import torchvision_name

_NAMES = (
    (r"^style\.summary", "vae_encoder_cls_embed"),
    (r"^style\.state_in", "vae_encoder_robot_state_input_proj"),
    (r"^style\.action_in", "vae_encoder_action_input_proj"),
    (r"^style\.encoder", "vae_encoder"),
    (r"^style\.head", "vae_encoder_latent_output_proj"),
    (r"^latent_in", "encoder_latent_input_proj"),
    (r"^state_in", "encoder_robot_state_input_proj"),
    (r"^env_state_in", "encoder_env_state_input_proj"),
    (r"^image_in", "encoder_img_feat_input_proj"),
    (r"^vector_positions", "encoder_1d_feature_pos_embed"),
    (r"^queries", "decoder_pos_embed"),
    (r"\.attention_norm", ".norm1"),
    (r"^(decoder.*)\.feedforward_norm", r"\1.norm3"),
    (r"\.(cross_attention|feedforward)_norm", ".norm2"),
    (r"\.attention\.", ".self_attn."),
    (r"\.cross_attention\.", ".multihead_attn."),
    (r"\.qkv\.", ".in_proj_"),
    (r"\.out\.", ".out_proj."),
    (r"\.feedforward\.up", ".linear1"),
    (r"\.feedforward\.down", ".linear2"),
)
_POSITIONS = "model.vae_encoder_pos_enc"


class ACTAdapter(Adapter):
    pointwise: ClassVar = {"image_in.weight": 2}
    unused = (_POSITIONS,)
    idle_fields = ("dtype", "optimizer_fused")
    step_fields = RELATIVE_FIELDS

    def read_config(self, fields: Json) -> Json:
        if "temporal_ensemble_momentum" in fields and fields["temporal_ensemble_momentum"] is None:
            del fields["temporal_ensemble_momentum"]
        return fields

    def stored_name(self, config: ACTConfig, name: str, saved_config: Any = None) -> str:
        if name.startswith("backbone."):
            return f"model.backbone.{torchvision_name(name.removeprefix('backbone.'))}"
        return f"model.{rewrite(name, _NAMES)}"

    def extra_weights(self, config: ACTConfig, weights: Weights) -> Weights:
        from paceline.policies.act.model import style_positions

        return {_POSITIONS: style_positions(config)[None]} if config.use_vae else {}
