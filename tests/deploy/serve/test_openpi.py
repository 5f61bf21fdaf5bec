"""openpi's own client against the server."""

import contextlib
import pickle
import re
import urllib.request

import msgpack
import numpy as np
import pytest
import torch
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import paceline
from paceline.errors import UserError
from paceline.features import ENV_STATE, STATE
from paceline.inference.wire import pack, unpack
from tests.deploy.serve.support import TOKEN, make_agent, make_vla, observations, played, serving
from tests.training import robots
from tests.training.support import flags, narrow_resnet, run

# Its client opens a connection in a way that websockets 17 has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@contextlib.contextmanager
def client(url, **options):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = WebsocketClientPolicy(url, **options)
    with contextlib.closing(policy._ws):
        yield policy


def stacked(frames):
    return {name: np.stack([frame[name] for frame in frames]) for name in (STATE, ENV_STATE)}


@pytest.fixture(scope="module")
def act():
    agent = make_agent()
    with serving(agent, "--max_message_mb=1") as url:
        yield agent, url


def test_its_broker_gets_the_agents_actions(act):
    from openpi_client.action_chunk_broker import ActionChunkBroker

    agent, url = act
    frames = observations(agent, 10)
    with client(url) as policy:
        about = policy.get_server_metadata()
        assert about["features"][STATE] == {"type": "STATE", "shape": [2]} and about["fps"] == 10
        broker = ActionChunkBroker(policy, about["n_action_steps"])
        served = [broker.infer(frame)["actions"] for frame in frames]
    np.testing.assert_array_equal(served, played(agent, frames))


def test_a_client_may_use_its_own_names_and_layout(vlm):
    agent = make_vla(vlm)
    (frame,) = observations(agent, 1)
    names = {"images/high": "observation.images.top", "wrist": "observation.images.wrist", "q": STATE}
    theirs = {
        "images": {"high": frame["observation.images.top"].transpose(2, 0, 1), "unread": np.zeros(3)},
        "wrist": frame["observation.images.wrist"],
        "q": frame[STATE].tolist(),
        "episode": np.int64(3),
        "notes": ["a", None],
    }
    expected = played(agent, [frame] * 4)
    with serving(agent, robots.as_flag("rename_map", names)) as url, client(url) as policy:
        with pytest.raises(RuntimeError, match="lacks task"):
            policy.infer(theirs)
        np.testing.assert_array_equal(policy.infer(theirs | {"prompt": frame["task"]})["actions"], expected)
    with serving(agent, f"--task={frame.pop('task')}") as url, client(url) as policy:
        np.testing.assert_array_equal(policy.infer(frame)["actions"], expected)
    with pytest.raises(UserError, match="maps q to state, which the policy doesn't read"):
        serving(agent, "--rename_map={q: state}").__enter__()


def test_the_server_resizes_and_joins_as_training_did(tmp_path):
    with narrow_resnet():
        data = robots.record(tmp_path / "data", robots.in_parts)
        agent = paceline.load_policy(
            run(flags(data, tmp_path / "run", "--steps=1", robots.JOIN, robots.RESIZE))
        )
    frame = robots.first_frame(robots.in_parts)
    with serving(agent) as url, client(url) as policy, paceline.AsyncAgent(url) as remote:
        np.testing.assert_array_equal(policy.infer(frame)["actions"], played(agent, [frame] * 4))
        for form in (frame, robots.first_frame()):
            np.testing.assert_array_equal(played(remote, [form]), played(agent, [frame]))


def test_each_client_has_its_own_history_and_noise():
    agent = make_agent("diffusion", n_action_steps=1)
    episodes = [observations(agent, 4, seed) for seed in (0, 1)]
    with serving(agent, "--seed=7") as url, client(url) as first, client(url) as second:
        served = [
            [each.infer(frame)["actions"][0] for each, frame in zip((first, second), pair, strict=True)]
            for pair in zip(*episodes, strict=True)
        ]
        again = first.infer(episodes[1][0] | {"paceline": {"step": 0, "seed": 8}})["actions"][0]
    for place, frames in enumerate(episodes):
        np.testing.assert_array_equal(np.array(served)[:, place], played(agent, frames, seed=7 + place))
    np.testing.assert_array_equal(again, served[0][1])
    assert not np.allclose(played(agent, episodes[0], seed=8), np.array(served)[:, 0])


def test_each_client_has_its_own_temporal_ensemble():
    agent = make_agent(n_action_steps=1, temporal_ensemble_coeff=0.1)
    frames = observations(agent, 5)
    with serving(agent) as url, client(url) as first, client(url) as second:
        served = []
        for frame in frames:
            second.infer(frames[0])
            served.extend(first.infer(frame)["actions"])
    np.testing.assert_array_equal(served, played(agent, frames))


@pytest.mark.parametrize(("kind", "fields"), [("act", {"temporal_ensemble_coeff": 0.1}), ("diffusion", {})])
def test_a_pause_ends_the_episode_of_a_client_that_sends_no_steps(kind, fields, monkeypatch):
    agent = make_agent(kind, n_action_steps=1, **fields)
    frames = observations(agent, 3)
    with serving(agent) as url, client(url) as plain, client(url) as counting:
        plain.infer(frames[0]), counting.infer(frames[0] | {"paceline": {"step": 0}})
        monkeypatch.setattr("paceline.deploy.serve.websocket_server._PAUSE_S", 0)
        afresh, continued = (each.infer(frames[1])["actions"] for each in (plain, counting))
    np.testing.assert_array_equal(afresh, played(agent, frames[1:2]))
    np.testing.assert_array_equal(continued, played(agent, frames[:2], seed=1)[1:])


def test_the_server_keeps_no_frames_for_a_client_that_skips_some():
    agent = make_agent("diffusion", n_action_steps=1)
    frames = observations(agent, 2)
    with serving(agent) as url, client(url) as policy:
        policy.infer(frames[0])
        for options in ({"step": 5}, {"whole_chunk": True}):
            with pytest.raises(RuntimeError, match="skips some"):
                policy.infer(frames[1] | {"paceline": options})
        served = policy.infer(frames[1] | {"paceline": {"step": 1}})["actions"]
    np.testing.assert_array_equal(served, played(agent, frames)[1:])


def test_a_policy_that_reads_two_frames_gets_them_or_refuses():
    agent = make_agent("diffusion")
    frames = observations(agent, 8)
    with serving(agent) as url, client(url) as policy:
        with pytest.raises(RuntimeError, match="reads the last 2 frames"):
            policy.infer(frames[0])
        with pytest.raises(RuntimeError, match="Stack that many"):
            policy.infer(stacked(frames[:3]))
        served = [policy.infer(stacked(pair))["actions"] for pair in (frames[:1] * 2, frames[3:5])]
    np.testing.assert_array_equal(np.concatenate(served), played(agent, frames))


def array(data, dtype="<f4", shape=(2,)):
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}


def with_state(value, **more):
    return bytes(pack({STATE: value, ENV_STATE: np.zeros(6), **more}))


MALFORMED = {
    "text": ("{}", "is text"),
    "empty": (b"", "malformed"),
    "cut short": (with_state(np.zeros(2))[:-3], "malformed"),
    "pickle": (pickle.dumps({STATE: 1}), "malformed"),
    "a list": (msgpack.packb([1]), "is a list"),
    "objects": (with_state(array(bytes(16), "|O")), "plain numbers"),
    "too few bytes": (with_state(array(bytes(4))), "malformed"),
    "a huge shape": (with_state(array(bytes(8), shape=(2**40, 2**40))), "malformed"),
    "a free shape": (with_state(array(bytes(8), shape=(-1,))), "list of sizes"),
    "deep": (b"\x91" * 100_000 + b"\xc0", "malformed"),
    "many lists": (with_state([[[]] * 1000] * 500), "more than 512"),
    "a long list": (with_state([0] * 100_000), "malformed"),
    "an extension": (with_state(msgpack.ExtType(1, b"x")), "malformed"),
    "words": (with_state(["a", "b"]), "array of numbers"),
    "ragged": (with_state([[1], [1, 2]]), "array of numbers"),
    "nothing": (with_state(None), "array of numbers"),
    "another shape": (with_state(np.zeros(3)), r"has the shape \(3,\)"),
    "not finite": (with_state(np.array([0, np.nan])), "isn't finite"),
    "beyond float32": (with_state(np.array([0, 1e300])), "actions aren't finite"),
    "missing": (pack({STATE: np.zeros(2)}), f"lacks {ENV_STATE}"),
    "bytes for a name": (pack({b"x": 1}), "Names must be text"),
    "a long prompt": (with_state(np.zeros(2), prompt="a" * 5000), "at most 4096"),
    "an array for a prompt": (with_state(np.zeros(2), prompt=np.zeros(2)), "must be text"),
    "a negative step": (with_state(np.zeros(2), paceline={"step": -1}), "whole number"),
    "an unknown option": (with_state(np.zeros(2), paceline={"sede": 1}), "map with some of"),
    "a frame too many": (with_state(np.zeros(2), paceline={"earlier": [{}]}), "list of 0 observations"),
    "no use for it": (with_state(np.zeros(2), paceline={"left_over": np.zeros((1, 2))}), "no real-time"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_gets_an_error_and_harms_nobody(act, name):
    (agent, url), (message, error) = act, MALFORMED[name]
    (frame,) = observations(agent, 1)
    with client(url) as faulty, client(url) as other:
        faulty._ws.send(message)
        assert isinstance(reply := faulty._ws.recv(), str)
        assert re.search(error, reply), reply
        for each in (other, faulty):
            np.testing.assert_array_equal(each.infer(frame)["actions"], played(agent, [frame] * 4))


def test_a_damaged_message_never_reaches_a_traceback():
    valid, rng = (
        with_state(np.zeros(2), paceline={"seed": 1}, x={"y": [np.float32(1)]}),
        np.random.default_rng(0),
    )
    refused = 0
    for _ in range(2000):
        damaged = np.frombuffer(valid, np.uint8).copy()
        damaged[rng.integers(len(valid), size=2)] = rng.integers(256, size=2)
        try:
            assert isinstance(unpack(damaged.tobytes()), dict)
        except UserError:
            refused += 1
    assert 500 < refused < 2000


def test_an_oversized_message_ends_only_its_own_connection(act):
    agent, url = act
    (frame,) = observations(agent, 1)
    with client(url) as faulty, client(url) as other:
        with pytest.raises(ConnectionClosedError, match="message too big"):
            faulty.infer(frame | {"video": np.zeros(2**20, np.uint8)})
        assert other.infer(frame | {"video": np.zeros(2**19, np.uint8)})["actions"].shape == (4, 2)


def test_a_failing_policy_shows_its_traceback_only_in_the_log(caplog):
    agent = make_agent()
    (frame,) = observations(agent, 1)
    with serving(agent) as url, client(url) as policy:
        agent.parts[0].policy.predict = lambda *_: torch.zeros(2) @ torch.zeros(3)
        with pytest.raises(RuntimeError, match=r"failed with RuntimeError\. The server's log") as error:
            policy.infer(frame)
        del agent.parts[0].policy.predict
        assert policy.infer(frame)["actions"].shape == (4, 2)
    assert __file__ in caplog.text and ".py" not in str(error.value)


def test_a_client_too_many_is_refused():
    with (
        serving(make_agent(), "--max_clients=1") as url,
        client(url),
        pytest.raises(UserError, match="max_clients"),
    ):
        paceline.AsyncAgent(url)


@pytest.mark.parametrize("origin", ["https://example.org", "http://127.0.0.1", "null"])
def test_a_web_page_cannot_connect(act, origin):
    with pytest.raises(InvalidStatus, match="403"), connect(act[1], origin=origin):
        pass


def test_the_token_is_its_api_key(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    agent = make_agent()
    with serving(agent) as url:
        for wrong in (None, TOKEN[:-1], TOKEN + "x"):
            with pytest.raises(InvalidStatus, match="401"), client(url, api_key=wrong):
                pass
        with client(url, api_key=TOKEN) as policy:
            assert policy.infer(observations(agent, 1)[0])["actions"].shape == (4, 2)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http{url[2:]}/healthz").read() == b"OK\n"
