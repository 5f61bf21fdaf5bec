"""Settings and features that a policy can't work with are refused, with the remedy."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType
from paceline.policies.features import bind_features
from tests.policies.tiny import make_batch, make_config, make_features, make_stats

CAMERA = make_features(cameras=["top"])
TOP, WRIST = "observation.images.top", "observation.images.wrist"


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("act", {"n_obs_steps": 2}, "n_obs_steps=2"),
        ("act", {"n_action_steps": 7}, "n_action_steps=6 or fewer"),
        ("act", {"temporal_ensemble_coeff": 0.01}, "n_action_steps=1"),
        ("act", {"n_heads": 3}, "multiple"),
        ("act", {"dim_model": 18}, "multiple of 4"),
        ("act", {"dropout": 1.0}, "dropout"),
        ("act", {"feedforward_activation": "glu"}, "relu, gelu"),
        ("act", {"vision_backbone": "vit"}, "resnet18"),
        ("act", {"replace_final_stride_with_dilation": True}, "resnet50"),
        ("act", {"pretrained_backbone_weights": "ResNet50_Weights.IMAGENET1K_V1"}, "ResNet18_Weights"),
        ("act", {"normalization_mapping": {"STATE": "MINMAX"}}, "MIN_MAX"),
        ("diffusion", {"horizon": 10}, "multiple of 4"),
        ("diffusion", {"n_action_steps": 8}, "the 7 actions"),
        ("diffusion", {"down_dims": ()}, "down_dims"),
        ("diffusion", {"down_dims": (12, 16)}, "multiple of 8"),
        ("diffusion", {"kernel_size": 4}, "odd"),
        ("diffusion", {"diffusion_step_embed_dim": 9}, "even"),
        ("diffusion", {"num_inference_steps": 11}, "10 or fewer"),
        ("diffusion", {"noise_scheduler_type": "DDIM", "beta_schedule": "sigmoid"}, "linear"),
        ("diffusion", {"crop_shape": (41, 8)}, "40×72"),
        ("diffusion", {"crop_ratio": 0.9}, "resize_shape"),
        ("diffusion", {"resize_shape": (32, 32), "crop_shape": (30, 30)}, "crop_ratio"),
        ("diffusion", {"pretrained_backbone_weights": "DEFAULT"}, "weights=null"),
    ],
)
def test_bad_settings(kind, fields, message):
    with pytest.raises(UserError, match=message):
        make_config(kind, CAMERA, **fields)


@pytest.mark.parametrize(
    ("kind", "features", "message"),
    [
        ("act", make_features(env_state=0), "needs a camera"),
        ("act", CAMERA | {TOP: Feature(FeatureType.VISUAL, (1, 8, 8))}, "ResNet reads"),
        ("diffusion", make_features(state=0), "needs observation.state"),
        ("diffusion", CAMERA | {WRIST: Feature(FeatureType.VISUAL, (3, 8, 8))}, "one size"),
    ],
)
def test_bad_features(kind, features, message):
    with pytest.raises(UserError, match=message):
        make_config(kind, features)


@pytest.mark.parametrize(("kind", "mode"), [("act", "MEAN_STD"), ("diffusion", "MIN_MAX")])
def test_a_new_run_reads_what_it_can_use_and_normalizes_the_environment(kind, mode):
    config = make_config(kind, make_features() | {"observation.effort": Feature(FeatureType.STATE, (3,))})
    assert list(config.input_features) == [STATE, ENV_STATE]
    assert config.normalization_mapping["ENV"] == mode


def pretrained(**features):
    return replace(make_config("act", make_features(**features)), pretrained_path="base")


def test_the_suggested_rename_map_works_and_keeps_the_users_own_entries():
    base = pretrained(cameras=["top", "wrist", "side"])
    data = make_features(cameras=["left_wrist", "front", "side"])
    with pytest.raises(UserError) as refusal:
        bind_features(base, data, rename_map={"cam": "observation.images.front", "x": STATE})
    (flag,) = shlex.split(str(refusal.value).splitlines()[-1])
    suggestion = json.loads(flag.removeprefix("--rename_map="))
    assert suggestion == {"cam": TOP, "x": STATE, "observation.images.left_wrist": WRIST}
    renames = suggestion | {"observation.images.front": TOP}
    assert bind_features(base, {renames.get(key, key): each for key, each in data.items()}) == base


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        (["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"], ["left_wrist_0_rgb", "base_0_rgb"]),
        (["cam_high", "gripper"], ["gripper", "cam_high"]),
    ],
)
def test_cameras_pair_by_words_then_by_mount(base, expected):
    key = "observation.images.{}".format
    with pytest.raises(UserError) as refusal:
        bind_features(pretrained(cameras=base), make_features(cameras=["wrist", "front"]))
    suggestion = json.loads(shlex.split(str(refusal.value).partition("--rename_map=")[2])[0])
    assert [suggestion[key("wrist")], suggestion[key("front")]] == [key(name) for name in expected]


def test_fewer_cameras_are_accepted_but_not_none(caplog):
    base = pretrained(cameras=["top", "wrist"])
    assert bind_features(base, make_features(cameras=["wrist"])).cameras == [WRIST]
    assert TOP in caplog.text
    with pytest.raises(UserError, match=TOP):
        bind_features(base, make_features())


def test_a_new_policy_gets_every_camera_that_it_names():
    config = make_config("act", make_features(cameras=["top", "wrist"]))
    with pytest.raises(UserError, match=f"input_features names {TOP}"):
        bind_features(config, make_features(cameras=["wrist"]))


def test_another_size_needs_asking():
    with pytest.raises(UserError, match=r"action has the shape \(4,\).*\(2,\).*restart_resized"):
        bind_features(pretrained(), make_features(action=4))
    assert bind_features(pretrained(), make_features(action=4), allow_new_sizes=True).action_dim == 4
    with pytest.raises(UserError, match="input_features"):
        bind_features(make_config("act"), make_features(state=4))


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10", "IDENTITY"])
def test_the_processor_inverts_actions_and_leaves_its_input_alone(mode):
    config = make_config(
        "act", CAMERA, normalization_mapping=dict.fromkeys(["STATE", "VISUAL", "ACTION"], mode)
    )
    processor, raw = config.build_processor(make_stats(CAMERA)), make_batch(config)
    floats = raw | {TOP: raw[TOP] / 255}
    batch = processor(floats)
    assert torch.equal(batch[ACTION], raw[ACTION]) == (mode == "IDENTITY")
    assert torch.equal(batch[TOP], processor(raw)[TOP])
    assert torch.equal(floats[TOP], raw[TOP] / 255)
    assert batch["task"] == raw["task"]
    torch.testing.assert_close(processor.actions(batch[ACTION], raw), make_batch(config)[ACTION])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "'mean' is missing"),
        ({"mean": np.zeros(4), "std": np.ones(4)}, "shape"),
        ({"mean": np.zeros(3), "std": np.full(3, np.nan)}, "'std' is not finite"),
    ],
)
def test_a_feature_is_never_left_unnormalized(state, message):
    with pytest.raises(UserError, match=f"{STATE}.*{message}.*--finetune.stats=dataset"):
        make_config("act").build_processor(make_stats(make_features()) | {STATE: state})


def test_a_type_without_a_mode_is_refused():
    with pytest.raises(UserError, match="no entry for ACTION"):
        make_config("act", normalization_mapping={"STATE": "IDENTITY"}).build_processor({})
