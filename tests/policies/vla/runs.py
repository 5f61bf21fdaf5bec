"""Fine-tuning tiny VLAs through the real engine."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import torch

from paceline.compat.pretrained import save_pretrained
from paceline.inference.loading import choose_weights, load_predictor
from paceline.policies.flow.siglip import Tower
from tests.policies.vla.tiny import make_draws, make_stats, raw_batch, scrambled, tiny_config

UNCACHED = "--dataset.cache_gb=0"
BF16 = "--accelerator.mixed_precision=bf16"
SGD = ("--optimizer.type=sgd", "--optimizer.lr=1e-2")


def write_base(folder, kind, vlm, seed=0, **changes):
    """As in LeRobot's checkpoints, the two streams' matrices are bf16 and the rest is fp32."""
    config = tiny_config(kind, vlm, **changes)
    torch.manual_seed(seed)
    weights = {
        name: weight.bfloat16() if name.startswith("layers.") and weight.ndim == 2 else weight
        for name, weight in scrambled(config.build()).state_dict().items()
    }
    save_pretrained(folder, config, weights, make_stats(config))
    return folder


def flags(data, base, folder, *extra):
    """Two epochs of `data`. Runs in one folder share a cache."""
    return [
        f"--dataset.root={data}",
        f"--dataset.cache_dir={Path(folder).parent / 'cache'}",
        f"--policy.path={base}",
        f"--output_dir={folder}",
        *("--steps=8", "--global_batch_size=4", "--log_freq=1", "--num_workers=0", "--policy.device=cpu"),
        *extra,
    ]


@contextlib.contextmanager
def counting_tower(folder):
    """Leaves in `folder`, for each rank, the number of its tower's runs."""
    forward, calls = Tower.forward, []

    def counted(tower, images):
        calls.append(len(images))
        return forward(tower, images)

    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    with mock.patch.object(Tower, "forward", counted):
        yield
    Path(folder, f"tower{rank}.json").write_text(json.dumps(len(calls)))


def tower_runs(folder, rank=0):
    return json.loads(Path(folder, f"tower{rank}.json").read_text())


def outputs_of(policy, processor, autocast=contextlib.nullcontext):
    """The loss of a fixed batch, and the predicted actions."""
    batch = processor(processor.on_host(raw_batch(policy.config)))
    with torch.no_grad(), autocast():
        return policy(batch, make_draws(policy))["loss"], policy.predict(batch, make_draws(policy))


def load(path):
    saved = choose_weights(str(path))
    predictor = load_predictor(saved, saved.config, torch.device("cpu"))
    return predictor.policy, predictor.processor
