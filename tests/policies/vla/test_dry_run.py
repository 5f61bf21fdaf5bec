import re
from unittest import mock

import pytest
import torch

from paceline.cli.flags import parse_train
from paceline.errors import UserError
from paceline.training import dry_run
from paceline.training.measure.footprint import LiveBytes
from paceline.training.setup.user_inputs import UserInputs
from paceline.training.speedups.trial import Trial
from paceline.training.tune.survey import take_survey
from tests.policies.vla.runs import BF16, UNCACHED, flags
from tests.policies.vla.tiny import TASKS, make_draws, make_stats, raw_batch
from tests.training.support import FSDP, around_steps, run
from tests.training.support import flags as act_flags

DRY = "--dry_run"


@pytest.fixture
def estimate(monkeypatch):
    """Runs dry, and gives the footprint in bytes that was printed."""
    found, real = [], dry_run.estimate_footprint
    monkeypatch.setattr(dry_run, "estimate_footprint", lambda *given: found.append(real(*given)) or found[-1])
    return lambda arguments: run([*arguments, DRY]) and found.pop()


@pytest.mark.parametrize(("kind", "extra"), [("smolvla", [BF16]), ("pi0", ["--peft.r=2"])])
def test_the_estimate_matches_a_real_step(kind, extra, data, bases, tmp_path, estimate, capsys):
    arguments = flags(data, bases[kind], tmp_path / "run", "--steps=1", "--ema.enable=true", UNCACHED, *extra)
    parts = estimate(arguments).on_device
    assert re.search(r"memory +about 0\.00 GB on each rank", capsys.readouterr().out)
    assert not (tmp_path / "run").exists()

    trainers = []
    run(arguments, lambda: around_steps(trainers.append))
    (train_step,) = trainers
    policy = train_step.policy
    held = {
        "weights": policy.parameters(),
        "gradients": train_step.optimizer.parameters.values(),
        "optimizer": train_step.optimizer.state.values(),
        "average (EMA)": train_step.ema.weights.values(),
    }
    assert {part: sum(tensor.nbytes for tensor in held[part]) for part in held} == {
        part: parts[part] for part in held
    }

    processor = policy.config.build_processor(make_stats(policy.config))
    processor.expect(TASKS)
    raw, draws = processor.on_host(raw_batch(policy.config, 4)), make_draws(policy, 4)
    for weight in train_step.optimizer.parameters.values():
        weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    with LiveBytes(apart_from=policy.parameters()) as live:
        batch = processor(raw)
        with train_step.precision.autocast():
            loss = policy(batch, draws)["loss"]
        loss.backward()
    assert parts["activations"] == pytest.approx(live.peak, rel=0.05)


def test_the_estimate_follows_the_layout_of_ranks_that_are_not_started(
    data, bases, tmp_path, estimate, capsys
):
    arguments = flags(data, bases["pi05"], tmp_path / "run", "--global_batch_size=64", "--nproc=8")
    ddp = estimate(arguments).on_device
    fsdp = estimate([*arguments, FSDP, "--policy.gradient_checkpointing=true"]).on_device
    assert "FSDP on 8 ranks, activation checkpointing" in capsys.readouterr().out
    assert [fsdp[part] * 8 for part in ("weights", "optimizer")] == [ddp["weights"], ddp["optimizer"]]
    assert fsdp["gathered weights and gradients"] > 0 and fsdp["activations"] < 0.7 * ddp["activations"]
    assert not torch.distributed.is_initialized()


def test_it_looks_at_the_run_in_the_folder_and_leaves_it_alone(data, bases, tmp_path, estimate, capsys):
    arguments = flags(data, bases["smolvla"], tmp_path / "run", "--steps=2")
    last = run([*arguments, "--steps=1"]) / "checkpoints/last"
    written = sum(path.stat().st_size for path in {each.resolve() for each in last.glob("*/*.safetensors")})
    last.unlink()
    assert estimate(arguments).checkpoint == pytest.approx(written, rel=0.1)
    assert "resuming from step 1" in capsys.readouterr().out and not last.exists()
    with pytest.raises(UserError, match="--seed was 1000"):
        run([*arguments, DRY, "--seed=1"])


def test_it_works_for_act_and_offloading(data, tmp_path, estimate):
    footprint = estimate(act_flags(data, tmp_path / "run", "--accelerator.fsdp.cpu_offload=true"))
    assert (
        "optimizer" not in footprint.on_device
        and footprint.offloaded > 0 < footprint.on_device["activations"]
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--env.type=demo", "--env.type=demo takes 2"),
        ("--policy.num_vlm_layers=3", "don't fit the policy"),
        ("--nproc=3", "3 ranks"),
        ("--resume=true", "has no checkpoint"),
    ],
)
def test_it_refuses_what_training_would(flag, message, data, bases, tmp_path):
    with pytest.raises(UserError, match=message):
        run(flags(data, bases["smolvla"], tmp_path / "run", DRY, flag))


@pytest.mark.slow
def test_a_vla_that_cant_fit_is_told_its_flags_before_it_loads(data, bases, tmp_path, estimate, capsys):
    arguments = flags(data, bases["pi05"], tmp_path / "run", "--steps=1")
    parts = estimate(arguments).on_device
    room_gb = 0.9 * (sum(parts.values()) - parts["activations"]) / 1e9
    remedy = r"(--optimizer.moment_dtype=bfloat16 \S+)"
    assert "The run is ready" in capsys.readouterr().out
    with mock.patch.object(dry_run, "_COMMON_GPU_GB", room_gb):
        estimate(arguments)
    (advice,) = re.findall(remedy, capsys.readouterr().out)
    with mock.patch("paceline.training.measure.memory.gpu_gb", return_value=room_gb):
        with (
            mock.patch("paceline.training.session.choose_speedups", None),
            pytest.raises(UserError, match=remedy),
        ):
            run(arguments)
        with pytest.raises(UserError, match=remedy):
            take_survey(Trial(parse_train(arguments), UserInputs(), tmp_path / "tune"))
        run([*arguments, *advice.split()])
