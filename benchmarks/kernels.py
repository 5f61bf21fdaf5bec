"""What each CPU kernel gains: a step of each model with all of them, with each one left out, and with none.

    python -m benchmarks.kernels [--cases keypoints pixels act smolvla] [--rounds 7] [--threads 1]

A step is a forward pass, a backward pass and fused AdamW, in fp32, on one batch of random data. The variants share
their weights and take turns in one process. The clock is CPU time, and a figure is the median over the rounds of
a variant's time over that with all kernels. So 1.10 means that a step is 10% slower without that kernel.
"""

import argparse
import copy
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import harness
from benchmarks.gpu.synthetic import SyntheticDataset, write_vlm
from paceline.config.registry import config_class
from paceline.device import kernel_swap
from paceline.device.kernels.onednn import onednn_is_faster
from paceline.policies.features import bind_features
from paceline.policies.interface import Policy
from paceline.rng import draw

FRAMES = 250  # two episodes of PushT's usual length, which decides how many actions are padding
KERNELS = {
    "Conv1d": (torch.nn.Conv1d.forward, torch.nn.ConvTranspose1d.forward),
    "GroupNorm": (torch.nn.GroupNorm.forward,),
    "Mish": (torch.nn.Mish.forward,),
    "conv2d": ("conv2d",),
    "Dropout": (torch.nn.Dropout.forward,),
    "attention": ("scaled_dot_product_attention",),
    "Linear": (torch.nn.Linear.forward, "linear"),
    "needed tokens": ("update_tokens",),
}
"""Each one's keys in the tables of `kernel_swap`."""


@dataclass(frozen=True)
class Case:
    kind: str
    fields: dict[str, Any]
    batch: int
    image: tuple[int, int] | None
    steps: int
    kernels: tuple[str, ...]


_NO_DOWNLOAD = {"pretrained_backbone_weights": None}
_SMALL_DIFFUSION = _NO_DOWNLOAD | {"horizon": 16, "n_action_steps": 8, "down_dims": (64, 128, 256)}
_SMALL_SMOLVLA = {"num_vlm_layers": 8, "resize_imgs_with_padding": (128, 128), "load_vlm_weights": False}
CASES = {
    "keypoints": Case("diffusion", _SMALL_DIFFUSION, 64, None, 5, ("Conv1d", "GroupNorm", "Mish")),
    "pixels": Case("diffusion", _SMALL_DIFFUSION, 16, (96, 96), 1, ("Conv1d", "GroupNorm", "Mish", "conv2d")),
    "act": Case("act", _NO_DOWNLOAD, 2, (240, 320), 1, ("conv2d", "Dropout", "attention", "Linear")),
    "smolvla": Case("smolvla", _SMALL_SMOLVLA, 8, (96, 96), 1, ("Linear", "needed tokens")),
}


def plain_policy(case: Case, scratch: Path) -> tuple[Policy, dict[str, Any]]:
    """Without kernels, and a batch for it."""
    dataset = SyntheticDataset(FRAMES, int(case.image is not None), case.image or (0, 0), joints=6)
    vlm = {"vlm_model_name": write_vlm(scratch, tiny=False)} if case.kind == "smolvla" else {}
    config = bind_features(config_class(case.kind)(**case.fields, **vlm), dataset.features)
    samples = dataset.samples(config.windows())
    raw = samples.gather(np.linspace(0, len(samples), case.batch, endpoint=False, dtype=int))
    processor = config.build_processor(dataset.stats)
    with mock.patch.object(kernel_swap, "use_cpu_kernels", lambda model: model):
        return config.build(), processor(processor.on_host(raw))


def with_kernels(plain: Policy, left_out: tuple[object, ...]) -> Policy:
    """A copy that shares the weights."""
    kept = {
        table: {key: fast for key, fast in getattr(kernel_swap, table).items() if key not in left_out}
        for table in ("LAYERS", "FUNCTIONS")
    }
    with mock.patch.multiple(kernel_swap, **kept):
        shared = {id(weight): weight for weight in plain.parameters()}
        return kernel_swap.use_cpu_kernels(copy.deepcopy(plain, shared))


def measure(name: str, rounds: int) -> str:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        plain, batch = plain_policy(case, Path(scratch))
    draws = draw(plain.loss_draws(), seed=0, step=0, first=0, count=case.batch)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-5, fused=True)

    def time_steps(policy: Policy) -> harness.Figures:
        start = time.process_time()
        for _ in range(case.steps):
            sum(policy(batch, draws).values()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"step_s": (time.process_time() - start) / case.steps}

    policies = {f"without {kernel}": with_kernels(plain, KERNELS[kernel]) for kernel in case.kernels}
    policies |= {"with all": with_kernels(plain, ()), "with none": plain}
    sides = {variant: partial(time_steps, policy) for variant, policy in policies.items()}
    for warm_up in sides.values():
        warm_up()
    results = harness.alternate(sides, rounds)
    with_all = results.pop("with all")
    lines = [f"{name}, batch {case.batch}: {harness.median(with_all, 'step_s'):.3f} s with all kernels"]
    for variant, figures in results.items():
        ratios = [ours["step_s"] / base["step_s"] for ours, base in zip(figures, with_all, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        lines.append(f"  {variant}: {median:.2f} (quartiles {low:.2f} to {high:.2f})")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {torch.cpu.get_capabilities()['cpu_name']}")
    if not onednn_is_faster():
        print("Products don't go through oneDNN on this processor, so Linear's figure shows only the noise.")
    print("", *[measure(name, options.rounds) for name in options.cases], sep="\n")


if __name__ == "__main__":
    main()
