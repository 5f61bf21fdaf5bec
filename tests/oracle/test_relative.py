"""LeRobot acts as Paceline does with a relative ACT or Diffusion, while the robot moves under a queued chunk."""

import pytest
import torch

import paceline
from paceline.compat.pretrained import save_pretrained
from paceline.compat.robot import write_robot
from paceline.robot import Robot
from tests.oracle.lerobot_policies import load_with_lerobot
from tests.policies.tiny import make_config, make_stats

pytestmark = pytest.mark.oracle

RELATIVE = {"use_relative_actions": True, "action_feature_names": ["elbow", "gripper"], "device": "cpu"}


def save(folder, kind, **fields):
    config = make_config(kind, **RELATIVE | fields)
    torch.manual_seed(0)
    save_pretrained(folder, config, config.build().state_dict(), make_stats(config.features))
    write_robot(folder, config, Robot())
    return config


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("act", {}),
        ("diffusion", {"noise_scheduler_type": "DDIM", "n_obs_steps": 3, "training_noise_scale": 2}),
    ],
)
def test_the_same_actions_over_several_chunks(kind, fields, tmp_path, monkeypatch):
    from lerobot.processor import bind_relative_anchor

    config = save(tmp_path, kind, **fields)
    noise = {"noise": torch.randn(1, config.horizon, 2)} if kind == "diffusion" else {}
    monkeypatch.setattr("paceline.inference.predictor.draw", lambda *_, **__: noise)
    policy, preprocess, postprocess = load_with_lerobot(tmp_path)
    assert bind_relative_anchor(policy, preprocess) is not None  # as its commands do
    agent = paceline.load_policy(tmp_path)
    for _ in range(2 * config.n_action_steps + 2):
        seen = {key: 3 * torch.randn(feature.shape) for key, feature in config.input_features.items()}
        expected = postprocess(policy.select_action(preprocess(dict(seen)), **noise))[0]
        action = agent.act({key: value.numpy() for key, value in seen.items()})
        torch.testing.assert_close(torch.as_tensor(action), expected, rtol=1e-4, atol=1e-4)


def test_lerobot_refuses_a_temporal_ensemble_of_them(tmp_path):
    save(tmp_path, "act", n_action_steps=1, temporal_ensemble_coeff=0.01)
    with pytest.raises(Exception, match="temporal ensemble would average relative actions"):
        load_with_lerobot(tmp_path)


def test_lerobot_refuses_a_sampling_temperature(tmp_path):
    save(tmp_path, "diffusion", sampling_temperature=0.5)
    assert paceline.load_config(tmp_path).sampling_temperature == 0.5
    with pytest.raises(Exception, match="sampling_temperature"):
        load_with_lerobot(tmp_path)
