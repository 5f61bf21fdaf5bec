"""What `paceline serve` adds to a prediction, on loopback, for two 480×640 cameras.

    python -m benchmarks.serving [--rounds=5] [--requests=200]

Each side is timed from observation to action, less the time inside the predictor, in a process of its own. What
serving adds is a client's time less the local agent's: packing, both transfers, unpacking and the hand-over between
threads. The policy is a mean of a few pixels, since its own time is taken off anyway.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

from benchmarks import harness

CAMERAS = ("observation.images.top", "observation.images.wrist")
JOINTS, CHUNK = 14, 50
SIDES = ("local", "AsyncAgent", "openpi-client")
TARGET_MS = 3.0


def make_agent():
    from dataclasses import dataclass

    import torch

    import paceline
    from paceline.device.selection import take_device
    from paceline.inference.predictor import PolicyPredictor

    class Glance(paceline.Policy):
        def predict(self, batch, draws):
            return sum(batch[name][..., :2, :2].mean() for name in CAMERAS).expand(1, CHUNK, JOINTS)

    @dataclass
    class Timed(PolicyPredictor):
        def chunks(self, situations, width=1):
            """The first action carries the time, so that the client can take it off its own."""
            started = time.perf_counter()
            chunk = super().chunks(situations, width)[0].copy()
            chunk[0, 0] = time.perf_counter() - started
            return [chunk]

    inputs = dict.fromkeys(CAMERAS, paceline.Feature(paceline.FeatureType.VISUAL, (3, 480, 640)))
    inputs["observation.state"] = paceline.Feature(paceline.FeatureType.STATE, (JOINTS,))

    class GlanceConfig(paceline.PolicyConfig):
        type = "glance"

    policy = Glance()
    policy.config = GlanceConfig(
        n_action_steps=CHUNK,
        input_features=inputs,
        output_features={"action": paceline.Feature(paceline.FeatureType.ACTION, (JOINTS,))},
        normalization_mapping=dict.fromkeys(["VISUAL", "STATE", "ACTION"], "IDENTITY"),
    )
    torch.set_num_threads(1)
    predictor = Timed(policy, policy.config.build_processor({}), take_device("cpu"))
    return paceline.Agent(predictor)


def run_server() -> None:
    import paceline

    paceline.serve(make_agent(), paceline.ServeConfig(port=0))


def asker(side: str, url: str):
    """The function from an observation to the first number of its action."""
    if side == "openpi-client":
        from openpi_client.websocket_client_policy import WebsocketClientPolicy

        policy = WebsocketClientPolicy(url)
        return lambda frame: policy.infer(frame)["actions"][0, 0]
    import paceline

    agent = make_agent() if side == "local" else paceline.AsyncAgent(url, join="wait")
    return lambda frame: agent.reset() or agent.act(frame)[0]


def run_client(side: str, url: str, requests: int) -> None:
    ask, rng = asker(side, url), np.random.default_rng(0)
    frame = {name: rng.integers(256, size=(480, 640, 3), dtype=np.uint8) for name in CAMERAS}
    frame["observation.state"] = rng.normal(size=JOINTS).astype(np.float32)
    times = []
    for _ in range(10 + requests):
        started = time.perf_counter()
        inside = ask(frame)
        times.append(1000 * (time.perf_counter() - started - float(inside)))
    harness.report(median_ms=statistics.median(times[10:]), p99_ms=float(np.percentile(times[10:], 99)))


def measure(url: str, rounds: int, requests: int) -> None:
    def side(name: str) -> harness.Figures:
        program = f"from benchmarks.serving import run_client; run_client({name!r}, {url!r}, {requests})"
        return harness.run("paceline", "-c", program, env={"no_proxy": "*"}).figures

    results = harness.alternate({name: partial(side, name) for name in SIDES}, rounds)
    local = harness.median(results.pop("local"), "median_ms")
    print(f"The local agent spends {local:.2f} ms outside the predictor")
    for name, figures in results.items():
        median, worst = (harness.median(figures, key) - local for key in ("median_ms", "p99_ms"))
        print(f"{name}: serving adds {median:.2f} ms (target {TARGET_MS:g}); 99th percentile {worst:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=200)
    flags = parser.parse_args()
    harness.print_hardware()
    command = [sys.executable, "-c", "from benchmarks.serving import run_server; run_server()"]
    with subprocess.Popen(command, cwd=harness.ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[1] for line in server.stdout if line.startswith("openpi"))
            measure(url, flags.rounds, flags.requests)
        finally:
            server.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
