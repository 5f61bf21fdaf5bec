"""Servers on loopback, with tiny policies."""

import contextlib
import socket
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import torch

from paceline.cli.flags import parse
from paceline.deploy.serve.config import ServeConfig
from paceline.deploy.serve.server import check, listening
from paceline.inference.agent import Agent
from paceline.inference.async_agent import AsyncAgent
from paceline.inference.predictor import PolicyPredictor
from paceline.robot import Robot
from tests.eval.support import make_predictor
from tests.policies.vla import tiny

TOKEN = "a-token-for-the-tests"


def make_agent(kind="act", **fields):
    return Agent(make_predictor(kind, **fields), Robot(fps=10))


def make_vla(vlm, kind="smolvla", robot=None, **fields):
    config = tiny.tiny_config(kind, vlm, **fields)
    torch.manual_seed(0)
    parts = tiny.scrambled(config.build()), config.build_processor(tiny.make_stats(config))
    return Agent(PolicyPredictor(*parts, torch.device("cpu")), robot or Robot(fps=10))


def observations(agent, count, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            name: rng.integers(256, size=(*each.shape[1:], 3), dtype=np.uint8)
            if each.type == "VISUAL"
            else rng.normal(size=each.shape).astype(np.float32)
            for name, each in agent.features.items()
        }
        | {"task": tiny.TASKS[0]}
        for _ in range(count)
    ]


def played(agent, frames, seed=0):
    agent.reset(seed)
    return np.array([agent.act(frame) for frame in frames])


def serving(agent, *flags):
    """In this process. Yields the URL."""
    config = parse(ServeConfig, ["--port=0", *flags])
    return listening(agent, config, check(config))


@contextlib.contextmanager
def server_process(checkpoint, *flags, env=None, prefix=()):
    """The real command. Yields it, with its `url` and the `banner` that it has printed."""
    command = [*prefix, sys.executable, "-m", "paceline", "serve", str(checkpoint), "--port=0", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as process:
        try:
            process.banner = ""
            while "Ready." not in process.banner:
                process.banner += (line := process.stdout.readline())
                assert line, process.banner
            process.url = next(
                word for word in process.banner.split() if word.startswith(("ws://", "wss://"))
            )
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_certificates(folder):
    """ca.pem has signed server.pem and robot.pem, and other_ca.pem has signed stranger.pem."""

    def make(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-out", f"{name}.pem", "-subj", f"/CN={name}", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    for name in ("ca", "other_ca"):
        make(name, "-addext", "keyUsage=keyCertSign")
    for name, ca in {"server": "ca", "robot": "ca", "stranger": "other_ca"}.items():
        leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
        make(name, "-CA", f"{ca}.pem", "-CAkey", f"{ca}.key", *leaf)
    return folder


def tls_flags(folder):
    files = {"cert_file": "server.pem", "key_file": "server.key", "client_ca_file": "ca.pem"}
    return [f"--tls.{flag}={folder / name}" for flag, name in files.items()]


def played_late(agent, frames, latency, join, remote=False):
    """The actions of an AsyncAgent whose every chunk but the first is held back for `latency` steps."""
    policy, gate = agent.parts[0].policy, threading.Event()
    predict, actions = policy.predict, []
    gate.set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(policy, "predict", lambda *given: gate.wait() and predict(*given))
        )
        source = stack.enter_context(serving(agent)) if remote else agent
        ahead = stack.enter_context(AsyncAgent(source, join=join, timeout_s=120))
        stack.callback(gate.set)
        for step, frame in enumerate(frames):
            if ahead._pending and step - ahead._pending.step == latency:
                gate.set()
                ahead._pending.result()
                gate.clear()
            actions.append(ahead.act(frame))
            if step == 0:
                gate.clear()
                ahead._first_delay = latency  # in place of what the clock said of the first chunk
        assert ahead.stalls == 0
    return np.array(actions)
