"""`paceline eval` with a latency, and against a server."""

import json

import numpy as np
import pytest

import paceline
from paceline.cli.flags import parse_eval
from paceline.config.evaluation import LatencyConfig
from paceline.errors import UserError
from paceline.eval.latency import executors
from paceline.inference.agent import history_depth
from paceline.inference.interface import Situation
from tests.deploy.serve.conftest import _plain_environment, vlm  # noqa: F401
from tests.deploy.serve.support import TOKEN, make_agent, make_vla, observations, played, played_late, serving
from tests.eval.support import DRIFT, DRIFT_NAMES, make_predictor, save
from tests.policies.vla.runs import write_base
from tests.policies.vla.tiny import features

LONG = {"chunk_size": 16, "n_action_steps": 16}
IN_DRIFT = ["--env.type=gym", f"--env.task={DRIFT.task}", "--env.episode_length=14"]


def simulated(agent, frames, latency, join):
    """As a rollout goes, with the frames given."""
    (predictor, _), actions = agent.parts, []
    executor = executors(agent.config, LatencyConfig(latency, join))()
    while (step := len(actions)) < len(frames):
        history = [frames[max(0, step - back)] for back in reversed(range(history_depth(agent.config)))]
        with predictor.evaluating():
            (chunk,) = predictor.chunks([Situation(history, frames[0]["task"], 0, step, executor.left_over)])
        actions.extend(executor.take(chunk))
    return np.array(actions[: len(frames)])


@pytest.mark.parametrize(
    ("kind", "join", "latency"),
    [("act", "blend", 3), ("act", "switch", 8), ("diffusion", "auto", 2), ("smolvla", "rtc", 5)],
)
def test_the_simulated_latency_gives_the_real_agents_actions(kind, join, latency, vlm):  # noqa: F811
    agent = make_vla(vlm, **LONG) if kind == "smolvla" else make_agent(kind, **LONG if kind == "act" else {})
    frames = observations(agent, 30)
    np.testing.assert_array_equal(
        simulated(agent, frames, latency, join), played_late(agent, frames, latency, join)
    )


def test_an_agent_that_waits_holds_its_last_command():
    agent = make_agent()
    frames = observations(agent, 10)
    first, second = played(agent, frames[:4]), played(agent, frames[4:8])
    np.testing.assert_array_equal(
        simulated(agent, frames, 2, "wait"), [*first, first[-1], first[-1], *second]
    )


def evaluate(folder, policy, *flags):
    common = ["--eval.n_episodes=3", "--eval.n_videos=0", "--eval.use_async_envs=false"]
    return paceline.evaluate(
        parse_eval([f"--policy.path={policy}", f"--output_dir={folder}", *common, *flags])
    )


def rewards(info):
    return info["per_task"][0]["metrics"]["sum_rewards"]


@pytest.mark.parametrize(
    ("kind", "fields", "flags"),
    [
        ("diffusion", {}, []),
        ("act", LONG, ["--latency.steps=3"]),
        (
            "act",
            {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1},
            ["--latency.steps=1", "--latency.join=wait"],
        ),
    ],
)
def test_a_server_scores_as_its_checkpoint_does(tmp_path, kind, fields, flags, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    checkpoint = save(make_predictor(kind, **fields), tmp_path / "policy", DRIFT_NAMES)
    local = rewards(evaluate(tmp_path / "local", checkpoint, *IN_DRIFT, *flags))
    with serving(paceline.load_policy(checkpoint)) as url:
        served = rewards(evaluate(tmp_path / "served", url, *IN_DRIFT, *flags))
    np.testing.assert_allclose(served, local, rtol=1e-5)  # a checkpoint's episodes share their batches
    assert len(set(local)) == 3
    saved = (tmp_path / "served/eval_config.json").read_text()
    assert json.loads(saved)["checkpoint"] == url and TOKEN not in saved


def test_a_served_vla_is_guided_and_compared_with_its_checkpoint(tmp_path, vlm):  # noqa: F811
    sizes = features({"observation.image": (3, 32, 32)}, state=2, action=2)
    checkpoint = write_base(tmp_path / "policy", "smolvla", vlm, **sizes, **LONG)
    flags = ["--env.type=demo", "--latency.steps=4"]
    with serving(paceline.load_policy(checkpoint)) as url:
        evaluate(tmp_path / "both", url, *flags, f"--compare=[{checkpoint}]")
        unguided = rewards(evaluate(tmp_path / "switch", url, *flags, "--latency.join=switch"))
    served, local = (
        rewards(json.loads(file.read_text())) for file in sorted(tmp_path.glob("both/*/eval_info.json"))
    )
    np.testing.assert_allclose(served, local, rtol=1e-5)
    assert not np.allclose(served, unguided, rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*IN_DRIFT, "--policy.n_action_steps=2"], "The server decides --policy.n_action_steps"),
        ([*IN_DRIFT, "--ema.use_for_eval=true"], "no effect on a server"),
        ([*IN_DRIFT, "--latency.join=rtc"], "--latency.join=rtc needs"),
        ([], "scored in a simulator"),
        (["--latency.steps=2"], "no effect without a simulator"),
    ],
)
def test_what_has_no_effect_is_refused(tmp_path, flags, message):
    with serving(make_agent()) as url, pytest.raises(UserError, match=message):
        evaluate(tmp_path, url, *flags)


def test_a_config_that_came_with_weights_cannot_send_the_token_to_its_own_server(tmp_path):
    (file := tmp_path / "eval.yaml").write_text("policy: {path: 'ws://127.0.0.1:1'}\nenv: {type: demo}")
    assert isinstance(parse_eval([f"--config_path={file}"]).policy, paceline.ServedConfig)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UserError, match="names a server"):
        parse_eval([f"--config_path={file}"])
