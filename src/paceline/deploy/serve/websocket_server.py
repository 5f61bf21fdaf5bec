"""openpi's protocol: one WebSocket for each client, on which observations and chunks take turns."""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

import numpy as np
from websockets import http11
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.server import ServerConnection, serve

from paceline.deploy.serve.access import Access
from paceline.deploy.serve.config import ServeConfig
from paceline.deploy.serve.observations import Reader
from paceline.deploy.serve.reporting import explain
from paceline.errors import UserError
from paceline.features import Observation
from paceline.formatting import counted
from paceline.inference.chunks import LeftOver, Request
from paceline.inference.host import Host, Session
from paceline.inference.wire import OURS, SILENT, VERSION, pack, unpack

logger = logging.getLogger(__name__)

_OPTIONS = {"seed", "step", "whole_chunk", "earlier", "left_over", "delay"}
_PAUSE_S = 2.0


class _Connection(ServerConnection):
    recv_bufsize = 2**20  # an image in a read or two


class _Client:
    """The protocol knows no episodes, so a connection is one, until its client sends the step 0.

    For a client that never sends a step, a pause ends what the server remembers of its episode. Otherwise a robot
    that has been put back to its start would get actions from the last episode's frames and chunks.
    """

    def __init__(self, name: str, session: Session, reader: Reader, seed: int) -> None:
        self._name, self._session, self._reader = name, session, reader
        self._about = about = session.description
        self._seed, self._step, self._answered = seed, 0, time.monotonic()
        self._history: deque[Observation] = deque(maxlen=about.history)
        self._pause_resets = about.frame_by_frame or (about.history > 1 and about.n_action_steps == 1)

    def answer(self, data: str | bytes) -> memoryview:
        if isinstance(data, str):
            raise UserError("The message is text. Send a binary MessagePack map.")
        message, about = unpack(data), self._about
        options = message.pop(OURS, {})
        if not isinstance(options, dict) or options.keys() - _OPTIONS:
            raise UserError(f"{OURS} must be a map with some of: {', '.join(sorted(_OPTIONS))}.")
        self._pause_resets &= "step" not in options
        if self._pause_resets and self._step and time.monotonic() - self._answered > _PAUSE_S:
            logger.info("%s has paused for over %g s, so a new episode starts.", self._name, _PAUSE_S)
            self._step = 0
        seed, step = _count(options, "seed", self._seed), _count(options, "step", self._step)
        frame, task = self._reader.frame(message)
        frames = self._frames(frame, options, step)
        started = time.perf_counter()
        chunk = self._session.submit(Request(frames, task, seed, step, _left_over(options))).result()
        timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
        self._seed, self._step, self._answered = seed, step + about.n_action_steps, time.monotonic()
        self._history.extend(frames)
        actions = chunk if options.get("whole_chunk") is True else chunk[: about.n_action_steps]
        return pack({"actions": actions, "server_timing": timing})

    def _frames(self, frame: Observation, options: dict[str, Any], step: int) -> list[Observation]:
        depth = self._about.history
        if (earlier := options.get("earlier")) is not None:
            if not isinstance(earlier, list) or len(earlier) != depth - 1:
                raise UserError(f"{OURS}.earlier must be a list of {counted(depth - 1, 'observation')}.")
            return [*(self._reader.frame(each)[0] for each in earlier), frame]
        if len(frames := self._reader.unstacked(frame)) == depth:
            return frames
        if self._about.n_action_steps > 1 or options.get("whole_chunk") or step not in (0, self._step):
            raise UserError(
                f"The policy reads the last {depth} frames, and this client skips some. "
                f"Stack {depth} of each value along a new first axis, oldest first. Or serve with "
                "--policy.n_action_steps=1 and ask at every step, and the server keeps each client's frames."
            )
        return [*self._history, frame][-depth:] if step else [frame] * depth


def _count(options: dict[str, Any], name: str, default: int) -> int:
    if type(value := options.get(name, default)) is not int or not 0 <= value < 2**63:
        raise UserError(f"{OURS}.{name} must be a whole number, from 0.")
    return value


def _left_over(options: dict[str, Any]) -> LeftOver | None:
    if (actions := options.get("left_over")) is None:
        return None
    if not isinstance(actions, np.ndarray):
        raise UserError(f"{OURS}.left_over must be an array.")
    return LeftOver(actions, _count(options, "delay", 0))


class OpenpiServer:
    def __init__(self, host: Host, reader: Reader, access: Access, config: ServeConfig, seeds: Iterator[int]):
        self._host, self._reader, self._access, self._seeds = host, reader, access, seeds
        self._places, self._numbers = threading.Semaphore(config.max_clients), itertools.count(1)
        self._connections: set[ServerConnection] = set()
        about = host.description
        self._metadata = asdict(about) | {OURS: VERSION, "aliases": reader.aliases}
        tls = access.ssl_context()
        try:
            family = socket.AF_INET6 if access.address.version == 6 else socket.AF_INET
            listener = socket.create_server((str(access.address), config.port), family=family)
        except OSError as error:
            raise UserError(
                f"Can't listen on {access.endpoint(config.port)}: {os.strerror(error.errno or 0)}. "
                "Choose another --port or --host."
            ) from None
        self.url = f"{'wss' if tls else 'ws'}://{access.endpoint(listener.getsockname()[1])}"
        self._server = serve(
            self._converse,
            sock=listener,
            ssl=tls,
            process_request=self._screen,
            compression=None,
            max_size=int(config.max_message_mb * 2**20),
            max_queue=1,
            close_timeout=1,
            server_header=None,
            logger=SILENT,
            create_connection=_Connection,
        )
        threading.Thread(target=self._server.serve_forever, name="openpi", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        for connection in list(self._connections):  # which websockets 15 leaves open
            connection.close(CloseCode.GOING_AWAY)

    def _screen(self, connection: ServerConnection, request: http11.Request) -> http11.Response | None:
        # Any web page may open a WebSocket to loopback. Only browsers name an origin, and they always do.
        if "Origin" in request.headers:
            return connection.respond(
                HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin header.\n"
            )
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if not self._access.admits(",".join(request.headers.get_all("Authorization"))):
            logger.warning("A client at %s lacks the token.", connection.remote_address[0])
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Give the server's token as the API key.\n")
        return None

    def _converse(self, connection: ServerConnection) -> None:
        name = f"Client {next(self._numbers)} at {connection.remote_address[0]}"
        with contextlib.ExitStack() as stack:
            self._connections.add(connection)
            stack.callback(self._connections.discard, connection)
            try:
                if not self._places.acquire(blocking=False):
                    raise UserError("The server has all the clients that --max_clients allows.")
                stack.callback(self._places.release)
                session = stack.enter_context(contextlib.closing(self._host.session()))
                self._take_turns(connection, session, name)
            except UserError as error:
                # openpi's client would take a first message for the metadata, but it shows this reason.
                connection.close(CloseCode.TRY_AGAIN_LATER, explain(error, name))
            except ConnectionClosed as error:
                if error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG:
                    logger.warning("%s has sent more than --max_message_mb allows.", name)
                logger.info("%s has left.", name)

    def _take_turns(self, connection: ServerConnection, session: Session, name: str) -> None:
        seed = next(self._seeds)
        client, complaint = _Client(name, session, self._reader, seed), ""
        logger.info("%s has come, and has the seed %d.", name, seed)
        connection.send(pack(self._metadata | {"seed": seed}))
        while True:
            data = connection.recv()
            try:
                reply: memoryview | str = client.answer(data)
            except Exception as error:
                # A client that goes on at its control rate would fill the log.
                reply = complaint = explain(error, name, quietly=bool(complaint))
            connection.send(reply)
