"""The agent that computes ahead. Chunks are held back by steps, so that no result depends on the clock."""

import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline.errors import PacelineError, UserError
from paceline.features import ACTION, STATE
from paceline.inference.chunks import LeftOver, Pending, Request
from paceline.inference.host import Host
from paceline.inference.plan import Plan
from paceline.robot import Origin, Robot
from tests.deploy.serve.conftest import _plain_environment, vlm  # noqa: F401
from tests.deploy.serve.support import (
    make_agent,
    make_vla,
    observations,
    played,
    played_late,
    server_process,
    serving,
)
from tests.eval.support import make_predictor, save
from tests.training.support import ROOT

LONG = {"chunk_size": 16, "n_action_steps": 16}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("act", {}), ("diffusion", {}), ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1})],
)
def test_when_told_to_wait_it_is_the_plain_agent_here_or_through_a_server(kind, fields):
    agent = make_agent(kind, **fields)
    frames = observations(agent, 9)
    with serving(agent) as url:
        for policy in (agent, url):
            with paceline.AsyncAgent(policy, join="wait", timeout_s=120) as waiting:
                assert (waiting.fps, waiting.features) == (agent.fps, agent.features)
                for seed in (0, 5):
                    np.testing.assert_array_equal(played(waiting, frames, seed), played(agent, frames, seed))


def test_it_acts_on_while_a_chunk_is_computed_and_drops_the_actions_that_are_past():
    agent = make_agent(**LONG)
    frames = observations(agent, 24)
    chunks = [played(agent, [frames[step]] * 16) for step in (0, 8, 16)]
    expected = np.concatenate([chunks[0][:11], chunks[1][3:11], chunks[2][3:8]])
    np.testing.assert_array_equal(played_late(agent, frames, 3, "switch"), expected)
    np.testing.assert_array_equal(played_late(agent, frames, 3, "switch", remote=True), expected)
    blended = played_late(agent, frames, 3, "auto")
    share = np.arange(1, 6)[:, None] / 6
    np.testing.assert_allclose(
        blended[11:16], (1 - share) * chunks[0][11:] + share * chunks[1][3:8], atol=1e-6
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(1, 30), st.integers(1, 30), st.integers(0, 30), st.sampled_from(["blend", "switch", "rtc"])
)
def test_each_step_gets_its_own_action_and_half_a_chunk_of_latency_is_hidden(size, wanted, latency, join):
    plan, taken = Plan(join, min(wanted, size)), []
    plan.add(np.arange(size, dtype=np.float32)[:, None], 0)
    for _ in range(8):
        taken += list(plan.take(plan.due_in))
        asked = len(taken)
        taken += list(plan.take(latency))
        assert len(taken) - asked == latency or latency > size // 2
        plan.add(np.arange(asked, asked + size, dtype=np.float32)[:, None], len(taken) - asked)
    assert np.ravel(taken).tolist() == list(range(len(taken))) and len(taken) >= 8


def guided_gaps(agent, moved=0.0):
    """How far a chunk starts from the left-over actions, without and with guidance."""
    session, (before, now) = Host(agent).session(), observations(agent, 2)
    left = session.submit(Request([before], before["task"])).result()[8:]
    request = Request([now | {STATE: now[STATE] + moved}], now["task"], step=8)
    chunks = [
        session.submit(each).result() for each in (request, replace(request, left_over=LeftOver(left, 4)))
    ]
    return [np.abs(chunk[:4] - left[:4]).mean() for chunk in chunks]


def test_real_time_chunking_continues_the_last_chunk_in_the_robots_units(vlm):  # noqa: F811
    """Also where actions are relative to a state that has moved, or the robot orders its joints otherwise."""
    relative = {"use_relative_actions": True, "relative_exclude_joints": [], "num_inference_steps": 10}
    reordered = Robot(10, recordings=({ACTION: Origin({ACTION: (3,)}, order=(2, 0, 1))},))
    for plain, guided in (
        guided_gaps(make_vla(vlm, num_steps=10, **LONG)),
        guided_gaps(make_vla(vlm, robot=reordered, num_steps=10, **LONG)),
        guided_gaps(make_vla(vlm, "pi0", **relative, **LONG), moved=3.0),
    ):
        assert guided < 0.1 * plain


def test_a_flow_policy_is_guided_by_default_and_the_same_through_a_server(vlm):  # noqa: F811
    agent = make_vla(vlm, **LONG)
    frames = observations(agent, 20)
    guided = played_late(agent, frames, 3, "auto")
    np.testing.assert_array_equal(played_late(agent, frames, 3, "rtc", remote=True), guided)
    assert not np.allclose(played_late(agent, frames, 3, "switch"), guided)
    assert paceline.AsyncAgent(make_vla(vlm, rtc_config={"enabled": False})).join == "blend"


def test_what_cannot_be_joined_is_refused():
    with pytest.raises(UserError, match="join=rtc needs"):
        paceline.AsyncAgent(make_agent(), join="rtc")
    with pytest.raises(UserError, match="Use join=wait"):
        paceline.AsyncAgent(make_agent(n_action_steps=1, temporal_ensemble_coeff=0.1))
    with pytest.raises(UserError, match=r"pass load_policy\(PATH\)"):
        paceline.AsyncAgent("outputs/act")


def test_a_reset_forgets_the_chunk_that_is_on_its_way():
    agent, gate = make_agent(**LONG), threading.Event()
    frames, policy, ahead = observations(agent, 12), agent.parts[0].policy, paceline.AsyncAgent(agent)
    expected, predict = played(agent, frames[4:]), policy.predict
    played(ahead, frames[:8])
    policy.predict = lambda *given: gate.wait() and predict(*given)
    ahead.act(frames[8])
    gate.set()
    np.testing.assert_array_equal(played(ahead, frames[4:]), expected)


def test_a_chunk_that_is_too_late_is_waited_for_and_nothing_is_repeated(caplog, monkeypatch):
    agent, gate = make_agent(**LONG), threading.Event()
    frames, policy, ahead = observations(agent, 17), agent.parts[0].policy, paceline.AsyncAgent(agent)
    first, second = played(agent, frames[:16]), played(agent, frames[8:])
    actions, predict, result = [ahead.act(frames[0])], policy.predict, Pending.result
    policy.predict = lambda *given: gate.wait() and predict(*given)
    monkeypatch.setattr(Pending, "result", lambda pending: gate.set() or result(pending))
    actions += [ahead.act(frame) for frame in frames[1:]]
    np.testing.assert_array_equal(actions, [*first, second[8]])
    assert ahead.stalls == 1 and "has had to wait" in caplog.text


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_it_copies_a_frame_before_the_camera_reuses_it(kind, monkeypatch):
    agent = make_agent(kind)
    frames, buffer = observations(agent, 9), observations(agent, 1)[0]

    def refilled():
        for frame in frames:
            for name in agent.features:
                buffer[name][:] = frame[name]
            yield buffer

    def after_submitting(pending, *given, submit=Pending.__init__):
        submit(pending, *given)
        buffer[STATE][:] = np.nan

    monkeypatch.setattr(Pending, "__init__", after_submitting)
    with serving(agent) as url:
        for policy in (agent, url):
            with paceline.AsyncAgent(policy, join="wait", timeout_s=120) as waiting:
                np.testing.assert_array_equal(played(waiting, refilled()), played(agent, frames))


def test_a_broken_sensor_stops_it_at_that_very_frame():
    agent = make_agent(**LONG)
    frames, ahead = observations(agent, 3), paceline.AsyncAgent(agent)
    ahead.act(frames[0])
    with pytest.raises(UserError, match="Check the sensor"):
        ahead.act(frames[1] | {STATE: [0, np.inf]})
    np.testing.assert_array_equal(ahead.act(frames[2]), played(agent, frames[2:])[0])


def test_changing_an_action_in_place_does_not_steer_the_next_chunk():
    plan = Plan("rtc", 4)
    plan.add(np.ones((8, 1)), 0)
    left_over = plan.left_over(2)
    plan.take(1)[0] *= 180
    assert left_over.actions.max() == 1


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save(make_predictor("act", **LONG), tmp_path_factory.mktemp("served"))


def until_it_stops(agent, frames):
    actions = []
    with pytest.raises(PacelineError) as error:
        for frame in frames:
            actions.append(agent.act(frame))
    for frame in frames:
        with pytest.raises(PacelineError):
            agent.act(frame)
    return np.array(actions).reshape(-1, 2), str(error.value)


def test_it_stops_with_an_error_when_the_server_hangs_or_dies(checkpoint):
    local = paceline.load_policy(checkpoint)
    frames = observations(local, 40)
    planned = played(local, frames[:16])
    with server_process(checkpoint) as server:
        hung, bereft = (paceline.AsyncAgent(server.url, timeout_s=120) for _ in range(2))
        for agent in (hung, bereft):
            np.testing.assert_array_equal(played(agent, frames[:4]), planned[:4])
        hung._timeout_s = 0.3
        server.send_signal(signal.SIGSTOP)
        # More than the sockets hold, so that even sending blocks.
        actions, message = until_it_stops(hung, [each | {"task": "a" * 2**25} for each in frames[:1]] * 20)
        assert "no actions for 0.3 s" in message and len(actions) >= 5
        np.testing.assert_array_equal(actions, planned[4 : 4 + len(actions)])
        server.kill()
        actions, message = until_it_stops(bereft, frames)
        assert "has gone" in message and len(actions) >= 5
        np.testing.assert_array_equal(actions, planned[4 : 4 + len(actions)])
        bereft.close()


EXAMPLE = """
import runpy, sys
before = {*sys.modules}
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
imported = {name.partition(".")[0] for name, each in sys.modules.items() if getattr(each, "__file__", None)}
print(*sorted(imported - before - sys.stdlib_module_names))
"""


def test_the_example_drives_a_robot_through_a_server_with_three_small_libraries():
    with serving(make_agent()) as url:
        command = [sys.executable, "-c", EXAMPLE, ROOT / "examples/deploy.py", url, "--seconds=0.6"]
        *actions, imported = subprocess.check_output(command, text=True).splitlines()
    assert len(actions) == 6 and imported == "msgpack numpy paceline websockets"
