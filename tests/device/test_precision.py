"""Which of the flags and the launcher decides the precision."""

import pytest
import torch

from paceline.cli.flags import parse_train
from paceline.device.precision import resolve_precision


def config(text=""):
    return parse_train(["--policy.type=act", "--dataset.root=x", *text.split()])


@pytest.mark.parametrize(
    ("text", "launcher", "expected"),
    [
        ("", None, "fp32 (the default)"),
        ("", "fp16", "fp16 (from the launcher)"),
        ("--policy.use_amp=true", "fp16", "bf16 (from --policy.use_amp)"),
        (
            "--policy.use_amp=true --accelerator.mixed_precision=no",
            "fp16",
            "fp32 (from --accelerator.mixed_precision)",
        ),
    ],
)
def test_precision(text, launcher, expected):
    parsed = config(text)
    precision = resolve_precision(
        parsed.accelerator.mixed_precision, parsed.policy, launcher, torch.device("cpu")
    )
    assert str(precision) == expected
