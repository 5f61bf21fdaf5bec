"""--optimizer.moment_dtype=bfloat16."""

from unittest import mock

import pytest
import torch

from paceline.errors import UserError
from tests.optim.test_optimization import flat, loss_of, make_model, resolve, train_ours
from tests.training.support import FSDP, assert_identical, flags, loss_gap, run, run_all

ADAMW = {"lr": 0.05, "weight_decay": 0.1, "betas": (0.9, 0.95)}
NARROW = ("--optimizer.moment_dtype=bfloat16", "--optimizer.betas=[0.9,0.95]", "--optimizer.lr=1e-3")


@pytest.mark.parametrize("at_once", [25, 2**26], ids=["in pieces", "whole"])
def test_equals_torchs_adamw_with_its_moments_rounded_after_each_step(at_once):
    ours, reference, unrounded = make_model(), make_model(), make_model()
    with mock.patch("paceline.optim.optimizer._WIDENED_AT_ONCE", at_once):
        train_ours(ours, {"type": "adamw", "moment_dtype": "bfloat16"} | ADAMW, poisoned=(3,))
    train_ours(unrounded, {"type": "adamw"} | ADAMW, poisoned=(3,))
    optimizer = torch.optim.AdamW(reference.parameters(), **ADAMW)
    for step in (0, 1, 2, 4, 5, 6, 7):
        optimizer.zero_grad()
        loss_of(reference, step).backward()
        optimizer.step()
        for state in optimizer.state.values():
            for name in ("exp_avg", "exp_avg_sq"):
                state[name].copy_(state[name].bfloat16())
    assert (flat(ours) - flat(reference)).abs().max() < 1e-6
    assert 1e-5 < (flat(ours) - flat(unrounded)).abs().max() < 1e-2


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"betas": (0.9, 0.999)}, "0.98 or less"), ({"type": "muon"}, "set --optimizer.type to adam or adamw")],
)
def test_what_it_would_spoil_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        resolve(optimizer={"moment_dtype": "bfloat16"} | settings)


def test_naming_the_default_changes_no_run():
    assert resolve(optimizer={"moment_dtype": "float32"}) == resolve()


def test_a_run_saves_them_and_resumes_bit_for_bit(vectors, tmp_path):
    from safetensors.torch import load_file

    for folder, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        run(flags(vectors, tmp_path / folder, *NARROW, f"--steps={steps}"))
    assert_identical(tmp_path / "resumed", tmp_path / "straight")
    (file,) = tmp_path.glob("resumed/checkpoints/last/training_state/*.safetensors")
    assert {each.dtype for name, each in load_file(file).items() if "exp_avg" in name} == {torch.bfloat16}


@pytest.mark.slow
def test_they_shard_and_resume_on_another_layout(vectors, tmp_path):
    common = (*NARROW, "--global_batch_size=8")
    run(flags(vectors, tmp_path / "one", *common))
    run_all(2, [[flags(vectors, tmp_path / "moved", *common, FSDP, "--steps=3")]])
    run(flags(vectors, tmp_path / "moved", *common))
    assert loss_gap(tmp_path / "moved", tmp_path / "one") < 1e-4
