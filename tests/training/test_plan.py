"""Batch arithmetic."""

import pytest

from paceline.cli.flags import parse_train
from paceline.errors import UserError
from paceline.training.plan import resolve_batching


def config(text=""):
    return parse_train(["--policy.type=act", "--dataset.root=x", *text.split()])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (8, 1)),
        ("--batch_size=3 --gradient_accumulation_steps=2", (3, 2)),
        ("--global_batch_size=64", (16, 1)),
        ("--global_batch_size=64 --batch_size=4", (4, 4)),
        ("--global_batch_size=64 --policy.gradient_accumulation_steps=8", (2, 8)),
    ],
)
def test_batching_on_four_ranks(text, expected):
    batching = resolve_batching(config(text), 4, None)
    assert (batching.size, batching.accumulation) == expected


@pytest.mark.parametrize(
    "text", ["=6", "=64 --batch_size=5", "=64 --batch_size=32", "=8 --gradient_accumulation_steps=4"]
)
def test_a_global_batch_that_cannot_be_met(text):
    with pytest.raises(UserError, match="--global_batch_size"):
        resolve_batching(config(f"--global_batch_size{text}"), 4, None)
