"""With the same weights, batch and noise, ACT and Diffusion are LeRobot's, and checkpoints pass both ways."""

import copy
import dataclasses

import pytest
import torch

from paceline.compat.adapters import adapter_for
from paceline.compat.policy_config import write_policy_fields
from paceline.compat.pretrained import read_pretrained, save_pretrained
from paceline.compat.robot import write_robot
from paceline.config.registry import config_class
from paceline.features import ACTION, ENV_STATE, Feature, FeatureType
from paceline.policies.features import bind_features
from paceline.rng import draw
from paceline.robot import Robot
from tests.oracle.lerobot_policies import (
    lerobot_actions,
    lerobot_batch,
    lerobot_policy,
    load_with_lerobot,
    random_numbers,
    save_with_lerobot,
)
from tests.policies.tiny import make_batch, make_config, make_features, make_stats, mean_loss

pytestmark = pytest.mark.oracle

VECTORS = make_features()
ONE_CAMERA = make_features(cameras=["top"], env_state=0)
TWO_CAMERAS = make_features(cameras=["top", "wrist"])
TWO_SIZES = ONE_CAMERA | {"observation.images.wrist": Feature(FeatureType.VISUAL, (3, 70, 33))}
QUANTILES = {"VISUAL": "IDENTITY", "STATE": "QUANTILE10", "ENV": "MIN_MAX", "ACTION": "QUANTILES"}
VARIANTS = {
    "act": ("act", VECTORS, {"n_encoder_layers": 2, "n_vae_encoder_layers": 2, "kl_weight": 3.0}),
    "act-cameras": ("act", TWO_CAMERAS, {}),
    "act-camera-sizes": ("act", TWO_SIZES, {"use_vae": False}),
    "act-pre-norm": (
        "act",
        VECTORS,
        {
            "pre_norm": True,
            "feedforward_activation": "gelu",
            "n_decoder_layers": 2,
            "normalization_mapping": QUANTILES,
        },
    ),
    "act-dilated": (
        "act",
        ONE_CAMERA,
        {"vision_backbone": "resnet50", "replace_final_stride_with_dilation": True},
    ),
    "diffusion": (
        "diffusion",
        VECTORS,
        {"horizon": 16, "down_dims": (16, 32, 64), "num_inference_steps": None},
    ),
    "diffusion-ddim": (
        "diffusion",
        VECTORS,
        {
            "noise_scheduler_type": "DDIM",
            "beta_schedule": "linear",
            "do_mask_loss_for_padding": True,
            "n_obs_steps": 3,
            "kernel_size": 3,
        },
    ),
    "diffusion-sample": (
        "diffusion",
        VECTORS,
        {
            "prediction_type": "sample",
            "use_film_scale_modulation": False,
            "clip_sample": False,
            "down_dims": (8,),
            "n_obs_steps": 1,
        },
    ),
    "diffusion-shared-crop": ("diffusion", TWO_CAMERAS, {"crop_shape": (35, 65)}),
    "diffusion-separate-batchnorm": (
        "diffusion",
        TWO_CAMERAS,
        {"use_separate_rgb_encoder_per_camera": True, "use_group_norm": False},
    ),
    "diffusion-resized": (
        "diffusion",
        ONE_CAMERA,
        {"resize_shape": (48, 44), "crop_ratio": 0.8, "crop_is_random": False},
    ),
}


def loss_draws(policy, size):
    """Our draws, and the same numbers in the order in which LeRobot asks for them."""
    draws = draw(policy.loss_draws(), seed=1, step=0, first=0, count=size)
    theirs = [draws[name] for name in ("latent", "noise", "level") if name in draws]
    if "crop" in draws:  # LeRobot has one crop for the whole batch
        draws["crop"] = torch.tensor([0.4, 0.9]).expand_as(draws["crop"])
        theirs = [torch.tensor([2]), torch.tensor([7]), *theirs]
    return draws, theirs


def our_actions(policy, processor, raw):
    draws = draw(policy.predict_draws(), seed=2, step=0, first=0, count=len(raw[ACTION]))
    with torch.no_grad():
        return processor.actions(policy.eval().predict(processor(raw), draws), raw), draws


def backbones_in_fp64(policy):
    """In fp32, one of a ResNet's many ReLUs often falls on zero's other side, and moves the gradients."""

    def to_fp32(module, inputs, output):
        return {"feature_map": output["feature_map"].float()} if isinstance(output, dict) else output.float()

    for name, module in policy.named_modules():
        if name.endswith("backbone"):
            module.double().register_forward_pre_hook(lambda module, inputs: inputs[0].double())
            module.register_forward_hook(to_fp32)
    return policy


def assert_same_loss(ours, theirs, batches):
    draws, numbers = loss_draws(ours, len(batches[0][ACTION]))
    if not ours.training:
        numbers = numbers[-2:] if ours.config.type == "diffusion" else []
    loss = mean_loss(ours, batches[0], draws)
    with random_numbers(*numbers):
        expected, _ = theirs(batches[1])
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    return loss, expected


def stored_gradients(policy):
    adapter = adapter_for(policy.config.type)
    return {
        adapter.stored_name(policy.config, name): adapter.stored_form(name, parameter.grad)
        for name, parameter in policy.named_parameters()
    }


def assert_same_gradients(ours, theirs, batches):
    for loss in assert_same_loss(ours, theirs, batches):
        loss.backward()
    expected = dict(theirs.named_parameters())
    largest = max(parameter.grad.norm() for parameter in expected.values())
    for name, grad in stored_gradients(ours).items():
        reference = expected.pop(name).grad
        error = (grad - reference).norm()
        # The second term is for gradients that are zero but for rounding, such as a bias's before a norm.
        assert error <= 1e-4 * reference.norm() + 1e-6 * largest, name
    assert not expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_policy_and_checkpoints_both_ways(variant, tmp_path):
    kind, features, fields = VARIANTS[variant]
    config, stats = make_config(kind, features, **fields), make_stats(features)
    theirs = lerobot_policy(config)
    preprocessor, postprocessor = save_with_lerobot(theirs, stats, tmp_path / "theirs")
    pretrained = read_pretrained(tmp_path / "theirs")
    ours, processor = pretrained.config.build(), pretrained.config.build_processor(pretrained.stats)
    ours.load_state_dict(pretrained.weights(ours))
    raw = make_batch(config, 3 if config.cameras else 16)  # 16 is enough for the tuned kernels to take over
    batch = lerobot_batch(config, raw)

    batches = processor(raw), preprocessor(dict(batch))
    for training in (False, True):
        assert_same_loss(ours.train(training), theirs.train(training), batches)
    assert_same_gradients(*(backbones_in_fp64(copy.deepcopy(side)) for side in (ours, theirs)), batches)

    actions, draws = our_actions(ours, processor, raw)
    save_pretrained(tmp_path / "ours", ours.config, ours.state_dict(), processor.stats)
    reloaded = load_with_lerobot(tmp_path / "ours")
    torch.testing.assert_close(reloaded[0].state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-6)
    for side in ((theirs, preprocessor, postprocessor), reloaded):
        expected = lerobot_actions(*side, batch, draws)
        assert expected.shape[1] >= config.n_action_steps
        torch.testing.assert_close(actions[:, : expected.shape[1]], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.full_size
@pytest.mark.parametrize(("kind", "size", "samples"), [("act", (480, 640), 2), ("diffusion", (96, 96), 4)])
def test_the_default_models_agree(kind, size, samples, tmp_path):
    features = make_features(cameras=["top"], size=size, state=14, env_state=0, action=14)
    fields = {"dropout": 0.0} if kind == "act" else {}
    config = bind_features(config_class(kind)(pretrained_backbone_weights=None, **fields), features)
    theirs = lerobot_policy(config)
    preprocessor, _ = save_with_lerobot(theirs, make_stats(features), tmp_path)
    pretrained, ours, raw = read_pretrained(tmp_path), config.build(), make_batch(config, samples)
    ours.load_state_dict(pretrained.weights(ours))
    batches = config.build_processor(pretrained.stats)(raw), preprocessor(lerobot_batch(config, raw))
    assert_same_loss(ours, theirs, batches)
    assert_same_gradients(backbones_in_fp64(ours), backbones_in_fp64(theirs), batches)


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_fields_defaults_and_presets_are_lerobots(kind):
    import draccus
    from lerobot.policies.factory import make_policy_config

    ours, theirs = config_class(kind)(device="cpu"), make_policy_config(kind, device="cpu", push_to_hub=False)
    expected = draccus.encode(theirs) | {"type": kind}
    assert expected.pop("use_peft") is expected.pop("trust_remote_code") is False
    assert expected.pop("optimizer_fused", None) is None
    assert write_policy_fields(ours) == {
        key: list(v) if isinstance(v, tuple) else v for key, v in expected.items()
    }

    optimizer, scheduler = theirs.get_optimizer_preset(), theirs.get_scheduler_preset()
    for preset, reference in ((ours.optimizer_preset(), optimizer), (ours.scheduler_preset(), scheduler)):
        values = (
            dataclasses.asdict(reference) | {"type": reference.type} if reference else {"type": "constant"}
        )
        assert values.pop("fused", None) is None
        assert {name: getattr(preset, name) for name in values} == values
    assert list(ours.windows().offsets[ACTION]) == theirs.action_delta_indices


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_initial_weights_have_lerobots_distribution(kind):
    import draccus
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class

    sizes = {"dim_model": 64, "dim_feedforward": 256} if kind == "act" else {"down_dims": (32, 64)}
    config = make_config(kind, ONE_CAMERA, device="cpu", **sizes)
    torch.manual_seed(0)
    theirs = get_policy_class(kind)(
        draccus.decode(PreTrainedConfig, write_policy_fields(config))
    ).state_dict()
    for name, tensor in config.build().state_dict().items():
        reference = theirs[adapter_for(kind).stored_name(config, name)]
        spread = 4 / tensor.numel() ** 0.5
        assert tensor.square().mean().sqrt().item() == pytest.approx(
            reference.square().mean().sqrt().item(), rel=spread
        ), name


def test_a_lerobot_checkpoint_keeps_its_raw_environment_state(tmp_path):
    config = make_config("act")
    modes = {key: mode for key, mode in config.normalization_mapping.items() if key != "ENV"}
    save_with_lerobot(lerobot_policy(config, normalization_mapping=modes), make_stats(VECTORS), tmp_path)
    pretrained, raw = read_pretrained(tmp_path), make_batch(config)
    assert torch.equal(pretrained.config.build_processor(pretrained.stats)(raw)[ENV_STATE], raw[ENV_STATE])


def test_a_compiled_lerobot_checkpoint_loads(tmp_path):
    theirs = lerobot_policy(make_config("diffusion"), compile_model=True)
    assert any("_orig_mod" in name for name in theirs.state_dict())
    save_with_lerobot(theirs, make_stats(VECTORS), tmp_path / "theirs")
    pretrained = read_pretrained(tmp_path / "theirs")
    weights = pretrained.weights(pretrained.config.build())
    save_pretrained(tmp_path / "ours", pretrained.config, weights, pretrained.stats)
    reloaded, _, _ = load_with_lerobot(tmp_path / "ours")
    torch.testing.assert_close(
        reloaded.diffusion.unet.state_dict(), theirs.diffusion.unet._orig_mod.state_dict()
    )


def test_lerobot_renames_and_normalizes_an_exported_camera(tmp_path):
    config, stats = make_config("act", ONE_CAMERA), make_stats(ONE_CAMERA)
    policy, raw = config.build(), make_batch(config)
    save_pretrained(tmp_path, config, policy.state_dict(), stats)
    write_robot(tmp_path, config, Robot(rename_map={"observation.images.cam": config.cameras[0]}))
    actions, draws = our_actions(policy, config.build_processor(stats), raw)
    batch = lerobot_batch(config, raw)
    batch["observation.images.cam"] = batch.pop(config.cameras[0])
    expected = lerobot_actions(*load_with_lerobot(tmp_path), batch, draws)
    torch.testing.assert_close(actions, expected, rtol=1e-4, atol=1e-4)
