"""Batched transforms against torchvision's functions, and their independence of how a batch is split."""

import pytest
import torch
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from paceline.config.dataset import ImageTransformConfig, ImageTransformsConfig
from paceline.data.transforms import base
from paceline.data.transforms.augment import BATCHED, Augmenter
from paceline.errors import UserError
from paceline.rng import draw

RAW = torch.randint(256, (6, 2, 20, 26, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
RAW[:, :, :3] = RAW[:, :, :3, :, :1]  # grey has no hue
RAW = RAW.movedim(-1, 2)
IMAGES = RAW.contiguous() / 255
REQUIRED = {
    "ColorJitter": {"brightness": 0.3, "contrast": 0.3, "saturation": 0.5, "hue": 0.1},
    "SharpnessJitter": {"sharpness": 0.5},
    "RandomAffine": {"degrees": 9, "shear": 5, "interpolation": "bilinear"},
    "RandomRotation": {"degrees": 30},
}
ALL_BATCHED = {kind: ImageTransformConfig(1, kind, REQUIRED.get(kind, {})) for kind in BATCHED}
ONE_AT_A_TIME = {
    "blur": ImageTransformConfig(1, "GaussianBlur", {"kernel_size": 3}),
    "jpeg": ImageTransformConfig(1, "JPEGCompression"),
    "crop": ImageTransformConfig(1, "RandomResizedCrop", {"size": [20, 26], "interpolation": "bicubic"}),
    "filled": ImageTransformConfig(1, "RandomAffine", {"degrees": 20, "fill": 255}),
}


def uniforms(count):
    return torch.rand(len(IMAGES), count, generator=torch.Generator().manual_seed(1))


def augment(images, first=0, step=1, device="cpu", **settings):
    augmenter = Augmenter(ImageTransformsConfig(enable=True, **settings), ["camera"])
    draws = draw(augmenter.draws(), seed=0, step=step, first=first, count=len(images))
    return augmenter({"camera": images.to(device)}, {k: v.to(device) for k, v in draws.items()})["camera"]


@pytest.mark.parametrize(
    ("kind", "name", "low", "high"),
    [
        ("ColorJitter", "brightness", 0.5, 1.5),
        ("ColorJitter", "contrast", 0.2, 1.8),
        ("ColorJitter", "saturation", 0.0, 2.0),
        ("ColorJitter", "hue", -0.5, 0.5),
        ("SharpnessJitter", "sharpness", 0.0, 2.0),
    ],
)
def test_jitters_are_torchvisions(kind, name, low, high):
    numbers = uniforms(1)
    got = BATCHED[kind](**{name: [low, high]}).apply(IMAGES, numbers)
    for image, result, (number,) in zip(IMAGES, got, numbers.tolist(), strict=True):
        wanted = getattr(tv, f"adjust_{name}")(image, low + (high - low) * number)
        torch.testing.assert_close(result, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_affine_and_rotation_are_torchvisions(mode):
    numbers = uniforms(6)
    moved = BATCHED["RandomAffine"](30, (0.2, 0.1), (0.8, 1.3), (0, 10, -20, 0), mode).apply(IMAGES, numbers)
    turned = BATCHED["RandomRotation"]((10, 50), mode).apply(IMAGES, numbers)
    for place, (turn, x, y, zoom, shear_x, shear_y) in enumerate(numbers.tolist()):
        shift = [round((2 * x - 1) * 0.2 * 26), round((2 * y - 1) * 0.1 * 20)]
        shear, how = [10 * shear_x, 20 * shear_y - 20], InterpolationMode(mode)
        wanted = tv.affine(IMAGES[place], 60 * turn - 30, shift, 0.8 + 0.5 * zoom, shear, how)
        torch.testing.assert_close(moved[place], wanted, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            turned[place], tv.rotate(IMAGES[place], 50 - 40 * turn, how), atol=1e-4, rtol=0
        )


def test_noise_is_normal_and_independent():
    grey = torch.full((6, 2, 3, 64, 64), 0.5)
    noise = ((BATCHED["GaussianNoise"]((10, 10)).apply(grey, uniforms(3)) - grey) * 25.5).flatten(1)
    assert (
        noise.mean().abs() < 0.01 and (noise.std() - 1).abs() < 0.01 and ((noise**4).mean() - 3).abs() < 0.1
    )
    assert (torch.cat([noise[:, 1:], noise[:, :-1]]).corrcoef() - torch.eye(12)).abs().max() < 0.03


@pytest.mark.parametrize("shuffled", [False, True])
def test_subsets_are_drawn_by_weight_without_replacement(shuffled):
    def stamp(digit):
        return base.Transform(0, lambda images, _: 10 * images + digit)

    numbers = torch.rand(20_000, 3, generator=torch.Generator().manual_seed(0))
    subset = base.subset([stamp(1), stamp(2), stamp(3)], [1, 1, 2], 2, shuffled)
    stamps, counts = subset.apply(torch.zeros(20_000, 1, 1, 1, 1), numbers).unique(return_counts=True)
    twelfths = {12: 1, 13: 2, 21: 1, 23: 2, 31: 3, 32: 3} if shuffled else {12: 2, 13: 5, 23: 5}
    assert dict(zip(stamps.tolist(), (counts / 20_000 * 12).tolist(), strict=True)) == pytest.approx(
        twelfths, abs=0.12
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"random_order": True}, {"tfs": ALL_BATCHED, "max_num_transforms": 8}, {"tfs": ONE_AT_A_TIME}],
    ids=["default", "random_order", "all_batched", "one_at_a_time"],
)
def test_any_split_of_a_batch_gives_the_same_images(settings, monkeypatch):
    state = torch.get_rng_state()
    whole = augment(RAW, **settings)
    parts = [augment(RAW[first:end], first, **settings) for first, end in ((0, 1), (1, 4), (4, 6))]
    torch.testing.assert_close(torch.cat(parts), whole, atol=1e-5, rtol=0)
    assert whole.min() >= 0 and whole.max() <= 1 and torch.get_rng_state().equal(state)
    for other in (IMAGES, augment(RAW, step=2, **settings)):
        assert (whole - other).abs().flatten(1).amax(1).min() > 0.01
    monkeypatch.setattr(base, "can_look_at", lambda _: False)  # as on a GPU
    torch.testing.assert_close(augment(RAW, **settings), whole, atol=1e-5, rtol=0)


def test_no_value_is_read_back_from_the_device():
    """A meta tensor has no values, so any wait for one would raise."""
    result = augment(RAW, device="meta", tfs=ALL_BATCHED, max_num_transforms=2, random_order=True)
    assert (result.shape, result.dtype) == (RAW.shape, torch.float32)


def test_a_window_shares_its_transforms_and_cameras_do_not():
    augmenter = Augmenter(ImageTransformsConfig(enable=True), ["window", "single"])
    batch = {"window": RAW[:, [0, 0]], "single": RAW[:, 0], "task": ["kept"]}
    result = augmenter(batch, draw(augmenter.draws(), seed=0, step=1, first=0, count=6))
    torch.testing.assert_close(result["window"][:, 0], result["window"][:, 1])
    assert not result["single"].allclose(result["window"][:, 0])
    assert result["task"] == ["kept"] and batch["single"].dtype == torch.uint8


@pytest.mark.parametrize(
    "config",
    [
        ImageTransformsConfig(),
        ImageTransformsConfig(enable=True, max_num_transforms=0),
        ImageTransformsConfig(enable=True, tfs={"off": ImageTransformConfig(0, "Unheard of")}),
    ],
)
def test_off_means_untouched(config):
    augmenter = Augmenter(config, ["camera"])
    assert augmenter.draws() == {} and augmenter({"camera": RAW}, {})["camera"] is RAW


def test_identity_alone():
    assert augment(RAW, tfs={"same": ImageTransformConfig()}).equal(IMAGES)


@pytest.mark.parametrize(
    ("kind", "kwargs", "problem"),
    [
        ("Colorjitter", {}, "unknown type Colorjitter"),
        ("ColorJitter", {"hue": [0.2, 0.9]}, "ascending range"),
        ("ColorJitter", {"bright": 1}, "bright"),
        ("MotionBlur", {"size": 3}, "size"),
        ("RandomAffine", {}, "degrees"),
        ("RandomCrop", {"size": 8}, "--dataset.image_size"),
        ("RandomCrop", {"size": 80}, "RandomCrop failed"),
    ],
)
def test_bad_transforms_are_refused(kind, kwargs, problem):
    with pytest.raises(UserError, match=problem):
        augment(RAW, tfs={"mine": ImageTransformConfig(1, kind, kwargs)})
