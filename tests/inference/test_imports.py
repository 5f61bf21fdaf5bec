"""A robot's computer loads nothing of training, data, ranks or simulators."""

import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).parents[1] / "fixtures/format_1/run"
UNNEEDED = {"training", "optim", "data", "distributed", "launch", "envs", "eval", "tracking", "bridge"}
PROGRAM = """
import sys
import numpy as np
import paceline

agent = paceline.load_policy(sys.argv[1], device="cpu")
agent.act({
    name: np.zeros((*each.shape[1:], 3), np.uint8) if each.type == "VISUAL" else np.zeros(each.shape)
    for name, each in agent.features.items()
})
print(*(name.split(".")[1] for name in sys.modules if name.startswith("paceline.")))
"""


def test_loading_a_policy_and_acting_import_none_of_them():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, RUN], text=True)
    packages = set(printed.split())
    assert {"inference", "policies"} <= packages
    assert not packages & UNNEEDED
