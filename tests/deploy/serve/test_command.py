"""`paceline serve` and `paceline.serve`, with policies of a user's own."""

import json
import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import paceline
from paceline.cli.main import main
from paceline.features import STATE
from tests.deploy.serve.support import free_port, observations, played, server_process
from tests.training.support import ROOT, run


@pytest.mark.slow
def test_it_serves_a_users_class_with_the_settings_given_until_a_signal(vectors, tmp_path):
    flags = ["--policy.type=examples.flow_policy:FlowMLPConfig", "--policy.width=8", "--policy.device=cpu"]
    folder = run(
        [*flags, f"--dataset.root={vectors}", f"--output_dir={tmp_path}/run", "--steps=1", "--num_workers=0"]
    )
    local = paceline.load_policy(folder, n_action_steps=3, flow_steps=2)
    frames, env = observations(local, 7), os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    with pytest.raises(AssertionError, match="add --trust_remote_code"), server_process(folder, env=env):
        pass
    settings = ["--trust_remote_code", "--policy.n_action_steps", "3", "--policy.flow_steps=2"]
    with server_process(folder, *settings, f"--zenoh.port={free_port()}", env=env) as server:
        assert "lerobot-rollout --inference.type=remote" in server.banner
        with paceline.AsyncAgent(server.url, join="wait", timeout_s=120) as remote:
            np.testing.assert_array_equal(played(remote, frames), played(local, frames))
            server.send_signal(signal.SIGINT)
            assert server.wait() == 0 and "Traceback" not in server.stdout.read()
            with pytest.raises(paceline.PacelineError, match="has gone"):
                played(remote, frames)


class Linear(torch.nn.Module):
    def __init__(self, state, action):
        super().__init__()
        self.layer = torch.nn.Linear(state, action)

    def forward(self, batch):
        return (self.predict(batch) - batch["action"]).square().mean()

    def predict(self, batch):
        return self.layer(batch[STATE])


def test_python_serves_a_plain_module(vectors, tmp_path, monkeypatch):
    shapes = json.loads((vectors / "meta/info.json").read_text())["features"]
    model, data = (
        Linear(*shapes[STATE]["shape"], *shapes["action"]["shape"]),
        paceline.DatasetConfig(root=vectors),
    )
    config = paceline.TrainConfig(dataset=data, steps=1, num_workers=0, output_dir=tmp_path / "run")
    agent = paceline.load_policy(paceline.train(config, policy=model), policy=model, device="cpu")
    frames, port, served = observations(agent, 3), free_port(), []

    def robot():
        try:
            with paceline.AsyncAgent(f"ws://127.0.0.1:{port}", join="wait", timeout_s=120) as remote:
                served.extend(played(remote, frames))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    def start_when_ready(message, *_):
        if message.startswith("Ready"):
            threading.Thread(target=robot).start()

    monkeypatch.setattr("paceline.deploy.serve.server.logger.info", start_when_ready)
    paceline.serve(agent, paceline.ServeConfig(port=port))
    np.testing.assert_array_equal(served, played(agent, frames))


def test_its_help_names_every_section(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    assert all(
        word in text for word in ("CHECKPOINT", "--port=8000", "--tls.cert_file", "--zenoh.port", "--source")
    )
