"""--sample_weighting against LeRobot's, on scores that LeRobot wrote."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.compat.pretrained import save_pretrained
from paceline.config.dataset import DatasetConfig, SampleWeightingConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.features import ACTION, SAMPLE_WEIGHT, TASK, Windows, pad_key
from tests.data.synthetic import make_dataset
from tests.oracle.test_vlas import assert_near, load_here, load_in_lerobot, narrow_config
from tests.policies.vla.tiny import make_draws, make_stats, raw_batch, scrambled, write_vlm
from tests.training.support import flags, run

pytestmark = pytest.mark.oracle

NAMED = {"score_name": "judge", "signal_name": "judge.progress"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Episode 1 isn't scored, episode 2 only at some frames, and one value of episode 3 is NaN."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.rewards.scoring import FrameSignals, SignalDescriptor, score_dataset

    def score_episode(dataset, episode):
        frames = np.arange(0, 34, 2) if episode == 2 else np.arange(40)
        progress = np.random.default_rng(episode).normal(0.001, 0.004, len(frames)).cumsum()
        progress[7] = np.nan if episode == 3 else progress[7]
        return FrameSignals(frames, {"judge.progress": progress.astype(np.float32)})

    root = make_dataset(
        tmp_path_factory.mktemp("scored") / "data", lengths=(40,) * 5, cameras=(), env_state=True
    )
    signals = {"judge.progress": SignalDescriptor("How far along", greater_is_better=True, allow_nan=True)}
    scorer = SimpleNamespace(name="judge", provenance={}, descriptors=signals, score_episode=score_episode)
    score_dataset(LeRobotDataset("a/b", root), scorer, episodes=[0, 2, 3, 4])
    return root


@pytest.mark.parametrize(
    ("chunk", "episodes", "settings"),
    [
        (6, None, {}),
        (5, [1, 2, 4], {"kappa": 0.004, "extra_params": {"fallback_weight": 0.3}}),
        (50, None, {"epsilon": 0.02}),
    ],
)
def test_each_frames_weight(root, chunk, episodes, settings):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.utils import sample_weighting as theirs

    dataset = LeRobotDataset("a/b", root, episodes=episodes)
    policy = SimpleNamespace(config=SimpleNamespace(chunk_size=chunk))
    asked = theirs.SampleWeightingConfig(**NAMED, **settings)
    weighter = theirs.make_sample_weighter(asked, policy, torch.device("cpu"), dataset)
    expected, _ = weighter.compute_batch_weights({"index": [int(each["index"]) for each in dataset]})

    config, weighting = (
        DatasetConfig(root=str(root), episodes=episodes),
        SampleWeightingConfig(**NAMED, **settings),
    )
    samples = open_dataset(config, weighting=weighting).samples(Windows({ACTION: tuple(range(chunk))}))
    assert len(expected.unique()) > 10
    torch.testing.assert_close(
        samples.gather(np.arange(len(samples)))[SAMPLE_WEIGHT], expected, rtol=1e-5, atol=1e-6
    )


def test_the_weighted_loss_of_smolvla(tmp_path):
    config = narrow_config("smolvla", write_vlm(tmp_path / "vlm"))
    save_pretrained(tmp_path / "policy", config, scrambled(config.build()).state_dict(), make_stats(config))
    policy, processor = load_here(tmp_path / "policy")
    their_policy, preprocess, _ = load_in_lerobot(tmp_path / "policy")
    raw = raw_batch(config)
    size = len(raw[TASK])
    draws, weights = make_draws(policy, size), torch.linspace(0.2, 2, size)
    assert len(raw[pad_key(ACTION)].sum(dim=1).unique()) > 1

    total = policy(processor(processor.on_host(raw | {SAMPLE_WEIGHT: weights})), draws)["loss"]
    their_policy.model.sample_noise = lambda *_: draws["noise"]
    their_policy.model.sample_time = lambda *_: draws["time"] ** (1 / 1.5) * 0.999 + 0.001
    their_batch = preprocess(raw | {key: raw[key] / 255 for key in config.cameras})
    losses, _ = their_policy.train()(their_batch, reduction="none")
    assert_near(total / (size * policy.loss_terms()["loss"].elements), (losses * weights).mean(), "the loss")


def test_lerobot_reads_the_weighting_from_our_checkpoint(root, tmp_path):
    from lerobot.configs.train import TrainPipelineConfig

    run(
        flags(root, tmp_path / "run", "--steps=1", f"--sample_weighting={json.dumps(NAMED | {'kappa': 0.5})}")
    )
    theirs = TrainPipelineConfig.from_pretrained(
        tmp_path / "run/checkpoints/last/pretrained_model"
    ).sample_weighting
    assert (theirs.type, theirs.score_name, theirs.signal_name, theirs.kappa) == (
        "rabc",
        *NAMED.values(),
        0.5,
    )
