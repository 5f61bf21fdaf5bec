"""Real-time chunking against LeRobot's, and LeRobot's remote client against our server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import paceline
from paceline.compat.pretrained import save_pretrained
from paceline.features import STATE
from paceline.inference.chunks import LeftOver, Request
from paceline.inference.host import Host
from paceline.policies.flow.rtc import RTCConfig
from paceline.rng import draw
from tests.deploy.serve.support import TOKEN, free_port, make_vla, observations, played, serving
from tests.oracle.test_bridge import data  # noqa: F401
from tests.oracle.test_bridge import flags as bridge_flags
from tests.oracle.test_vlas import RELATIVE, assert_near, load_in_lerobot, narrow, narrow_config, vlm  # noqa: F401
from tests.policies.vla.tiny import features, make_stats, scrambled
from tests.training.support import run

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("schedule", ["LINEAR", "EXP", "ONES", "ZEROS"])
def test_the_weights_are_lerobots(schedule):
    from lerobot.configs import RTCAttentionSchedule
    from lerobot.policies import RTCConfig as Theirs
    from lerobot.policies.rtc.modeling_rtc import RTCProcessor

    theirs = RTCProcessor(Theirs(prefix_attention_schedule=RTCAttentionSchedule(schedule)))
    for horizon in range(1, 13):
        ours = RTCConfig(prefix_attention_schedule=schedule, execution_horizon=horizon)
        for delay in range(14):
            expected = theirs.get_prefix_weights(delay, horizon, 12)
            np.testing.assert_allclose(ours.weights(delay, 5, 12), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "changes", "rtc", "left", "delay"),
    [
        ("smolvla", {"num_steps": 10}, {}, 12, 3),
        ("smolvla", {}, {"execution_horizon": 9, "prefix_attention_schedule": "EXP"}, 5, 2),
        ("pi0", RELATIVE | {"num_inference_steps": 10}, {"max_guidance_weight": 4.0}, 11, 4),
        ("pi05", RELATIVE, {"execution_horizon": 6}, 4, 0),
    ],
)
def test_a_guided_chunk_is_lerobots(kind, changes, rtc, left, delay, vlm, narrow, tmp_path):  # noqa: F811
    """From raw observations to the robot's units, through LeRobot's own handling of the left-over actions."""
    from lerobot.inference import ChunkPolicySpec, ExecutionMode
    from lerobot.inference.prediction import predict_chunk
    from lerobot.policies.utils import prepare_observation_for_inference
    from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep

    config = narrow_config(kind, vlm, chunk_size=16, rtc_config={"enabled": True} | rtc, **changes)
    policy = scrambled(config.build())
    save_pretrained(tmp_path, config, policy.state_dict(), make_stats(config))
    agent = paceline.load_policy(tmp_path)
    frames, session = observations(agent, 2), Host(agent).session()
    theirs, before, after = load_in_lerobot(tmp_path)

    def step_of(kind):
        return next((s for s in before.steps if isinstance(s, kind) and getattr(s, "enabled", True)), None)

    def in_lerobot(frame, step, **continuation):
        noise = draw(policy.predict_draws(), seed=0, step=step, first=0, count=1)["noise"]
        theirs.model.sample_noise = lambda *_: noise
        arrays = {name: value for name, value in frame.items() if name != "task"}
        return predict_chunk(
            theirs.eval(),
            after,
            before(prepare_observation_for_inference(arrays, torch.device("cpu"), frame["task"])),
            spec=ChunkPolicySpec(16, 4, (ExecutionMode.CHUNK, ExecutionMode.RTC_GUIDED)),
            mode=ExecutionMode.RTC_GUIDED,
            canonical_action_dim=3,
            model_action_dim=3,
            device="cpu",
            rtc_horizon=theirs.config.rtc_config.execution_horizon,
            relative_step=step_of(RelativeActionsProcessorStep),
            normalizer_step=step_of(NormalizerProcessorStep),
            **continuation,
        )

    def here(frame, step, left_over=None):
        return torch.from_numpy(session.submit(Request([frame], frame["task"], 0, step, left_over)).result())

    first = in_lerobot(frames[0], 0)
    tails = {
        "model_continuation": first.model_actions[-left:],
        "canonical_continuation": first.canonical_actions[-left:],
    }
    expected = in_lerobot(frames[1], 5, inference_delay=delay, **tails).canonical_actions
    error = assert_near(
        here(frames[1], 5, LeftOver(here(frames[0], 0).numpy()[-left:], delay)), expected, "actions"
    )
    print(f"relative error {error:.1e}")
    assert (here(frames[1], 5) - expected).abs().max() > 0.3


PATIENCE = (
    "handshake_timeout_s action_timeout_s startup_timeout_s action_starvation_grace_s max_observation_age_s"
)


@pytest.mark.parametrize(("mode", "encoding"), [("chunk", "jpeg"), ("rtc_guided", "raw")])
def test_lerobot_rollout_drives_its_simulator_through_the_server(mode, encoding, vlm, tmp_path, monkeypatch):  # noqa: F811
    """The simulator's pusher must arrive where the served policy sends it."""
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    secret = tmp_path / "zenoh.json5"
    secret.write_text(json.dumps({"transport": {"auth": {"usrpwd": {"user": "robot", "password": TOKEN}}}}))
    sizes = features({"observation.image": (3, 96, 96)}, state=2, action=2)
    agent, port, seen = make_vla(vlm, chunk_size=20, n_action_steps=10, **sizes), free_port(), []
    predictor, goal = agent.parts[0], np.float32([40, 470])
    chunks = predictor.chunks
    predictor.chunks = lambda given: seen.extend(given) or [chunk / 10 + goal for chunk in chunks(given)]
    names = json.dumps(dict.fromkeys([STATE, "action"], ("agent.x", "agent.y")))
    flags = [f"--zenoh.port={port}", "--zenoh.semantics=pusht-position-v1", f"--zenoh.joints={names}"]
    inference = {
        "type": "remote",
        "endpoint": f"tcp/127.0.0.1:{port}",
        "deployment": "paceline",
        "mode": mode,
    }
    inference |= {"semantics": "pusht-position-v1", "encoding": encoding, "zenoh_config_path": secret}
    inference |= dict.fromkeys(PATIENCE.split(), 60)
    command = [
        Path(sys.executable).with_name("lerobot-rollout"),
        "--robot.type=sim",
        "--robot.env.type=pusht",
    ]
    command += ["--fps=10", "--duration=6", "--task=push", "--play_sounds=false"]
    command += [f"--inference.{name}={value}" for name, value in inference.items()]
    with serving(agent, *flags, "--rename_map={observation.images.image: observation.image}"):
        finished = subprocess.run(
            command,
            env=os.environ | {"SDL_VIDEODRIVER": "dummy"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert finished.returncode == 0, finished.stderr
    _warm_up, first, *_, last = seen
    assert np.abs(first.history[0][STATE] - goal).max() > 5 > np.abs(last.history[0][STATE] - goal).max()
    assert last.prompt == "push" and last.history[0]["observation.image"].std() > 0
    assert any(each.left_over for each in seen) == (mode == "rtc_guided")


def test_a_policy_of_lerobots_that_keeps_its_own_history_serves_one_client(data, tmp_path):  # noqa: F811
    agent = paceline.load_policy(run(bridge_flags(data, "tdmpc", tmp_path / "run", "--steps=1")))
    frames = observations(agent, 4)
    expected = [played(agent, frames, seed) for seed in (0, 1)]
    with serving(agent) as url, paceline.AsyncAgent(url, join="wait", timeout_s=120) as remote:
        with pytest.raises(paceline.UserError, match="another client has it"):
            paceline.AsyncAgent(url, join="wait")
        for seed, actions in enumerate(expected):
            np.testing.assert_array_equal(played(remote, frames, seed), actions)
