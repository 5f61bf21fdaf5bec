"""LeRobot's protocol, spoken by hand. tests/oracle/test_serving.py has its real client."""

import contextlib
import io
import json
import queue
import uuid

import msgpack
import numpy as np
import pytest
from PIL import Image

from paceline.errors import UserError
from paceline.features import STATE
from tests.deploy.serve.support import (
    TOKEN,
    free_port,
    make_agent,
    make_vla,
    observations,
    played,
    serving,
    tls_flags,
)

zenoh = pytest.importorskip("zenoh")

DEPLOYMENT = "lerobot/inference/v1/deployments/paceline"


def record(array):
    return {
        "__lerobot_type__": "tensor",
        "dtype": array.dtype.name,
        "shape": array.shape,
        "data": array.tobytes(),
    }


class Robot(contextlib.closing):
    def __init__(self, port, scheme="tcp", **settings):
        config = zenoh.Config()
        settings |= {"scouting/multicast/enabled": False, "scouting/gossip/enabled": False, "mode": "client"}
        settings |= {"listen/endpoints": [], "connect/endpoints": [f"{scheme}/127.0.0.1:{port}"]}
        for name, value in settings.items():
            config.insert_json5(name, json.dumps(value))
        self.zenoh, self.ids = zenoh.open(config), {"instance_id": "", "session_id": ""}
        super().__init__(self)

    def close(self):
        self.zenoh.close()

    def message(self, body, generation=0):
        ids = self.ids | {"generation": generation, "request_id": uuid.uuid4().hex}
        return msgpack.packb({"version": 1, "message_type": "any", **ids, "body": body})

    def query(self, key, payload):
        (reply,) = self.zenoh.get(key, payload=payload, timeout=120)
        return msgpack.unpackb(reply.ok.payload.to_bytes())

    def open(self, **changes):
        self.about = about = self.query(f"{DEPLOYMENT}/describe", self.message({}))["body"]
        self.ids["instance_id"], instance = (
            about["instance_id"],
            f"{DEPLOYMENT}/instances/{about['instance_id']}",
        )
        body = about["capabilities"] | {"semantics": "recorded", "mode": "chunk"} | changes
        reply = self.query(f"{instance}/open", self.message(body))
        if reply["session_id"]:
            self.ids["session_id"], self.key = (
                reply["session_id"],
                f"{instance}/sessions/{reply['session_id']}",
            )
            self.answers = queue.Queue()
            self.zenoh.declare_subscriber(
                f"{self.key}/act",
                zenoh.handlers.Callback(lambda got: self.answers.put(got.payload.to_bytes()), indirect=False),
            )
            self.control("reset")
        return reply["body"]

    def control(self, operation, generation=0):
        return self.query(f"{self.key}/control", self.message({"operation": operation}, generation))["body"]

    def send(self, payload):
        self.zenoh.put(f"{self.key}/obs", payload, congestion_control=zenoh.CongestionControl.BLOCK)
        return msgpack.unpackb(self.answers.get(timeout=120))["body"]

    def infer(self, frame, generation=0, **more):
        features = {
            name: record(each) if isinstance(each, np.ndarray) else each for name, each in frame.items()
        }
        body = self.send(self.message({"features": features, "task": frame["task"], **more}, generation))
        if actions := body.get("canonical_actions"):
            return np.frombuffer(actions["data"], "<f4").reshape(actions["shape"])
        return body["message"]


@contextlib.contextmanager
def served(agent, *flags):
    with serving(agent, f"--zenoh.port={(port := free_port())}", *flags):
        yield port


def test_two_robots_each_get_their_own_noise_whatever_the_other_sends(vlm):
    agent = make_vla(vlm)
    frames = observations(agent, 8)
    expected = [played(agent, frames, seed) for seed in (0, 1)]
    with served(agent, "--max_message_mb=0.1") as port, Robot(port) as first, Robot(port) as second:
        first.open(), second.open()
        np.testing.assert_array_equal(first.infer(frames[0]), expected[0][:4])
        assert "malformed" in second.send(b"\xc1")["message"]
        assert "version 1" in second.send(msgpack.packb({"version": 2}))["message"]
        assert "malformed" in second.query(f"{DEPLOYMENT}/describe", b"")["body"]["message"]
        assert "plain numbers" in second.infer(frames[0] | {STATE: record(np.zeros(4)) | {"dtype": "O"}})
        assert "max_message_mb" in second.infer(frames[0] | {"video": np.zeros(2**17, np.uint8)})
        second.zenoh.put(f"{second.key.rpartition('/')[0]}/*/obs", b"to every session")
        assert "last reset" in second.infer(frames[0], generation=3)
        np.testing.assert_array_equal(first.infer(frames[4]), expected[0][4:])
        np.testing.assert_array_equal(second.infer(frames[0]), expected[1][:4])
        assert first.control("reset", 1) == {"operation": "reset", "applied_generation": 1}
        assert "isn't finite" in first.infer(frames[0] | {STATE: np.full(4, np.nan)}, 1)
        np.testing.assert_array_equal(first.infer(frames[0], 1), expected[0][:4])
        first.control("close", 1)
        assert "has ended" in first.infer(frames[0], 1)


def test_the_server_carries_nothing_from_one_client_to_another():
    """Zenoh would: a second client could see a robot's cameras, and answer in the server's place."""
    agent, overheard = make_agent(), []
    (frame,) = observations(agent, 1)
    expected = played(agent, [frame] * 4)
    with served(agent) as port, Robot(port) as robot, Robot(port) as other:
        other.zenoh.declare_subscriber("**/obs", zenoh.handlers.Callback(overheard.append, indirect=False))
        robot.open(), other.open()
        for key in (f"{robot.key}/act", "**/act"):
            other.zenoh.put(key, other.message({"message": "not from the server"}))
        other.control("reset")  # its answer follows all that was sent before, in either direction
        np.testing.assert_array_equal(robot.infer(frame), expected)
        other.control("reset")
    assert not overheard


def test_it_decodes_jpeg_but_no_bomb(vlm):
    def jpeg(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        return {"__lerobot_type__": "rgb", "encoding": "jpeg", "data": file.getvalue()}

    agent, top = make_vla(vlm), "observation.images.top"
    (frame,) = observations(agent, 1)
    sent = jpeg(frame[top])
    decoded = frame | {top: np.asarray(Image.open(io.BytesIO(sent["data"])))}
    with served(agent) as port, Robot(port) as robot:
        robot.open()
        assert "at most 4096 pixels" in robot.infer(frame | {top: jpeg(np.zeros((8, 5000, 3), np.uint8))})
        assert "malformed" in robot.infer(frame | {top: sent | {"data": sent["data"][:700]}})
        np.testing.assert_array_equal(robot.infer(frame | {top: sent}), played(agent, [decoded] * 4))


def test_the_flags_shape_what_a_robot_must_be():
    flags = ["--zenoh.joints={action: [x, y]}", f"--rename_map={{observation.q: {STATE}}}", "--max_clients=1"]
    with served(make_agent(), *flags) as port, Robot(port) as robot:
        assert "Use --fps=10" in robot.open(action_interval=0.5)["message"]
        assert "modes: chunk" in robot.open(mode="rtc_guided")["message"]
        assert "semantics must be recorded" in robot.open(semantics="other")["message"]
        contract = robot.open()["capabilities"]
        assert contract["action_feature"]["names"] == ["x", "y"]
        assert contract["features"][0]["name"] == "observation.q"
        with Robot(port) as other:
            assert "max_clients" in other.open()["message"]
            robot.control("close")
            assert "capabilities" in other.open()


@pytest.mark.parametrize(
    ("kind", "fields", "flags", "message"),
    [
        ("diffusion", {}, [], "reads the last 2 frames"),
        ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1}, [], "must see every frame"),
        ("act", {}, ["--zenoh.fps=30"], "trained at 10 fps"),
        ("act", {}, ["--zenoh.joints={action: [x]}"], r"doesn't fit action.*action \(2\)"),
    ],
)
def test_what_its_client_cannot_drive_is_refused(kind, fields, flags, message):
    with pytest.raises(UserError, match=message), served(make_agent(kind, **fields), *flags):
        pass


def test_new_joint_names_may_not_move_a_recorded_one():
    agent = make_agent()
    agent.joints["action"] = ["x", "y"]
    with pytest.raises(UserError, match="reorders action"), served(agent, "--zenoh.joints={action: [y, z]}"):
        pass


def test_the_token_is_its_password(monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    with served(make_agent()) as port:
        for wrong in ({}, {"transport/auth/usrpwd": {"user": "robot", "password": TOKEN[:-1]}}):
            with pytest.raises(zenoh.ZError):
                Robot(port, **wrong).close()
        with Robot(port, **{"transport/auth/usrpwd": {"user": "robot", "password": TOKEN}}) as robot:
            assert "capabilities" in robot.open()


def test_only_a_robot_with_a_signed_certificate_gets_in(certificates):
    def connect(port, name):
        tls = {"root_ca_certificate": f"{certificates}/ca.pem", "enable_mtls": name is not None}
        own = {
            "connect_certificate": f"{certificates}/{name}.pem",
            "connect_private_key": f"{certificates}/{name}.key",
        }
        return Robot(port, "tls", **{"transport/link/tls": tls | (own if name else {})})

    with served(make_agent(), *tls_flags(certificates)) as port:
        for name in (None, "stranger"):
            with pytest.raises(zenoh.ZError):
                connect(port, name).close()
        with connect(port, "robot") as robot:
            assert "capabilities" in robot.open()
