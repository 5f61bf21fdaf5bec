"""Whole runs, with their checkpoints, validation and MFU. These alone need Paceline's own dependencies."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import paceline
from benchmarks.gpu.cases import CASES
from paceline.config.optimizer import EmaConfig
from paceline.config.parallel import AcceleratorConfig, ProfilerConfig
from tests.gpu.support import rounding

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed():
    for name in ("av", "cloudpickle", "filelock", "huggingface_hub", "pyarrow", "rich"):
        pytest.importorskip(
            name, reason="Paceline's dependencies aren't installed, so no whole run was tested"
        )


@pytest.mark.parametrize("graphs", [False, True])
def test_a_run_validates_saves_resumes_and_acts(world, graphs, tmp_path):
    case = CASES["act"].shrunk()
    dataset = case.dataset()
    windows = case.policy(dataset, tmp_path).windows()
    batch = dataset.samples(windows).gather(np.arange(8))
    items = [{key: values[row] for key, values in batch.items()} for row in range(8)]

    def train(name, steps):
        policy = case.policy(dataset, tmp_path)
        policy.device = world.device.type
        config = paceline.TrainConfig(
            policy=policy,
            output_dir=str(tmp_path / name),
            steps=steps,
            batch_size=2,
            num_workers=0,
            eval_steps=6,
            ema=EmaConfig(enable=True),
            accelerator=AcceleratorConfig(cuda_graphs=graphs),
            profiler=ProfilerConfig(peak_tflops=1),
        )
        return paceline.train(config, dataset=items, held_out=items)

    def weights(folder, step):
        saved = load_file(folder / "checkpoints" / f"{step:06d}" / "pretrained_model" / "model.safetensors")
        return torch.cat([saved[name].flatten() for name in sorted(saved)])

    train("resumed", 6)
    resumed, straight = train("resumed", 12), train("straight", 12)
    moved = (weights(resumed, 12) - weights(resumed, 6)).norm()
    assert (weights(resumed, 12) - weights(straight, 12)).norm() < rounding(world, "bf16") * moved
    last = json.loads((resumed / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["skipped_steps"]) == (12, 0)
    assert min(last["val/action_error"], last["mfu"], last["time/data_s"]) > 0

    frame = {key: batch[key][0] for key in dataset.features}
    observation = {key: each.movedim(0, -1).numpy() for key, each in frame.items()}
    assert np.isfinite(paceline.load_policy(resumed, device=world.device.type).act(observation)).all()
