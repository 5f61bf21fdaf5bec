"""What the flags of each policy do."""

import math

from pytest import approx

from tests.cli.effects.lab import (
    actions,
    code,
    distance,
    has,
    logged,
    loss,
    new,
    on,
    rates,
    said,
    shape,
    shrinkage,
    slowly,
    stride,
    table,
    trains,
)

ACT, ACT_CAMERAS = new("act", "vectors"), new("act", "cameras")
DIFFUSION, DIFFUSION_CAMERAS = new("diffusion", "vectors"), new("diffusion", "cameras")
MIN_MAX = "--policy.normalization_mapping='{VISUAL: IDENTITY, STATE: IDENTITY, ACTION: MIN_MAX}'"
ONE_CAMERA = """--policy.input_features='{observation.state: {type: STATE, shape: [4]},
    observation.images.top: {type: VISUAL, shape: [3, 40, 40]}}'"""
OTHER_ACTION = "--policy.output_features='{action: {type: ACTION, shape: [7]}}'"


def near(value):
    """A step of 1e-6 is only some hundred roundings of a weight in fp32."""
    return approx(value, rel=0.02)


def backbone_and_rest(run):
    return stride("backbone")(run), stride(but="backbone")(run)


def compiled(name):
    return lambda run: next((call[name] for call in run.calls["compile"]), None)


def recomputes(run):
    return bool(run.calls["recompute"])


def starts_from_ones(run):
    return any("backbone" in name and w.ndim == 4 and bool((w > 0).all()) for name, w in run.weights.items())


def common(base, with_cameras):
    relative = f"{base} --policy.use_relative_actions=true --policy.relative_exclude_joints=[_0]"
    return [
        *table(
            relative,
            ("--policy.relative_exclude_joints=[_1]", said("stay absolute: joint_1."), True),
            ("--policy.action_feature_names=[a,b,c_0]", loss),
        ),
        *table(
            base,
            ("--policy.n_action_steps=2", actions),
            (MIN_MAX, loss),
            ("--policy.use_relative_actions=true", loss),
            ("--policy.dtype=bfloat16", loss),
            (OTHER_ACTION, said("action has the shape (3,) in the data and (7,) in the policy"), True),
        ),
        *table(
            with_cameras,
            (ONE_CAMERA, said("The policy doesn't read observation.images.wrist"), True),
        ),
    ]


def resnet(base):
    return table(
        base,
        (
            "--policy.vision_backbone=resnet34",
            lambda run: has("layer3.5.")(run) or has("backbone.6.5.")(run),
            True,
        ),
        ("--policy.pretrained_backbone_weights=me/resnet", starts_from_ones, True),
    )


def adam(base, clip_norm):
    """`base` takes its first step at the peak rate. Under a huge epsilon, that is rate × gradient / epsilon."""
    fast = f"{base} --policy.optimizer_lr=1"
    step = lambda run: distance(run) / min(run.rows[0]["grad_norm"], clip_norm)  # noqa: E731
    return [
        *table(
            f"{base} --policy.optimizer_eps=1e-12",
            ("--policy.optimizer_lr=3e-3", stride(), near(3e-3)),
        ),
        *table(
            f"{fast} --policy.optimizer_weight_decay=0",
            ("--policy.optimizer_eps=100", step, near(0.01)),
        ),
        *table(f"{base} --steps=2", ("--policy.optimizer_betas=[0.1,0.2]", distance)),
    ]


RATES = "--policy.optimizer_lr=1e-4 --policy.optimizer_lr_backbone=1e-6"
WARM_UP = (
    "--scheduler.type=cosine_decay_with_warmup --scheduler.num_warmup_steps=1 --scheduler.num_decay_steps=1"
)
ACT_EFFECTS = [
    *common(ACT, ACT_CAMERAS),
    *resnet(ACT_CAMERAS),
    *table(
        ACT,
        ("--policy.n_obs_steps=2", code, 2),
        ("--policy.chunk_size=5", shape("decoder_pos_embed.weight"), (5, 16)),
        ("--policy.dim_model=24", shape("action_head.weight"), (3, 24)),
        ("--policy.dim_feedforward=20", shape("linear1.weight"), (20, 16)),
        ("--policy.n_encoder_layers=2", has("model.encoder.layers.1."), True),
        ("--policy.n_decoder_layers=2", has("model.decoder.layers.1."), True),
        ("--policy.n_vae_encoder_layers=2", has("vae_encoder.layers.1."), True),
        ("--policy.latent_dim=3", shape("latent_input_proj.weight"), (16, 3)),
        ("--policy.use_vae=false", logged("loss/kl"), []),
        ("--policy.pre_norm=true", loss),
        ("--policy.n_heads=4", loss),
        ("--policy.feedforward_activation=gelu", loss),
        ("--policy.dropout=0.5", loss),
        (
            "--policy.kl_weight=3",
            lambda run: [(r["loss"] - r["loss/l1"]) / r["loss/kl"] for r in run.rows],
            near([3]),
        ),
        ("--policy.optimizer_lr=1e-3", stride(), near(1e-3)),
        ("--policy.optimizer_weight_decay=1e4", shrinkage, near(0.1)),
    ),
    *table(f"{ACT} --policy.n_action_steps=1", ("--policy.temporal_ensemble_coeff=0.1", actions)),
    *table(
        ACT_CAMERAS,
        (RATES, backbone_and_rest, near((1e-6, 1e-4))),
        ("--policy.optimizer_lr=1e-4", backbone_and_rest, near((1e-5, 1e-4))),
        ("--optimizer.lr=1e-4", backbone_and_rest, near((1e-5, 1e-4))),
        ("--optimizer.lr=1e-4 --policy.optimizer_lr_backbone=1e-6", backbone_and_rest, near((1e-6, 1e-4))),
    ),
    *table(f"{ACT_CAMERAS} {WARM_UP} --scheduler.decay_lr=0", (RATES, backbone_and_rest, near((5e-7, 5e-5)))),
    *table(f"train --policy.path=act {on('cameras')}", (RATES, backbone_and_rest, near((1e-6, 1e-4)))),
    *table(
        f"{ACT_CAMERAS} --policy.vision_backbone=resnet50",
        ("--policy.replace_final_stride_with_dilation=true", loss),
    ),
]

LINEAR = f"{DIFFUSION} --policy.beta_schedule=linear"
CROPPED = f"{DIFFUSION_CAMERAS} --policy.crop_shape=[34,34]"
UNWARMED = f"{DIFFUSION} --policy.scheduler_warmup_steps=0"
DIFFUSION_EFFECTS = [
    *common(DIFFUSION, DIFFUSION_CAMERAS),
    *resnet(f"{DIFFUSION_CAMERAS} --policy.use_group_norm=false"),
    *adam(UNWARMED, clip_norm=10),
    *table(
        DIFFUSION,
        ("--policy.n_obs_steps=3", shape("cond_encoder.1.weight"), (16, 8 + 3 * (4 + 5))),
        ("--policy.horizon=12", loss),
        ("--policy.drop_n_last_frames=3", logged("epochs"), approx([8 / (36 - 3 * 3)])),
        ("--policy.down_dims=[16,24]", shape("final_conv.1.weight"), (3, 16, 1)),
        ("--policy.kernel_size=3", shape("final_conv.0.block.0.weight"), (8, 8, 3)),
        ("--policy.n_groups=4", loss),
        ("--policy.diffusion_step_embed_dim=6", shape("diffusion_step_encoder.1.weight"), (24, 6)),
        ("--policy.use_film_scale_modulation=false", shape("cond_encoder.1.bias"), (8,)),
        ("--policy.gradient_checkpointing=true", recomputes, True),
        ("--policy.compile_model=true", compiled("backend"), "inductor"),
        ("--policy.noise_scheduler_type=DDIM", actions),
        ("--policy.num_train_timesteps=20", loss),
        ("--policy.beta_schedule=linear", loss),
        ("--policy.prediction_type=sample", loss),
        ("--policy.clip_sample=false", actions),
        ("--policy.clip_sample_range=0", lambda run: len(set(map(tuple, actions(run)))), 1),
        ("--policy.num_inference_steps=5", actions),
        ("--policy.sampling_temperature=0.5", actions),
        ("--policy.do_mask_loss_for_padding=true", loss),
        ("--policy.loss_type=l1", loss),
        ("--policy.training_noise_scale=2", loss),
    ),
    *table(LINEAR, ("--policy.beta_start=0.01", loss), ("--policy.beta_end=0.2", loss)),
    *table(
        f"{DIFFUSION} --policy.compile_model=true",
        ("--policy.compile_mode=max-autotune", compiled("mode"), "max-autotune-no-cudagraphs"),
    ),
    *table(UNWARMED, ("--policy.optimizer_weight_decay=1e4", lambda run: shrinkage(run) > 1e-4, True)),
    *table(
        f"{UNWARMED} --steps=4",
        ("--policy.scheduler_name=linear", rates, approx([1e-4, 7.5e-5, 5e-5, 2.5e-5])),
    ),
    *table(f"{DIFFUSION} --steps=2", ("--policy.scheduler_warmup_steps=4", rates, approx([0, 2.5e-5]))),
    *table(
        DIFFUSION_CAMERAS,
        ("--policy.resize_shape=[48,48]", loss),
        ("--policy.crop_shape=[34,34]", loss),
        ("--policy.use_group_norm=false", has("running_mean"), True),
        ("--policy.spatial_softmax_num_keypoints=3", shape("rgb_encoder.out.weight"), (6, 6)),
        ("--policy.use_separate_rgb_encoder_per_camera=true", has("rgb_encoder.1."), True),
    ),
    *table(CROPPED, ("--policy.crop_is_random=false", loss)),
    *table(f"{DIFFUSION_CAMERAS} --policy.resize_shape=[48,48]", ("--policy.crop_ratio=0.8", loss)),
]


def cosine(peak, final, progress):
    return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2


def flow(base, peak, clip_norm):
    """What the three VLAs share. In a run this short, the schedule has no warm-up."""
    plain = f"{base} --policy.optimizer_lr=1 --policy.optimizer_weight_decay=0 --policy.optimizer_eps=100"
    short = f"{base} --steps=2 --policy.scheduler_decay_steps=2"
    return [
        *common(base, base),
        *adam(base, clip_norm),
        *table(
            base,
            ("--policy.n_obs_steps=2", code, 2),
            ("--policy.rtc_config='{execution_horizon: 0}'", code, 2),
            ("--policy.chunk_size=5", loss),
            ("--policy.max_state_dim=3", said("at most --policy.max_state_dim=3 values"), True),
            ("--policy.max_action_dim=6", shape("action_out_proj.bias"), (6,)),
            ("--policy.tokenizer_max_length=2", loss),
            ("--policy.min_period=0.1", logged("grad_norm")),
            ("--policy.max_period=9", logged("grad_norm")),
            ("--policy.compile_model=true", compiled("mode"), "max-autotune-no-cudagraphs"),
            (f"--policy.optimizer_weight_decay={0.1 / peak}", shrinkage, near(0.1)),
        ),
        *table(plain, ("--policy.optimizer_grad_clip_norm=0.1", distance, near(1e-3))),
        *table(
            f"{base} --policy.compile_model=true",
            ("--policy.compile_mode=default", compiled("mode"), "default"),
        ),
        *table(short, ("--policy.scheduler_warmup_steps=3", rates, approx([peak / 4, peak / 2]))),
        *table(
            f"{base} --steps=2 --policy.scheduler_warmup_steps=0",
            ("--policy.scheduler_decay_steps=1", rates, approx([peak, 2.5e-6])),
            ("--policy.scheduler_decay_lr=1e-5", rates, approx([peak, cosine(peak, 1e-5, 0.5)])),
        ),
    ]


def padding(run):
    steps = run.json("checkpoints/last/pretrained_model/policy_preprocessor.json")["steps"]
    return next(step["config"]["padding"] for step in steps if "padding" in step["config"])


def first_embedding(run):
    return next(float(w[0, 0]) for name, w in run.weights.items() if name.endswith("embed_tokens.weight"))


SMOLVLA = new("smolvla", "cameras") + " --policy.load_vlm_weights=true"
WHOLE = f"{SMOLVLA} --policy.train_expert_only=false"
SMOLVLA_EFFECTS = [
    *slowly(flow(SMOLVLA, peak=1e-4, clip_norm=10)),
    *table(
        SMOLVLA,
        ("--policy.vlm_model_name=./wide_vlm", shape("state_proj.bias"), (48,)),
        ("--policy.train_expert_only=false", trains("text_model.layers.0."), True),
        ("--policy.train_state_proj=false", trains("state_proj"), False),
        ("--policy.num_vlm_layers=2", has("text_model.layers.2."), False),
        ("--policy.num_expert_layers=2", code, 2),
        ("--policy.expert_width_multiplier=0.5", shape("action_in_proj.bias"), (16,)),
        ("--policy.attention_mode=self_attn", loss),
        ("--policy.self_attn_every_n_layers=3", loss),
        ("--policy.resize_imgs_with_padding=[16,16]", loss),
        ("--policy.add_image_special_tokens=true", loss),
        ("--policy.num_steps=2", actions),
        ("--policy.pad_language_to=max_length", padding, "max_length"),
        ("--policy.prefix_length=99", said("--policy.prefix_length has no effect"), True),
        ("--policy.use_cache=false", code, 2),
        ("--policy.adapt_to_pi_aloha=true", code, 2),
        ("--policy.use_delta_joint_actions_aloha=true", code, 2),
    ),
    *table(f"{SMOLVLA} --policy.add_image_special_tokens=true", ("--policy.empty_cameras=1", loss)),
    *table(WHOLE, ("--policy.freeze_vision_encoder=false", trains("vision_model"), True)),
    *table(f"{WHOLE} --policy.freeze_vision_encoder=false", ("--policy.load_vlm_weights=false", loss)),
]


def paligemma(kind):
    base = new(kind, "oblong")
    return [
        *flow(new(kind, "cameras"), peak=2.5e-5, clip_norm=1),
        *table(
            base,
            ("--policy.paligemma_variant=gemma_2b", said("Use one of: gemma_300m, gemma_2b"), True),
            ("--policy.action_expert_variant=gemma_300m", said("Use one of: dummy"), True),
            ("--policy.tokenizer_name=./wide_vlm", loss),
            ("--policy.centre_images=false", loss),
            ("--policy.gradient_checkpointing=true", recomputes, True),
            ("--policy.image_resolution=[42,42]", shape("position_embedding.weight"), (9, 32)),
            ("--policy.num_inference_steps=2", actions),
            ("--policy.time_sampling_beta_alpha=3", loss),
            ("--policy.time_sampling_beta_beta=2", code, 2),
            ("--policy.time_sampling_scale=0.5", loss),
            ("--policy.time_sampling_offset=0.1", loss),
            ("--policy.empty_cameras=1", said("--policy.empty_cameras has no effect"), True),
        ),
        *table(
            f"train --policy.path={kind} {on('cameras')}",
            ("--policy.freeze_vision_encoder=true", trains("vision_tower"), False),
            ("--policy.train_expert_only=true", trains("paligemma.model"), False),
        ),
    ]


EFFECTS = {
    "act": ACT_EFFECTS,
    "diffusion": DIFFUSION_EFFECTS,
    "smolvla": SMOLVLA_EFFECTS,
    "pi0": slowly(paligemma("pi0")),
    "pi05": slowly(paligemma("pi05")),
}
