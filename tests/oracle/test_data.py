"""Our samples, statistics and transforms against LeRobot's."""

import numpy as np
import pytest
import torch

from paceline.compat.settings.flags import NO_EFFECT
from paceline.data.lerobot.writer import Encoding
from paceline.data.statistics import MOMENTS
from paceline.data.transforms.augment import BATCHED
from paceline.features import FeatureType, Windows, pad_key
from tests.data.support import load, shared
from tests.data.synthetic import CAMERA, all_stats, make_dataset

pytestmark = pytest.mark.oracle

WRIST = "observation.images.wrist"
B_FRAMES = {"g": "10", "bf": "3", "x264-params": "b-adapt=0"}
GENERATED = {
    "video": {"cameras": (CAMERA, WRIST), "size": (32, 48), "tasks": ("stack", "pour")},
    "png": {"storage": "png", "size": (17, 23)},
    "state": {"cameras": (), "env_state": True},
    "b_frames": {"encoding": Encoding(options=B_FRAMES)},
}


def compare(root, tmp_path, *, episodes=None, backend="torchcodec", count=12):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    # Only the small ones are worth caching here.
    ours = load(
        root, episodes=episodes, use_imagenet_stats=False, cache_gb=0.02, cache_dir=str(tmp_path / "c")
    )
    offsets = {key: tuple(range(-1, 7)) if key == "action" else (-1, 0) for key in ours.features}
    deltas = {key: [offset / ours.fps for offset in window] for key, window in offsets.items()}
    theirs = LeRobotDataset("a/b", root, episodes=episodes, delta_timestamps=deltas, video_backend=backend)
    samples = ours.samples(Windows(offsets))
    assert (len(samples), ours.num_episodes, ours.fps) == (len(theirs), theirs.num_episodes, theirs.fps)

    indices = np.unique(np.linspace(0, len(samples) - 1, count).astype(int))
    decoded = samples.gather(indices)
    samples.prepare()
    for batch in (decoded, samples.gather(indices)):
        for place, index in enumerate(indices.tolist()):
            item = theirs[index]
            assert batch["task"][place] == item["task"]
            for key, feature in ours.features.items():
                value = batch[key][place] / (255 if feature.type is FeatureType.VISUAL else 1)
                torch.testing.assert_close(value, item[key], atol=1e-4, rtol=0)
                assert torch.equal(batch[pad_key(key)][place], item[pad_key(key)])
    for key, feature in ours.features.items():
        if feature.type is FeatureType.VISUAL:
            frames = torch.stack([theirs[index][key][-1] for index in indices.tolist()])
            compare_camera_stats(all_stats(ours)[key], theirs.meta.stats[key], frames)
        else:
            rows = np.asarray(theirs.hf_dataset.with_format("numpy")[key][:], dtype=np.float64)
            # Stored quantiles are pooled from each episode's, so ours come from the rows.
            wanted = {
                f"q{percent:02}": np.percentile(rows, percent, axis=0) for percent in (1, 10, 50, 90, 99)
            }
            wanted |= {name: theirs.meta.stats[key][name] for name in MOMENTS}
            for name, values in wanted.items():
                np.testing.assert_allclose(all_stats(ours)[key][name], values, atol=1e-4, rtol=0)


def compare_camera_stats(ours, stored, frames):
    """Ours are the stored ones, unless they describe the frames that LeRobot decodes better."""
    if not all(np.allclose(ours[name], stored[name], atol=1e-4, rtol=0) for name in MOMENTS):
        seen = {"mean": frames.mean((0, 2, 3)).numpy(), "std": frames.std((0, 2, 3)).numpy()}
        own, theirs = (
            max(np.abs(np.ravel(each[n]) - seen[n]).max() for n in seen) for each in (ours, stored)
        )
        assert own < theirs / 2


@pytest.mark.parametrize("name", GENERATED)
def test_lerobot_reads_what_we_write_as_we_do(tmp_path, name):
    compare(make_dataset(tmp_path / "data", **GENERATED[name]), tmp_path, count=36)


def test_episode_subset_with_the_pyav_backend(tmp_path):
    compare(make_dataset(tmp_path / "data"), tmp_path, episodes=[0, 2], backend="pyav", count=27)


@pytest.mark.parametrize("tags", ["colormatrix=bt709", "colormatrix=bt709:fullrange=on", "fullrange=on"])
def test_colour_tags_are_obeyed(tmp_path, tags):
    compare(make_dataset(tmp_path / "data", encoding=Encoding(options={"x264-params": tags})), tmp_path)


@pytest.mark.parametrize("name", ["pusht", "pusht_keypoints", "pusht_png_v30", "g1_v30"])
def test_real_datasets(tmp_path, name):
    compare(shared(name), tmp_path)


def test_default_transforms_are_lerobots():
    import json
    from dataclasses import asdict

    from lerobot.transforms import ImageTransformsConfig as Theirs

    from paceline.config.dataset import ImageTransformsConfig

    theirs = {k: v for k, v in asdict(Theirs()).items() if f"dataset.image_transforms.{k}" not in NO_EFFECT}
    assert json.dumps(asdict(ImageTransformsConfig())) == json.dumps(theirs)


@pytest.mark.parametrize(
    ("kind", "uniforms", "params"),
    [
        ("GammaCorrection", [0.75], {"gamma": 2**0.5}),
        ("MotionBlur", [0.5, 0.1], {"kernel_size": 7, "angle": 36.0}),
        ("MotionBlur", [0.99, 0.7], {"kernel_size": 11, "angle": 252.0}),
        (
            "RandomShadow",
            [0.4, 0.3, 0.5, 0.2],
            {"width": 1.4 / 3, "start": 0.3, "opacity": 0.45, "direction": -1},
        ),
        (
            "GaussianPatchBrightness",
            [0.3, 0.2, 0.7, 0.5, 0.25, 0.9, 0.1, 0.25, 0.75] + [0.5] * 8,
            {"centers": [[0.2, 0.7], [0.9, 0.1]], "sigmas": [0.15, 0.1], "factors": [0.7, 1.3]},
        ),
        (
            "CoarseDropout",
            [0.2, 0.9, 0.3, 0.8, 0.6, 0.1, 0.9, 0.5, 0.2] + [0.5] * 24,
            {"sizes": [[0.063, 0.056], [0.007, 0.035]], "positions": [[0.3, 0.6], [0.9, 0.2]]},
        ),
    ],
)
def test_lerobots_own_transforms(kind, uniforms, params):
    from lerobot.transforms import transforms

    images = torch.rand(1, 2, 3, 40, 52, generator=torch.Generator().manual_seed(0))
    batched = {name: torch.tensor([value]) for name, value in (params | {"valid": [True, True]}).items()}
    wanted = getattr(transforms, f"Batched{kind}")().transform(images, batched)[0]
    torch.testing.assert_close(
        BATCHED[kind]().apply(images, torch.tensor([uniforms]))[0], wanted, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kelvins", range(3000, 15001, 1500))
def test_planckian_gains_follow_lerobots_table(kelvins):
    """Ours are a fitted curve, so they agree to within a level of 255 and not to rounding."""
    from lerobot.transforms.transforms import BatchedPlanckianJitter

    images = torch.full((1, 1, 3, 2, 2), 0.5)
    got = BATCHED["PlanckianJitter"](kelvins).apply(images, torch.zeros(1, 1))
    torch.testing.assert_close(got, BatchedPlanckianJitter(kelvins)(images), atol=1 / 255, rtol=0)
