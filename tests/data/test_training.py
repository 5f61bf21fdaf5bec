"""The dataset flags, typed as a user would, through the real engine."""

import contextlib
import json
import shutil
from unittest import mock

import pytest

from paceline.data.lerobot.samples import LeRobotSamples
from paceline.data.media.video import open_video
from paceline.errors import UserError
from tests.data.support import pasted, shared, video_file
from tests.data.synthetic import CAMERA
from tests.training.support import AUGMENT, assert_identical, flags, run, run_all, series


@pytest.fixture
def mixed(v2, png, tmp_path):
    sources = [
        {"root": str(v2), "weight": 3, "episodes": [1]},
        {"root": str(png), "weight": 1, "episodes": [0]},
    ]
    extra = (
        f"--dataset.sources={json.dumps(sources)}",
        "--dataset.image_size=[24,24]",
        f"--dataset.cache_dir={tmp_path / 'cache'}",
        '--dataset.image_transforms.tfs={"noise": {"type": "GaussianNoise", "kwargs": {"std": [2, 8]}}}',
        AUGMENT,
        "--global_batch_size=8",
    )
    return lambda name, *more: flags(None, tmp_path / name, *extra, *more)[1:]


def test_a_weighted_mix_resumes_bit_for_bit(mixed, tmp_path):
    run(mixed("whole"))
    run(mixed("resumed", "--steps=2"))
    run(mixed("resumed", "--dataset.cache_gb=0"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    config = json.loads((tmp_path / "whole/checkpoints/last/pretrained_model/config.json").read_text())
    assert config["input_features"][CAMERA]["shape"] == [3, 24, 24]


def test_a_weighted_mix_is_the_same_on_two_ranks(mixed, tmp_path):
    run(mixed("one"))
    run_all(2, [(mixed("two"),)])
    assert series(tmp_path / "two") == pytest.approx(series(tmp_path / "one"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pusht", "pusht_keypoints", "pusht_png_v30", "g1_v30", "cr5_v21", "gr1_v20"]
)
def test_real_datasets_train(tmp_path, name):
    extra = ["--steps=2", "--batch_size=2", "--dataset.cache_gb=0", "--dataset.image_size=[48,64]"]
    if name == "gr1_v20":
        extra.append('--dataset.drop_features=["observation.images.egoview"]')
    run(flags(shared(name), tmp_path / "run", *extra))
    assert all(0 < loss < 1000 for loss in series(tmp_path / "run"))


def test_a_damaged_frame_loses_no_step_and_the_run_goes_on_as_it_is_told(v2, tmp_path, capsys):
    """The cache comes upon the frame before any batch does, which mustn't upset the validation in between."""
    root = shutil.copytree(v2, tmp_path / "data")
    packets = open_video(video_file(root, 1))[0]
    with video_file(root, 1).open("r+b") as file:
        file.seek(int(packets.offsets[-1]))
        file.write(b"\xff" * int(packets.sizes[-1]))

    @contextlib.contextmanager
    def filled_first():
        prepare = LeRobotSamples.prepare
        with mock.patch.object(LeRobotSamples, "prepare", lambda s: (prepare(s), list(s.fill(0, 1)))):
            yield

    extra = [
        "--dataset.eval_episodes=[0]",
        "--max_eval_samples=1",
        "--batch_size=2",
    ]
    command = flags(root, tmp_path / "run", *extra, f"--dataset.cache_dir={tmp_path / 'cache'}")
    with pytest.raises(UserError, match="is damaged") as caught:
        run([*command, "--eval_steps=1"], filled_first)
    said = capsys.readouterr().err
    assert "Step 2 is saved" in said and "add --allow_changes=true" in said
    assert pasted(str(caught.value)) == {"exclude_episodes": [1]}
    run([*command, "--dataset.exclude_episodes=[1]", "--allow_changes=true"])
    assert len(series(tmp_path / "run")) == 6
