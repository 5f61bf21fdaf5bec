"""The operations behind a VLA's MFU, against a count from its sizes in which no masked pair of tokens enters."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.gpu.cases import CASES
from paceline.config.train import TrainConfig
from paceline.device.precision import Precision
from paceline.policies.flow.policy import IMAGE_TOKENS, PROMPT
from paceline.rng import draw
from paceline.training.batch_loader import MicroBatch
from paceline.training.measure.flops import _flops_per_sample

pytestmark = pytest.mark.slow


def counted(kind, tmp_path, cached=None):
    """At full size, with two cameras; and the length of the prompt."""
    dataset = CASES[kind].dataset()
    config = CASES[kind].policy(dataset, tmp_path)
    processor = config.build_processor(dataset.stats)
    batch = processor(processor.on_host(dataset.samples(config.windows()).gather(np.arange(1)))) | (
        cached or {}
    )
    with torch.device("meta"):
        specs = config.build().loss_draws()
    micro = MicroBatch(batch, draw(specs, seed=0, step=1, first=0, count=1), {})
    step = SimpleNamespace(
        config=TrainConfig(config),
        precision=Precision("bf16", "", "cuda"),
        plan=SimpleNamespace(batching=SimpleNamespace(size=1)),
    )
    loader = SimpleNamespace(example=lambda: micro, inputs=lambda micro: micro.batch)
    return _flops_per_sample(step, loader), batch[PROMPT].shape[1]


def block(width, hidden, queries, keys):
    """The weights of its products."""
    return 2 * width * (queries + keys) + 3 * width * hidden


@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_pi0_and_pi05(kind, tmp_path):
    flops, prompt = counted(kind, tmp_path)
    prefix, suffix = 512 + prompt, 50 + (kind == "pi0")
    tower = 512 * (27 * (4 * 1152**2 + 2 * 1152 * 4304 + 2 * 256 * 1152) + 1152 * 2048)
    # Of the VLM's last layer, only the keys and values are read.
    vlm = prefix * (17 * block(2048, 16_384, 2048, 256) + 2 * 2048 * 256)
    expert = suffix * 18 * block(1024, 4096, 2048, 256)
    pairs = 17 * prefix**2 + 18 * (suffix * (prefix + suffix) - 50 * (kind == "pi0"))
    # Two operations for a product, and two more products in the backward pass.
    expected = 6 * (tower + vlm + expert + 2 * 2048 * pairs)
    assert flops == pytest.approx(expected, rel=5e-4)
    masked_pairs = 18 * (prefix + suffix) ** 2 - pairs
    assert flops != pytest.approx(expected + 6 * 2 * 2048 * masked_pairs, rel=2e-3)


def test_smolvla_from_its_cached_image_tokens(tmp_path):
    flops, prompt = counted("smolvla", tmp_path, {IMAGE_TOKENS: torch.zeros(1, 2, 64, 960)})
    prefix, context = 128 + prompt, 129 + prompt
    vlm = 15 * block(960, 2560, 960, 320) + 2 * 960 * 320
    frozen = 2 * prefix * (vlm + 15 * 2 * 960 * prefix)
    # The state's projection trains, so its token takes a gradient back through the frozen weights.
    state = 4 * (vlm + 15 * 2 * 960 * context)
    expert = 50 * (16 * block(720, 2048, 960, 320) - 8 * 2 * 720 * 320) + 8 * context * 2 * 320**2
    heads = 50 * 720 * (3 * 720 + 2 * 32)
    pairs = 16 * 50 * context + 8 * 50 * 51 // 2
    # The half of its own tokens that an action doesn't see is counted, and comes to a thousandth.
    assert flops == pytest.approx(frozen + state + 6 * (expert + heads + 2 * 960 * pairs), rel=2e-3)
