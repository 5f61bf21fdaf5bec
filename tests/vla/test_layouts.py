"""The VLAs on two real ranks."""

import contextlib
import os
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import register_fsdp_forward_method

from paceline.data.feature_cache import FeatureCache
from paceline.engine.shards import whole
from tests.engine.support import FSDP, around_steps, assert_identical, loss_gap, run, run_all, update_gap
from tests.vla.runs import BF16, SGD, UNCACHED, counting_tower, flags, load, outputs_of, tower_runs
from tests.vla.tiny import make_draws, raw_batch

pytestmark = pytest.mark.slow

CONSTANT = "--scheduler.type=constant"


@contextlib.contextmanager
def forgetful_second_rank():
    """As on a machine whose cache is empty, beside one whose cache is full."""
    forgets = os.environ["RANK"] == "1"
    with mock.patch.object(FeatureCache, "read", lambda *_: None) if forgets else contextlib.nullcontext():
        yield


def keeping_live_outputs(folder):
    """What the sharded model itself computes after its last step."""

    def keep(trainer):
        if trainer.progress.step < trainer.plan.steps:
            return
        policy = trainer.policy
        register_fsdp_forward_method(policy, "predict")
        batch = torch.load(folder.parent / "batch.pt")
        with torch.no_grad(), trainer.precision.autocast():
            actions = policy.predict(batch, make_draws(policy))
        policy.reshard()
        sharded = policy.layers[0].expert.mlp.up_proj.weight
        facts = {"actions": actions, "share": sharded.to_local().numel() / whole(sharded).numel()}
        torch.save(facts | {"dtype": sharded.dtype}, folder / f"live{trainer.world.rank}.pt")

    return around_steps(after=keep)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, bases):
    root = tmp_path_factory.mktemp("layouts")
    policy, processor = load(bases["pi0"])
    torch.save(processor(processor.on_host(raw_batch(policy.config))), root / "batch.pt")

    def job(name, kind, *extra):
        return flags(data, bases[kind], root / name, "--steps=4", CONSTANT, *extra)

    run(job("smolvla", "smolvla", *SGD))
    run(job("pi05", "pi05", *SGD))
    jobs = [
        (
            job("uneven", "smolvla", *SGD, FSDP),
            forgetful_second_rank,
            partial(counting_tower, root / "uneven"),
        ),
        (job("ddp", "smolvla", *SGD, "--batch_size=1", UNCACHED),),
        (job("fsdp", "pi05", *SGD, FSDP, "--policy.gradient_checkpointing=true"),),
        (job("bf16", "pi0", FSDP, BF16), partial(keeping_live_outputs, root / "bf16")),
        (job("resumed", "pi0", FSDP, BF16, "--steps=2"),),
        (job("resumed", "pi0", FSDP, BF16),),
    ]
    run_all(2, jobs)
    return root


@pytest.mark.parametrize(("name", "kind"), [("uneven", "smolvla"), ("ddp", "smolvla"), ("fsdp", "pi05")])
def test_two_ranks_train_as_one_does(name, kind, runs, bases):
    assert loss_gap(runs / name, runs / kind) < 1e-4
    assert update_gap(runs / name, runs / kind, load_file(bases[kind] / "model.safetensors")) < 1e-3


def test_sharded_ranks_may_differ_in_what_they_have_cached(runs):
    assert [tower_runs(runs / "uneven", rank) for rank in (0, 1)] == [0, 4]


def test_pi0_from_mixed_tensors_trains_sharded_in_bf16_and_exports_what_it_computes(runs, bases):
    assert {t.dtype for t in load_file(bases["pi0"] / "model.safetensors").values()} == {
        torch.float32,
        torch.bfloat16,
    }
    live = torch.load(runs / "bf16/live0.pt")
    assert (live["share"], live["dtype"]) == (0.5, torch.float32)

    def actions(path):
        policy, _ = load(path)
        for unit in policy.units():
            unit.bfloat16()  # as FSDP hands them out
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return policy.predict(torch.load(runs / "batch.pt"), make_draws(policy))

    assert torch.equal(actions(runs / "bf16"), live["actions"])
    # As a user loads it, the export has unrounded norms and embeddings, and so differs by bf16's rounding.
    policy, _ = load(runs / "bf16")
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        untouched = policy.predict(torch.load(runs / "batch.pt"), make_draws(policy))
    gap = (untouched - live["actions"]).norm() / untouched.norm()
    print(f"the untouched export differs from the sharded model by {gap:.2%}")
    assert gap < 0.02
    assert not torch.equal(actions(bases["pi0"]), live["actions"])


def test_a_sharded_resume_is_bit_for_bit(runs):
    assert_identical(runs / "resumed", runs / "bf16")


def test_adapters_offloading_and_fp16_on_four_ranks(data, bases, tmp_path):
    lora = (*SGD, "--peft.r=2", "--ema.enable=true")

    def job(name, kind, *extra):
        return flags(data, bases[kind], tmp_path / name, "--steps=4", CONSTANT, *extra)

    run(job("one", "smolvla", *lora))
    run(job("fp32", "pi05", *SGD))
    offloaded = ("--parallelism.dp_shard=2", "--accelerator.fsdp.cpu_offload=true")
    jobs = [
        job("ddp", "smolvla", *lora),
        job("hsdp", "smolvla", *lora, FSDP, "--steps=2"),
        job("hsdp", "smolvla", *lora, *offloaded),
        job("lora_bf16", "smolvla", *lora, FSDP, BF16),
        job("fp16", "pi05", *SGD, FSDP, "--accelerator.mixed_precision=fp16"),
    ]
    run_all(4, [(arguments,) for arguments in jobs])
    start = load_file(bases["smolvla"] / "model.safetensors")
    for name in ("ddp", "hsdp"):
        assert loss_gap(tmp_path / name, tmp_path / "one") < 1e-4
        for part in ("pretrained_model", "pretrained_model_ema"):
            assert update_gap(tmp_path / name, tmp_path / "one", start, part) < 1e-3
    assert 0 < loss_gap(tmp_path / "lora_bf16", tmp_path / "one") < 0.03
    assert outputs_of(*load(tmp_path / "fp16"))[1].isfinite().all()
