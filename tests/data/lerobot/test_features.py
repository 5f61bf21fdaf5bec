"""Renaming, dropping, joining and resizing, and several datasets in one run."""

import numpy as np
import pytest
import torch

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.lerobot.check import check_dataset
from paceline.features import STATE, Windows
from tests.data.support import (
    EPISODES,
    FPS,
    all_samples,
    assert_describes,
    assert_twins,
    load,
    pasted,
    refusal,
    rows_of,
    video_file,
)
from tests.data.synthetic import CAMERA, all_stats, make_episodes, write_dataset

OPENPI = {"state": STATE, "image": CAMERA, "actions": "action"}


def write(root, episodes, fps=FPS):
    return write_dataset(root, episodes, fps=fps, storage="png")


def openpi_style(root, episodes=EPISODES):
    return write(root, [{old: e[new] for old, new in OPENPI.items()} | {"task": e["task"]} for e in episodes])


def source(root, **fields):
    return MixedSourceConfig(root=str(root), **fields)


def test_openpi_names_are_mapped_by_the_printed_flag(tmp_path, clean):
    root = openpi_style(tmp_path / "data")
    message = refusal(root)
    assert "no feature named action. Candidates: actions." in message
    dataset = load(root, pasted(message)["rename_map"] | {"image": CAMERA})
    assert_twins(dataset, clean)
    assert list(dataset.robot.recordings[0][CAMERA].columns) == ["image"]


def test_groot_columns_are_joined_by_the_printed_flag(tmp_path, clean):
    def split(e):
        parts = {"state.arm": e[STATE][:, :3], "state.grip": e[STATE][:, 3], CAMERA: e[CAMERA]}
        return parts | {"action.arm": e["action"][:, :2], "action.grip": e["action"][:, 2], "task": e["task"]}

    root = write(tmp_path / "data", map(split, EPISODES))
    message = refusal(root)
    assert "Candidates: action.arm, action.grip." in message
    for flags in (pasted(message), {"concat_features": {"action": ["action.*"], STATE: ["state.*"]}}):
        dataset = load(root, **flags)
        assert_twins(dataset, clean)
    assert dataset.names("action") == ["action.arm.0", "action.arm.1", "action.grip.0"]
    assert "from state.leg, which is no numeric column" in refusal(
        root, concat_features={STATE: ["state.leg"]}
    )


def test_an_unused_state_is_pointed_out(tmp_path, notices):
    load(openpi_style(tmp_path / "data"), {"actions": "action"})
    (notice,) = notices("There is no observation.state")
    assert pasted(notice) == {"rename_map": {"actions": "action", "state": STATE}}


def test_renamed_features_keep_their_statistics_and_may_swap(v3, clean):
    dataset = load(v3, {STATE: "action", "action": STATE, CAMERA: "observation.images.left"})
    assert list(dataset.features) == ["action", "observation.images.left", STATE]
    np.testing.assert_array_equal(all_stats(dataset)["action"]["mean"], all_stats(clean)[STATE]["mean"])
    assert all_stats(dataset)["observation.images.left"]["std"].shape == (3, 1, 1)


def test_names_that_match_nothing_or_collide(v3, notices):
    assert list(load(v3, drop_features=["observation.images.*"]).features) == [STATE, "action"]
    assert "names wrist, which is no feature" in refusal(v3, drop_features=["wrist"])
    assert "the same name, action" in refusal(v3, rename_map={STATE: "action"})
    load(v3, {"pixels": CAMERA}, video_backend="torchcodec")
    assert notices("decoded with PyAV, not with torchcodec")
    assert check_dataset(DatasetConfig(root=str(v3)), rename_map={"pixels": CAMERA}).trainable
    assert notices("--rename_map names pixels")


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_resizing_is_torchvisions(v3, clean, tmp_path, cache_gb):
    from torchvision.transforms.v2.functional import resize

    dataset = load(v3, image_size=(12, 20), cache_gb=cache_gb, cache_dir=str(tmp_path / "cache"))
    assert dataset.features[CAMERA].shape == (3, 12, 20)
    wanted = resize(all_samples(clean)[CAMERA].float(), [12, 20])
    torch.testing.assert_close(all_samples(dataset)[CAMERA].float(), wanted, atol=1.01, rtol=0)


def test_datasets_of_three_kinds_equal_one_that_holds_them_all(v2, v3, tmp_path, clean):
    sources = [
        source(v2, episodes=[0]),
        source(openpi_style(tmp_path / "pi", EPISODES[1:2]), rename_map=OPENPI),
        source(v3, exclude_episodes=[0, 1]),
    ]
    dataset = load(None, sources=sources, cache_gb=1, cache_dir=str(tmp_path / "cache"))
    assert_twins(dataset, clean)


def test_weights_set_the_shares_of_the_stream(v2, v3):
    dataset = load(None, sources=[source(v2, episodes=[1], weight=3), source(v3, episodes=[2], weight=1)])
    samples = dataset.samples(Windows({"action": None}))
    tasks = samples.gather(samples.sampler(0).take(0, 48))["task"]
    assert tasks.count("pour") == 36 and tasks[:18].count("pour") < 18
    assert_describes(all_stats(dataset)["action"], rows_of(EPISODES[1:], "action"))


def test_each_dataset_holds_out_its_own_episodes(v2, v3):
    dataset = load(None, sources=[source(v2), source(v3, episodes=[0, 2])], eval_split=0.1)
    assert (dataset.num_frames, dataset.held_out.num_frames) == (12 + 12, 9 + 15 + 15)


@pytest.mark.parametrize(
    ("content", "fps", "problem"),
    [
        ({}, 30, "has 10 fps and"),
        ({"action_dim": 5}, FPS, "action has the shape [3] in"),
        ({"size": (16, 16)}, FPS, "--dataset.image_size"),
        ({"env_state": True}, FPS, "has observation.environment_state and"),
    ],
)
def test_conflicts_are_refused_by_name(v3, tmp_path, content, fps, problem):
    other = write(tmp_path / "other", make_episodes(**content), fps)
    sources = [source(v3), source(other)]
    message = refusal(None, sources=sources)
    assert problem in message and str(v3) in message and str(other) in message
    if remedy := {"size": {"image_size": (8, 8)}, "env_state": {"drop_features": ["*env*"]}}.get(
        next(iter(content), "")
    ):
        assert len(all_samples(load(None, sources=sources, **remedy))["task"]) == 72


def test_a_fault_in_one_of_several_says_where_its_remedy_goes(v2, v3):
    video_file(v2, 2).unlink()
    assert '"exclude_episodes":[2] in the entry of' in refusal(None, sources=[source(v3), source(v2)])
