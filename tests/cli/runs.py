"""Command lines of tiny runs, and what they leave behind."""

import json
import sys

from tests.policies.tiny import TINY_ACT

TRAIN = [sys.executable, "-m", "paceline", "train"]


def tiny_flags(dataset_root):
    policy = [f"--policy.{name}={json.dumps(value)}" for name, value in TINY_ACT.items()]
    data = [f"--dataset.root={dataset_root}", "--dataset.repo_id=null", "--num_workers=0"]
    return ["--policy.type=act", "--policy.device=cpu", *policy, *data, "--log_freq=1"]


def logged_steps(run_dir):
    file = run_dir / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line)["step"] for line in whole_lines]


def final_weights(run_dir):
    return (run_dir / "checkpoints/last/pretrained_model/model.safetensors").read_bytes()
