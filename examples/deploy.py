"""A control loop: observe, act, wait for the next tick.

    python examples/deploy.py outputs/my_run --seconds=10
    python examples/deploy.py ws://127.0.0.1:8000 --seconds=10   # with `paceline serve outputs/my_run`

Put your robot's driver in the place of `StandInRobot`.
"""

import argparse
import time

import numpy as np

import paceline


class StandInRobot:
    """Has whatever sensors the policy reads, all at rest."""

    def __init__(self, features):
        self._features = features

    def observe(self):
        """Vectors in the dataset's units and uint8 (H, W, C) images, under the dataset's names."""
        return {
            name: np.zeros((*feature.shape[1:], 3), np.uint8)
            if feature.type == "VISUAL"
            else np.zeros(feature.shape)
            for name, feature in self._features.items()
        }

    def send(self, action):
        print("action", *(f"{value:.3f}" for value in action))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("policy", help="a checkpoint, or a server's URL")
    parser.add_argument("--task", default="", help="the instruction, for a policy that reads one")
    parser.add_argument(
        "--fps", type=float, help="the dataset's frame rate, if the checkpoint doesn't say it"
    )
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--join", help="auto computes the next chunk while the present one runs")
    parser.add_argument("--trust_remote_code", action="store_true", help="import a policy's own class")
    flags = parser.parse_args()

    if flags.policy.startswith(("ws://", "wss://")):
        agent = paceline.AsyncAgent(flags.policy, join=flags.join or "auto")
    else:
        agent = paceline.load_policy(flags.policy, trust_remote_code=flags.trust_remote_code)
        if flags.join:
            agent = paceline.AsyncAgent(agent, join=flags.join)
    if (fps := agent.fps or flags.fps) is None:
        parser.error("this checkpoint doesn't say its frame rate: give the dataset's as --fps")
    if flags.fps not in (None, fps):
        parser.error(
            f"the policy was trained at {fps:g} fps, and would move at another speed: leave out --fps"
        )
    robot = StandInRobot(agent.features)
    agent.reset()  # before every episode
    for _ in range(round(flags.seconds * fps)):
        next_tick = time.monotonic() + 1 / fps
        robot.send(agent.act(robot.observe() | {"task": flags.task}))
        time.sleep(max(0, next_tick - time.monotonic()))


if __name__ == "__main__":
    try:
        main()
    except paceline.PacelineError as error:
        # Stop your robot here.
        raise SystemExit(str(error)) from None
