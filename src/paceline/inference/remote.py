"""A policy behind `paceline serve`."""

import contextlib
import socket
import ssl
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from paceline.device.heap import keep_heap
from paceline.errors import PacelineError, UserError
from paceline.features import TASK, Feature, FeatureType
from paceline.inference.chunks import Description, Request
from paceline.inference.served import check_url
from paceline.inference.wire import OURS, SILENT, TOKEN_VARIABLE, VERSION, find_token, pack, unpack

File = str | Path | None


class RemoteSession:
    """It never reconnects: the robot has stopped meanwhile, and the address may now have another policy."""

    def __init__(
        self,
        url: str,
        timeout_s: float,
        token: str | None = None,
        ca_file: File = None,
        cert_file: File = None,
        key_file: File = None,
    ) -> None:
        check_url(url)
        self._url, self._stack, self._is_closed = url, contextlib.ExitStack(), False
        self._requests: SimpleQueue[tuple[memoryview, Future[np.ndarray]] | None] = SimpleQueue()
        token, tls = find_token(token), _tls(url, ca_file, cert_file, key_file)
        try:
            opened = connect(
                url,
                ssl=tls,
                additional_headers={"Authorization": f"Api-Key {token}"} if token else None,
                compression=None,
                proxy=None,
                open_timeout=timeout_s,
                close_timeout=1,
                max_size=2**24,
                logger=SILENT,
            )
            self._connection = self._stack.enter_context(opened)
            self.description = _description(_reply(self._connection.recv(timeout_s)), url)
        except BaseException as error:
            self._stack.close()
            if isinstance(error, OSError | WebSocketException):
                raise UserError(f"Can't connect to {url}: {_cause(error)}") from None
            raise
        keep_heap()
        # An executor's thread would keep the program from ending while a server hangs.
        threading.Thread(target=self._work, name="remote-policy", daemon=True).start()

    def submit(self, request: Request) -> "Future[np.ndarray]":
        """The frames have been copied when this returns."""
        if self._is_closed:
            raise PacelineError(f"The connection to {self._url} has ended. Make a new agent.")
        future: Future[np.ndarray] = Future()
        self._requests.put((_message(request), future))
        return future

    def close(self) -> None:
        self._is_closed = True
        self._requests.put(None)
        # A server that hangs answers no farewell, and leaves a thread stuck in a send or a receive.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._connection.socket, socket.SHUT_RDWR)
        self._stack.close()

    def _work(self) -> None:
        for message, future in iter(self._requests.get, None):
            try:
                future.set_result(self._exchange(message))
            except Exception as error:
                future.set_exception(error)

    def _exchange(self, message: memoryview) -> np.ndarray:
        try:
            self._connection.send(message)
            actions = _reply(self._connection.recv()).get("actions")
        except ConnectionClosed as error:
            cause = f" ({error.rcvd.reason})" if error.rcvd and error.rcvd.reason else ""
            raise PacelineError(
                f"The server at {self._url} has gone{cause}. Stop the robot, and make a new agent once it is back."
            ) from None
        about = self.description
        shape: tuple[int, ...] = actions.shape if isinstance(actions, np.ndarray) else ()
        if shape[1:] != (about.action_dim,) or shape[0] < about.n_action_steps:
            raise PacelineError(f"The server at {self._url} has answered with no chunk of actions.")
        return np.array(actions, np.float32)


def _message(request: Request) -> memoryview:
    *earlier, present = request.frames
    ours: dict[str, Any] = {
        "seed": request.seed,
        "step": request.step,
        "whole_chunk": True,
        "earlier": earlier,
    }
    if request.left_over:
        ours |= {"left_over": request.left_over.actions, "delay": request.left_over.delay}
    return pack({**present, TASK: request.task, OURS: ours})


def _reply(data: str | bytes) -> dict[str, Any]:
    if isinstance(data, str):
        raise UserError(data)
    return unpack(data)


def _description(metadata: dict[str, Any], url: str) -> Description:
    if metadata.get(OURS) != VERSION:
        raise UserError(f"{url} is not a `paceline serve` of this release. Install the same on both sides.")
    features = {
        name: Feature(FeatureType(each["type"]), tuple(each["shape"]))
        for name, each in metadata["features"].items()
    }
    about = Description(**{name: metadata[name] for name in Description.__annotations__})
    return replace(about, features=features)


def _tls(url: str, ca_file: File, cert_file: File, key_file: File) -> ssl.SSLContext | None:
    if not url.startswith("wss://"):
        if ca_file or cert_file or key_file:
            raise UserError(f"{url} is not encrypted. For TLS, start it with wss://.")
        return None
    if key_file and not cert_file:
        raise UserError("key_file needs its cert_file.")
    try:
        context = ssl.create_default_context(cafile=ca_file and Path(ca_file).expanduser())
        if cert_file:
            context.load_cert_chain(Path(cert_file).expanduser(), key_file and Path(key_file).expanduser())
    except OSError as error:
        files = ", ".join(str(file) for file in (ca_file, cert_file, key_file) if file)
        raise UserError(f"Can't use {files}: {error.strerror}. Give certificates and keys as PEM.") from None
    return context


def _cause(error: Exception) -> str:
    if isinstance(error, InvalidStatus):
        if error.response.status_code == 401:
            return f"it wants its token. Put that in the variable {TOKEN_VARIABLE}."
        return f"it answers {error.response.status_code} {error.response.reason_phrase}."
    return f"{str(error).rstrip('.') or 'no answer'}. Check that `paceline serve` runs there, and any certificates."
