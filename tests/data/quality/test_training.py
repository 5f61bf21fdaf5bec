"""Runs with trimming and weights keep the promises, and --sample_weighting refuses what it can't honour."""

import shutil

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from paceline.config.dataset import DatasetConfig, SampleWeightingConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, SAMPLE_WEIGHT, STATE, Windows
from paceline.policies.interface import loss_sum
from tests.data.quality.robots import FPS, demonstrate, waiting, write_score
from tests.data.synthetic import write_dataset
from tests.mock_hub import serve_hub
from tests.training.support import FSDP, assert_identical, flags, loss_gap, run, run_all, update_gap, weights

WEIGHTED = [
    "--dataset.trim_idle=true",
    '--dataset.episode_weights={"2": 3}',
    "--dataset.frame_weights=[[0,2,9,0.2]]",
    "--sample_weighting.score_name=judge",
    "--sample_weighting.signal_name=progress",
    "--global_batch_size=8",
    "--optimizer.type=sgd",
    "--optimizer.lr=1e-3",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    episodes = [waiting(demonstrate(seed, length=20), before=5 * seed) for seed in range(3)]
    episodes = [each | {ENV_STATE: each[STATE][:, :2]} for each in episodes]
    root = write_dataset(tmp_path_factory.mktemp("weighted") / "data", episodes, fps=FPS)
    write_score(root, "judge")
    return root


def loss_weights(chunk=4, weighting=None, **dataset):
    asked = SampleWeightingConfig(**{"score_name": "judge", "signal_name": "progress"} | (weighting or {}))
    samples = open_dataset(DatasetConfig(**dataset), weighting=asked).samples(
        Windows({ACTION: tuple(range(chunk))})
    )
    return samples.gather(np.arange(len(samples)))[SAMPLE_WEIGHT].numpy()


def test_a_resumed_run_ends_as_an_unbroken_one_unless_its_scores_have_changed(data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    run(flags(root, tmp_path / "whole", *WEIGHTED, "--steps=12"))
    for steps in (5, 12):
        run(flags(root, tmp_path / "resumed", *WEIGHTED, f"--steps={steps}"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    write_score(root, "judge", seed=1)
    with pytest.raises(UserError, match="the data's content is not what it was"):
        run(flags(root, tmp_path / "resumed", *WEIGHTED, "--steps=13"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_the_run_is_the_same_on_any_topology(data, tmp_path, kind):
    def job(name, *extra):
        masked = ["--policy.do_mask_loss_for_padding=true", "--policy.drop_n_last_frames=0"] * (kind != "act")
        same = [*WEIGHTED, *masked, "--scheduler.type=constant", "--steps=20"]
        return flags(data, tmp_path / name, *same, *extra, kind=kind)

    run(job("start", "--steps=1", "--optimizer.lr=0"))
    run(job("one"))
    run(job("accumulated", "--batch_size=2"))
    run_all(2, [(job("ddp", "--batch_size=2"),), (job("fsdp", FSDP),)])
    for name in ("accumulated", "ddp", "fsdp"):
        assert loss_gap(tmp_path / name, tmp_path / "one") < 1e-4
        assert update_gap(tmp_path / name, tmp_path / "one", weights(tmp_path / "start")) < 1e-3


def test_a_weighted_sample_counts_by_the_mean_of_its_unpadded_losses():
    losses = torch.tensor([[1.0, 3.0, 50.0], [6.0, 70.0, 80.0]])[..., None]
    padding = losses[..., 0] > 10
    assert loss_sum(losses, {}, padding) == 10
    assert loss_sum(losses, {SAMPLE_WEIGHT: torch.tensor([0.5, 2.0])}, padding) == 0.5 * 2 + 2 * 6


def test_progress_earns_the_full_weight_and_going_backwards_none(data):
    found = loss_weights(root=str(data), episodes=[0])
    progress = pq.read_table(data / "scores/judge.parquet")["progress"].to_numpy()[: len(found)]
    gains = progress[np.minimum(np.arange(len(found)) + 4, len(found) - 1)] - progress
    assert found.mean() == pytest.approx(1)
    assert set(found[gains < 0]) == {0} and set(found[gains > 0.01]) == {found.max()}
    between = (gains >= 0) & (gains <= 0.01)
    assert np.corrcoef(found[between], gains[between])[0, 1] > 0.999


def test_a_score_is_fetched_from_the_hub(data, tmp_path):
    with serve_hub(tmp_path / "home") as hub:
        hub.publish("someone/robot", data, repo_type="dataset")
        assert (loss_weights(repo_id="someone/robot") == loss_weights(root=str(data))).all()


@pytest.mark.parametrize(
    ("weighting", "said"),
    [
        ({"score_name": None}, "The scores of .* are: judge"),
        ({"score_name": "../meta/tasks"}, "The scores of .* are: judge"),
        ({"signal_name": "speed"}, "Its signals: progress, steady, cost"),
        ({"signal_name": "cost"}, "rises with progress"),
        ({"extra_params": {"chunk": 3}}, "takes only fallback_weight"),
    ],
)
def test_what_names_no_progress_is_refused(data, weighting, said):
    with pytest.raises(UserError, match=said):
        loss_weights(root=str(data), weighting=weighting)


def test_a_score_from_before_an_episode_was_deleted_is_refused(data, tmp_path):
    path = shutil.copytree(data, tmp_path / "data") / "scores/judge.parquet"
    table = pq.read_table(path)
    pq.write_table(table.set_column(0, "index", pc.add(table["index"], 30)), path)
    with pytest.raises(UserError, match="the episodes have changed"):
        loss_weights(root=str(tmp_path / "data"))
