"""LeRobot's remote inference, over Zenoh: a client finds the deployment, opens a session, and publishes frames."""

import contextlib
import io
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import zenoh
from PIL import Image

from paceline.deploy.serve.access import Access
from paceline.deploy.serve.config import ServeConfig
from paceline.deploy.serve.observations import Reader
from paceline.deploy.serve.reporting import explain
from paceline.deploy.serve.zenoh_transport import open_transport
from paceline.errors import UserError
from paceline.inference.chunks import LeftOver, Request
from paceline.inference.host import MAX_IMAGE_SIDE, MAX_TASK_CHARS, Host, Session
from paceline.inference.wire import pack, to_array, unpack

logger = logging.getLogger(__name__)

_KIND = "__lerobot_type__"
_IDS = ("instance_id", "session_id", "generation", "request_id")
_ECHOED = ("observation_id", "capture_time", "task", "task_version", "cursor", "observation_cursor")
_MOST_WAITING = 4
_GRACE_S = 30.0
"""How long a session keeps its place before its client has declared itself alive."""

Message = dict[str, Any]


class _Refusal(UserError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class _Client:
    name: str
    session: Session
    seed: int
    is_guided: bool
    step: int = 0
    generation: int = 0
    is_alive: bool = False
    opened: float = field(default_factory=time.monotonic)
    places: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MOST_WAITING))


class LeRobotServer:
    def __init__(
        self,
        host: Host,
        reader: Reader,
        access: Access,
        config: ServeConfig,
        seeds: Iterator[int],
        contract: Message,
    ) -> None:
        self._host, self._reader, self._config, self._seeds = host, reader, config, seeds
        self._contract, self._instance = contract, uuid.uuid4().hex
        self._limit = int(config.max_message_mb * 2**20)
        self._clients: dict[str, _Client] = {}
        self._lock = threading.Lock()
        self.endpoint = (
            f"{'tls' if access.tls.cert_file else 'tcp'}/{access.endpoint(config.zenoh.port or 0)}"
        )
        self._zenoh = open_transport(self.endpoint, access, self._limit)
        deployment = f"lerobot/inference/v1/deployments/{config.zenoh.deployment}"
        instance = f"{deployment}/instances/{self._instance}"
        self._sessions = f"{instance}/sessions"
        queries = {
            f"{deployment}/describe": self._describe,
            f"{instance}/open": self._open,
            f"{self._sessions}/*/control": self._control,
        }
        self._declared: list[Any] = [
            *(
                self._zenoh.declare_queryable(key, partial(self._on_query, each))
                for key, each in queries.items()
            ),
            self._zenoh.declare_subscriber(f"{self._sessions}/*/obs", self._on_observation),
            # The client waits for this, though it sends nothing to a policy that has no language.
            self._zenoh.declare_subscriber(f"{self._sessions}/*/language/request", lambda _: None),
            self._zenoh.liveliness().declare_subscriber(f"{self._sessions}/*/alive", self._on_presence),
            self._zenoh.liveliness().declare_token(f"{instance}/alive"),
        ]

    def close(self) -> None:
        for each in reversed(self._declared):
            each.undeclare()
        self._zenoh.close()

    def _on_query(self, answer: Callable[[Message], Message], query: zenoh.Query) -> None:
        request: Message = {}
        with query:
            try:
                request = self._envelope(query.payload)
                reply = self._reply(request, **answer(self._body(request, query.payload)))
            except Exception as error:
                reply = self._error(request, error)
            query.reply(query.key_expr, reply)

    def _describe(self, _: Message) -> Message:
        descriptor = {
            "deployment": self._config.zenoh.deployment,
            "instance_id": self._instance,
            "artifact_identity": self._instance,
            "semantics": self._config.zenoh.semantics,
            "ready": True,
            "capabilities": self._contract,
            "execution_contracts": ["chunk_alignment_v2"],
            "limits": {"max_input_chars": MAX_TASK_CHARS, "max_output_chars": 0},
        }
        return {"message_type": "descriptor", "body": descriptor}

    def _open(self, body: Message) -> Message:
        contract = self._contract
        expected = {name: contract[name] for name in ("features", "action_feature")}
        for name, value in (expected | {"semantics": self._config.zenoh.semantics}).items():
            if body.get(name) != value:
                raise _Refusal("incompatible", f"The client's {name} must be {value}.")
        interval = body.get("action_interval")
        if not isinstance(interval, float) or not math.isclose(
            interval, contract["action_interval"], rel_tol=1e-6
        ):
            raise _Refusal("incompatible", f"Use --fps={1 / contract['action_interval']:g}.")
        if body.get("mode") not in contract["modes"]:
            raise _Refusal("unsupported", f"Use one of these modes: {', '.join(contract['modes'])}.")
        with self._lock:
            for name, client in list(self._clients.items()):
                if not client.is_alive and time.monotonic() - client.opened > _GRACE_S:
                    del self._clients[name]
            if len(self._clients) >= self._config.max_clients:
                raise _Refusal("incompatible", "The server has all the clients that --max_clients allows.")
            name, seed = uuid.uuid4().hex, next(self._seeds)
            client = _Client(
                f"LeRobot client {name[:6]}", self._host.session(), seed, body["mode"] != "chunk"
            )
            self._clients[name] = client
        logger.info("%s has come, and has the seed %d.", client.name, seed)
        accepted = {"artifact_identity": self._instance, "capabilities": contract, "mode": body["mode"]}
        accepted["chunk_settings"] = body.get("chunk_settings")
        return {"message_type": "accepted", "session_id": name, "body": accepted}

    def _control(self, body: Message) -> Message:
        client, operation = self._client(body), body.get("operation")
        if operation not in ("reset", "invalidate", "close"):
            raise _Refusal("unsupported", "The operation must be reset, invalidate or close.")
        client.generation = body["generation"]
        if operation == "reset":
            client.step = 0
        elif operation == "close":
            self._drop(body["session_id"])
        return {
            "message_type": "ack",
            "body": {"operation": operation, "applied_generation": client.generation},
        }

    def _on_presence(self, sample: zenoh.Sample) -> None:
        name = _session_of(sample)
        if sample.kind == zenoh.SampleKind.DELETE:
            self._drop(name)
        elif client := self._clients.get(name):
            client.is_alive = True

    def _drop(self, name: str) -> None:
        with self._lock:
            if client := self._clients.pop(name, None):
                logger.info("%s has left.", client.name)

    def _on_observation(self, sample: zenoh.Sample) -> None:
        """Returns without waiting for the policy, so that one client's requests never queue before another's."""
        request: Message = {}
        send = partial(self._send, _session_of(sample))
        try:
            request = self._envelope(sample.payload)
            body = self._body(request, sample.payload)
            if body["session_id"] != _session_of(sample):
                raise _Refusal("malformed", "The message names another session than its key does.")
            client = self._client(body)
            if body["generation"] != client.generation:
                raise _Refusal("stale", "The observation is from before the last reset.")
            asked = self._request(client, body)
            if not client.places.acquire(blocking=False):
                raise _Refusal("busy", "Wait for a chunk before asking for the next.")
            client.step += self._contract["execution_steps"]
            client.session.submit(asked).add_done_callback(partial(self._on_chunk, client, request, send))
        except Exception as error:
            send(self._error(request, error))

    def _send(self, session: str, reply: bytes) -> None:
        if session.isalnum():  # a wildcard would reach every client
            with contextlib.suppress(zenoh.ZError):  # the server is stopping
                self._zenoh.put(f"{self._sessions}/{session}/act", reply)

    def _request(self, client: _Client, body: Message) -> Request:
        if not isinstance(features := body.get("features"), dict):
            raise _Refusal("malformed", "The observation has no features.")
        read = [each["name"] for each in self._contract["features"] if each["name"] in features]
        frame, task = self._reader.frame(
            {name: _array(features[name]) for name in read} | {"task": body.get("task")}
        )
        left_over = None
        if client.is_guided and body.get("canonical_continuation") is not None:
            if type(delay := body.get("delay")) is not int or delay < 0:
                raise _Refusal("malformed", "The delay must be a whole number, from 0.")
            left_over = LeftOver(_array(body["canonical_continuation"]), delay)
        return Request([frame], task, client.seed, client.step, left_over)

    def _on_chunk(
        self, client: _Client, request: Message, send: Callable[[bytes], None], done: "Future[np.ndarray]"
    ) -> None:
        client.places.release()
        if error := done.exception():
            client.step = max(0, client.step - self._contract["execution_steps"])
            send(self._error(request, error))
            return
        steps = self._contract["prediction_steps" if client.is_guided else "execution_steps"]
        chunk = done.result()[:steps].astype("<f4")
        actions: Message = {_KIND: "tensor", "dtype": "float32", "endianness": "little"}
        actions |= {"shape": chunk.shape, "data": chunk.tobytes()}
        body = {name: request["body"].get(name) for name in _ECHOED}
        body |= {"artifact_identity": self._instance, "canonical_actions": actions, "execution_steps": steps}
        # The client only hands these back, beside the left-over actions in the robot's units, which suffice.
        body["model_actions"] = actions if client.is_guided else None
        send(self._reply(request, "action", body))

    def _client(self, body: Message) -> _Client:
        if (client := self._clients.get(body["session_id"])) is None:
            raise _Refusal("stale", "The session has ended.")
        return client

    def _envelope(self, payload: zenoh.ZBytes | None) -> Message:
        message = unpack(payload.to_bytes() if payload else b"")
        kinds = dict.fromkeys(_IDS, str) | {"generation": int, "body": dict}
        if message.get("version") != 1 or any(type(message.get(name)) is not kinds[name] for name in kinds):
            raise _Refusal("protocol", "The message is not in version 1 of LeRobot's protocol.")
        return message

    def _body(self, request: Message, payload: zenoh.ZBytes | None) -> Message:
        """With the ids. The size is judged only now, so that the client can tell that the error is for it."""
        if payload and len(payload) > self._limit:
            raise _Refusal("malformed", "The message is larger than the server's --max_message_mb allows.")
        return request["body"] | {name: request[name] for name in _IDS}

    def _reply(self, request: Message, message_type: str, body: Message, **ids: str) -> bytes:
        own = {name: request.get(name, 0 if name == "generation" else "") for name in _IDS}
        own["instance_id"] = own["instance_id"] or self._instance
        return bytes(pack({"version": 1, "message_type": message_type, **own, **ids, "body": body}))

    def _error(self, request: Message, error: BaseException) -> bytes:
        code = getattr(error, "code", "malformed") if isinstance(error, UserError) else "execution"
        return self._reply(request, "error", {"code": code, "message": explain(error, "A LeRobot client")})


def _session_of(sample: zenoh.Sample) -> str:
    return str(sample.key_expr).split("/")[-2]


def _array(record: Any) -> np.ndarray:
    try:
        if record[_KIND] == "rgb" and record["encoding"] == "jpeg":
            with Image.open(io.BytesIO(record["data"]), formats=["JPEG"]) as image:
                if max(image.size) > MAX_IMAGE_SIDE:
                    raise ValueError(f"an image may have at most {MAX_IMAGE_SIDE} pixels a side")
                return np.asarray(image)
        array = to_array(record["data"], record["dtype"], record["shape"])
        return array.byteswap() if record.get("endianness") == "big" else array
    except (ValueError, TypeError, LookupError, OSError, Image.DecompressionBombError) as error:
        raise _Refusal("malformed", f"An array or an image is malformed: {error!r:.200}") from None
