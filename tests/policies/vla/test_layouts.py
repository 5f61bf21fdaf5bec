"""The VLAs on two real ranks."""

import contextlib
import os
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import register_fsdp_forward_method

from paceline.data.cache.entries import FeatureCache
from paceline.distributed.shards import whole
from paceline.envs.demo import IMAGE, INSTRUCTIONS
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import BF16, SGD, UNCACHED, counting_tower, flags, load, tower_runs, write_base
from tests.policies.vla.tiny import VLAS, features, make_draws, raw_batch
from tests.training.support import (
    FSDP,
    around_steps,
    assert_identical,
    loss_gap,
    metrics,
    run,
    run_all,
    update_gap,
)

pytestmark = pytest.mark.slow

CONSTANT = "--scheduler.type=constant"
SCORED = (
    *("--env.type=demo", "--env.task=choose", "--env.episode_length=5", "--env_eval_freq=2"),
    *("--eval.n_episodes=3", "--eval.n_videos=0", "--eval.use_async_envs=false", "--dataset.eval_split=0.3"),
)


@contextlib.contextmanager
def forgetful_second_rank():
    """As on a machine whose cache is empty, beside one whose cache is full."""
    forgets = os.environ["RANK"] == "1"
    with mock.patch.object(FeatureCache, "read", lambda *_: None) if forgets else contextlib.nullcontext():
        yield


def keeping_live_outputs(folder):
    """What the sharded model itself computes after its last step."""

    def keep(train_step):
        if train_step.progress.step < train_step.plan.steps:
            return
        policy = train_step.policy
        register_fsdp_forward_method(policy, "predict")
        batch = torch.load(folder.parent / "batch.pt")
        with torch.no_grad(), train_step.precision.autocast():
            actions = policy.predict(batch, make_draws(policy))
        policy.reshard()
        sharded = policy.layers[0].expert.mlp.up_proj.weight
        facts = {
            "actions": actions,
            "share": sharded.to_local().numel() / whole(sharded).numel(),
            "weights": {name: whole(weight) for name, weight in policy.state_dict().items()},
        }
        torch.save(facts, folder / f"live{train_step.world.rank}.pt")

    return around_steps(after=keep)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, bases, vlm):
    root = tmp_path_factory.mktemp("layouts")
    policy, processor = load(bases["pi0"])
    torch.save(processor(processor.on_host(raw_batch(policy.config))), root / "batch.pt")

    def job(name, kind, *extra):
        return flags(data, bases[kind], root / name, "--steps=4", CONSTANT, *extra)

    discs = make_dataset(root / "discs", cameras=(IMAGE,), state_dim=2, action_dim=2, tasks=INSTRUCTIONS[:1])
    for kind in VLAS:
        write_base(root / f"{kind}_for_discs", kind, vlm, **features({IMAGE: (3, 32, 32)}, state=2, action=2))

    def scored(name, kind, *extra):
        return flags(
            discs, root / f"{kind}_for_discs", root / f"{kind}_{name}", "--steps=4", *SGD, *SCORED, *extra
        )

    for kind in VLAS:
        run(scored("alone", kind))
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
        (job("fp32", "pi0", FSDP), partial(keeping_live_outputs, root / "fp32")),
        (job("resumed", "pi0", FSDP, BF16, "--steps=3"),),
        (job("resumed", "pi0", FSDP, BF16),),
        *((scored("sharded", kind, FSDP),) for kind in VLAS),
    ]
    run_all(2, jobs)
    return root


@pytest.mark.parametrize(("name", "kind"), [("uneven", "smolvla"), ("ddp", "smolvla"), ("fsdp", "pi05")])
def test_two_ranks_train_as_one_does(name, kind, runs, bases):
    assert loss_gap(runs / name, runs / kind) < 1e-4
    assert update_gap(runs / name, runs / kind, load_file(bases[kind] / "model.safetensors")) < 1e-3


@pytest.mark.parametrize("kind", VLAS)
def test_rollouts_and_validation_during_a_sharded_run_score_as_in_one_process(kind, runs):
    sharded, alone = (metrics(runs / f"{kind}_{name}")[-1] for name in ("sharded", "alone"))
    for name in ("val/loss", "eval/avg_sum_reward"):
        assert 0 < sharded[name] == pytest.approx(alone[name], rel=1e-4)


def test_sharded_ranks_may_differ_in_what_they_have_cached(runs):
    assert [tower_runs(runs / "uneven", rank) for rank in (0, 1)] == [0, 4]


def predicted(policy, runs, autocast):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        return policy.predict(torch.load(runs / "batch.pt"), make_draws(policy))


def predicted_as_if_sharded(path, runs):
    """In bf16, FSDP rounds all of a unit's weights, where autocast alone leaves norms and embeddings whole."""
    policy, _ = load(path)
    for unit in policy.units():
        unit.bfloat16()
    return predicted(policy, runs, autocast=True)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_pi0_from_mixed_tensors_trains_sharded_and_exports_its_weights_unrounded(precision, runs, bases):
    stored = load_file(bases["pi0"] / "model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32, torch.bfloat16}
    live, (exported, _) = torch.load(runs / precision / "live0.pt"), load(runs / precision)
    assert live["share"] == 0.5
    trained = [name for name, weight in exported.named_parameters() if weight.requires_grad]
    assert {live["weights"][name].dtype for name in trained} == {torch.float32}
    torch.testing.assert_close(exported.state_dict(), live["weights"], rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("rank", [0, 1])
def test_the_export_predicts_what_the_sharded_pi0_does_bit_for_bit(rank, runs):
    in_fp32, in_bf16 = (torch.load(runs / name / f"live{rank}.pt")["actions"] for name in ("fp32", "bf16"))
    assert torch.equal(predicted(load(runs / "fp32")[0], runs, autocast=False), in_fp32)
    assert torch.equal(predicted_as_if_sharded(runs / "bf16", runs), in_bf16)
    one_step_before = runs / "resumed/checkpoints/000003"
    assert not torch.equal(predicted_as_if_sharded(one_step_before, runs), in_bf16)


def test_sharding_changes_actions_less_than_bf16_itself_does(runs):
    live, (policy, _) = torch.load(runs / "bf16/live0.pt")["actions"], load(runs / "bf16")
    exact, mixed = (predicted(policy, runs, autocast) for autocast in (False, True))
    by_sharding, by_bf16 = ((mixed - other).norm() / exact.norm() for other in (live, exact))
    print(f"sharding moves the actions by {by_sharding:.2%}, and autocast by {by_bf16:.2%}")
    assert by_sharding < min(by_bf16, 0.02)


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
        # From its usual start, the loss scale would overflow in most of these few steps.
        job(
            "fp16",
            "pi05",
            *SGD,
            FSDP,
            "--accelerator.mixed_precision=fp16",
            "--accelerator.grad_scaler.init_scale=256",
        ),
    ]
    run_all(4, [(arguments,) for arguments in jobs])
    start = load_file(bases["smolvla"] / "model.safetensors")
    for name in ("ddp", "hsdp"):
        assert loss_gap(tmp_path / name, tmp_path / "one") < 1e-4
        for part in ("pretrained_model", "pretrained_model_ema"):
            assert update_gap(tmp_path / name, tmp_path / "one", start, part) < 1e-3
    assert 0 < loss_gap(tmp_path / "lora_bf16", tmp_path / "one") < 0.03
    assert 0 < loss_gap(tmp_path / "fp16", tmp_path / "fp32") < 0.002
    start = load_file(bases["pi05"] / "model.safetensors")
    assert update_gap(tmp_path / "fp16", tmp_path / "fp32", start) < 0.005
