"""SmolVLA, pi0 and pi0.5 in a LeRobot checkpoint."""

from typing import Any

from paceline.compat.adapters.base import (
    RELATIVE_FIELDS,
    TOKENIZER,
    Adapter,
    Json,
    Weights,
    absolute_step,
    relative_step,
    step,
)
from paceline.errors import UserError
from paceline.policies.flow.config import FlowConfig
from paceline.policies.pi0.config import Pi0Config
from paceline.policies.smolvla.config import SmolVLAConfig

_SMOLVLM = "model.vlm_with_expert.vlm."
_SMOL_EXPERT = "model.vlm_with_expert.lm_expert."
_PALIGEMMA = "model.paligemma_with_expert.paligemma."
_GEMMA = "model.paligemma_with_expert.gemma_expert."
_SIGLIP = f"{_PALIGEMMA}model.vision_tower."
_WORDS = f"{_PALIGEMMA}model.language_model.embed_tokens.weight"

_HEADS = (r"^(?!model\.)", "model.")


def _tokenizer(config: FlowConfig, padding: str = "max_length") -> Json:
    return step(
        "tokenizer_processor",
        max_length=config.tokenizer_max_length,
        task_key="task",
        padding_side="right",
        padding=padding,
        truncation=True,
        tokenizer_name=TOKENIZER,
    ) | {"artifacts": {"tokenizer_name": TOKENIZER}}


def _unread_head(prefix: str, words: int, width: int) -> Weights:
    """A language head, which LeRobot allocates and no policy reads."""
    import torch

    return {f"{prefix}lm_head.weight": torch.zeros(words, width, dtype=torch.bfloat16)}


class SmolVLAAdapter(Adapter):
    names = (
        (r"^layers\.(\d+)\.expert\.", rf"{_SMOL_EXPERT}layers.\1."),
        (r"^expert_norm\.", f"{_SMOL_EXPERT}norm."),
        _HEADS,
    )
    older_names = ((r"\._orig_mod\.", "."),)
    unused = (f"{_SMOLVLM}lm_head.weight",)
    idle_fields = ("dtype", "optimizer_fused")
    step_fields = RELATIVE_FIELDS

    def stored_name(self, config: SmolVLAConfig, name: str, saved_config: Any = None) -> str:
        from paceline.policies.smolvla.model import vlm_name

        return _SMOLVLM + published if (published := vlm_name(name)) else super().stored_name(config, name)

    def extra_weights(self, config: SmolVLAConfig, weights: Weights) -> Weights:
        return _unread_head(_SMOLVLM, *weights["embed_tokens.weight"].shape)

    def input_steps(self, config: SmolVLAConfig, device: Json, normalizer: Json) -> list[Json]:
        return [
            step("smolvla_new_line_processor"),
            _tokenizer(config, config.pad_language_to),
            *super().input_steps(config, device, normalizer),
        ]


class Pi0Adapter(Adapter):
    names = (
        (r"^tower\.(\w+_embedding\.)", rf"{_SIGLIP}embeddings.\1"),
        (r"^tower\.layers\.", f"{_SIGLIP}encoder.layers."),
        (r"^tower\.", _SIGLIP),
        (r"^projector\.", f"{_PALIGEMMA}model.multi_modal_projector.linear."),
        (r"^embed_tokens\.weight", _WORDS),
        (r"^layers\.(\d+)\.vlm\.", rf"{_PALIGEMMA}model.language_model.layers.\1."),
        (r"^vlm_norm\.", f"{_PALIGEMMA}model.language_model.norm."),
        (r"^layers\.(\d+)\.expert\.", rf"{_GEMMA}model.layers.\1."),
        (r"^expert_norm\.", f"{_GEMMA}model.norm."),
        _HEADS,
    )
    older_names = (
        _HEADS,  # weights converted from openpi have no prefix
        (r"\.paligemma\.language_model\.lm_head", ".paligemma.lm_head"),
        (r"\.paligemma\.language_model\.model", ".paligemma.model.language_model"),
        (r"\.paligemma\.(vision_tower|multi_modal_projector)", r".paligemma.model.\1"),
        (r"\.vision_tower\.vision_model\.", ".vision_tower."),
        # Some files keep the tied embeddings under the head's name alone. With both, the later name wins.
        (r".*\.paligemma\.lm_head\.weight", _WORDS),
    )
    unused = (f"{_GEMMA}lm_head.weight",)
    idle_fields = ("optimizer_fused",)
    older_steps = ("delta_actions_processor",)

    def read_config(self, fields: Json) -> Json:
        if "text_tokenizer_name" in fields:
            fields["tokenizer_name"] = fields.pop("text_tokenizer_name")
        return _from_first_pi0(fields) if "proj_width" in fields else fields

    def write_config(self, fields: Json) -> Json:
        fields["text_tokenizer_name"] = fields.pop("tokenizer_name")
        if fields["centre_images"]:  # otherwise it stays, so that LeRobot refuses what it can't do
            del fields["centre_images"]
        return fields

    def extra_weights(self, config: Pi0Config, weights: Weights) -> Weights:
        words, expert_width = weights["embed_tokens.weight"], len(weights["action_in_proj.weight"])
        return {
            f"{_PALIGEMMA}lm_head.weight": words,  # LeRobot may load its embeddings from here
            **_unread_head(_GEMMA, len(words), expert_width),
        }

    def input_steps(self, config: Pi0Config, device: Json, normalizer: Json) -> list[Json]:
        return [step("pi0_new_line_processor"), _tokenizer(config), device, relative_step(config), normalizer]

    def output_steps(self, config: Pi0Config) -> list[Json]:
        return [absolute_step(config)]


class Pi05Adapter(Pi0Adapter):
    def read_config(self, fields: Json) -> Json:
        for switch in ("use_visual_memory", "use_proprioceptive_memory", "rtc_training_max_delay"):
            if fields.pop(switch, None):
                raise UserError(f"This pi0.5 has {switch}, which Paceline lacks. Use it in LeRobot.")
        return super().read_config(
            {name: value for name, value in fields.items() if not name.startswith("memory_")}
        )

    def input_steps(self, config: Pi0Config, device: Json, normalizer: Json) -> list[Json]:
        prompt = step("pi05_prepare_state_tokenizer_processor_step")
        return [relative_step(config), normalizer, prompt, _tokenizer(config), device]


def _from_first_pi0(old: Json) -> Json:
    """Up to LeRobot 0.3.3, pi0 was another port of the same model, with settings of its own."""
    fields = dict(old)
    fixed = {
        "proj_width": 1024,
        "train_state_proj": True,
        "adapt_to_pi_aloha": False,
        "use_delta_joint_actions_aloha": False,
    }
    for name, value in fixed.items():
        if (found := fields.pop(name, value)) != value:
            raise UserError(f"This older pi0 has {name}={found}, which is not implemented. Only {value} is.")
    for name in ("use_cache", "attention_implementation"):  # neither changes a result
        fields.pop(name, None)
    for before, now in (
        ("resize_imgs_with_padding", "image_resolution"),
        ("num_steps", "num_inference_steps"),
    ):
        if before in fields:
            fields[now] = fields.pop(before)
    features = (fields.get("input_features") or {}).values()
    # It padded at the top left, which makes no difference to a square.
    fields["centre_images"] = all(len({*each["shape"][1:]}) < 2 for each in features)
    return fields
