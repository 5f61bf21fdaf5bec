"""What `paceline serve` adds to a prediction, on loopback, for two 480×640 cameras.

    python -m benchmarks.serving [--rounds=5] [--requests=200]

The server and the client are two processes. The figure is a round trip, less the time inside the predictor: packing,
both transfers, unpacking, checks and the hand-over between threads. The policy is a mean of a few pixels, since
its own time is taken off anyway.
"""

import argparse
import signal
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks import harness

CAMERAS = ("observation.images.top", "observation.images.wrist")
JOINTS, CHUNK = 14, 50
TARGET_MS = 3.0


def run_server() -> None:
    from dataclasses import dataclass

    import torch

    import paceline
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
    predictor = Timed(policy, policy.config.build_processor({}), torch.device("cpu"))
    paceline.serve(paceline.Agent(predictor), paceline.ServeConfig(port=0))


def added(ask, requests: int) -> harness.Figures:
    rng = np.random.default_rng(0)
    frame = {name: rng.integers(256, size=(480, 640, 3), dtype=np.uint8) for name in CAMERAS}
    frame["observation.state"] = rng.normal(size=JOINTS).astype(np.float32)
    times = []
    for _ in range(10 + requests):
        started = time.perf_counter()
        inside = ask(frame)
        times.append(1000 * (time.perf_counter() - started - float(inside)))
    return {"median_ms": statistics.median(times[10:]), "p99_ms": float(np.percentile(times[10:], 99))}


def measure(url: str, rounds: int, requests: int) -> None:
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    import paceline

    theirs = WebsocketClientPolicy(url)
    with paceline.AsyncAgent(url, join="wait") as ours:
        sides = {
            "openpi-client": lambda: added(lambda frame: theirs.infer(frame)["actions"][0, 0], requests),
            "AsyncAgent": lambda: added(lambda frame: ours.reset() or ours.act(frame)[0], requests),
        }
        results = harness.alternate(sides, rounds)
    for name, figures in results.items():
        median, worst = harness.median(figures, "median_ms"), harness.median(figures, "p99_ms")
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
