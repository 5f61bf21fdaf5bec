"""Each option of the engine gives the same training on one process, under DDP and under FSDP."""

import contextlib
import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from paceline.policies.act.model import ACT
from tests.training.support import (
    FSDP,
    around_steps,
    distance,
    flags,
    loss_gap,
    metrics,
    run,
    run_all,
    series,
    update_gap,
    weights,
)

SGD = ["--optimizer.type=sgd", "--optimizer.lr=1e-2", "--optimizer.momentum=0.9"]
RECOMPUTE = "--accelerator.activation_checkpointing.mode=full"
LAYOUTS = {"one": [], "ddp": [], "fsdp": [FSDP], "hsdp": ["--parallelism.dp_shard=2"]}


@contextlib.contextmanager
def with_hook():
    def clamp(policy):
        policy.action_head.weight.clamp_(-0.1, 0.1)

    with mock.patch.object(ACT, "after_step", clamp):
        yield


@contextlib.contextmanager
def with_unused_parameter():
    build = ACT.__init__

    def build_more(policy, config):
        build(policy, config)
        policy.latent_in.spare = nn.Parameter(torch.ones(4))

    # LeRobot's format has no name for the extra tensor.
    state = lambda policy: {k: v for k, v in nn.Module.state_dict(policy).items() if "spare" not in k}  # noqa: E731
    with mock.patch.object(ACT, "__init__", build_more), mock.patch.object(ACT, "state_dict", state):
        yield


@contextlib.contextmanager
def with_metric_on_last_rank():
    forward = ACT.forward

    def report_more(policy, batch, draws):
        is_last = torch.distributed.get_rank() == 1
        return forward(policy, batch, draws) | ({"rare": torch.tensor(3.0)} if is_last else {})

    with mock.patch.object(ACT, "forward", report_more):
        yield


def count_reductions(path):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    calls = []

    def counting(state, bucket):
        calls.append(bucket.is_last())
        return allreduce_hook(state, bucket)

    def install(train_step):
        if train_step.progress.step == 0:
            train_step.model.register_comm_hook(None, counting)

    return around_steps(install, lambda _: path.write_text(json.dumps(sum(calls))))


# Each has its own reference, on one process.
TRAININGS = {
    "plain": (SGD,),
    "muon": (["--optimizer.type=muon", "--optimizer.lr=1e-3"],),
    "named": ([*SGD, '--optimizer.lr_by_name={"encoder": 0}', '--optimizer.freeze=["decoder.*"]'],),
    "ema": ([*SGD, "--ema.enable=true", "--ema.decay=0.5"],),
    "hook": (SGD, with_hook),
    "unused": (SGD, with_unused_parameter),
}
# These must equal the plain one.
MEANS = {
    "recompute": [RECOMPUTE],
    "offload": ["--accelerator.fsdp.cpu_offload=true"],
    "gathered": ["--accelerator.fsdp.reshard_after_forward=false"],
    "compiled": [
        "--accelerator.compile.enable=true",
        "--accelerator.compile.backend=aot_eager",
        "--accelerator.compile.fullgraph=true",
        RECOMPUTE,
    ],
}
QUICK = [(name, layout) for name in TRAININGS for layout in ("ddp", "fsdp")]
QUICK += [("recompute", "ddp"), ("recompute", "fsdp"), ("offload", "fsdp"), ("gathered", "fsdp")]


def job(data, root, name, layout, extra=(), *contexts):
    arguments = flags(data, root / f"{name}-{layout}", "--global_batch_size=8", *LAYOUTS[layout], *extra)
    return arguments, *contexts


def case(data, root, name, layout):
    return job(data, root, name, layout, *TRAININGS.get(name) or [SGD + MEANS[name]])


@pytest.fixture(scope="module")
def runs(vectors, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")

    make = partial(job, vectors, root)
    run(*make("start", "one", [*SGD, "--optimizer.lr=0", "--steps=1"]))
    run_all(1, [case(vectors, root, name, "one") for name in TRAININGS])
    precisions = [
        make(name, layout, [*SGD, f"--accelerator.mixed_precision={name}", "--steps=12"])
        for name in ("bf16", "fp16")
        for layout in ("ddp", "fsdp")
    ]
    observed = ["--profiler.enable=true", "--profiler.wait=1", "--profiler.warmup=1", "--profiler.active=2"]
    observed += ["--profiler.peak_tflops=0.1", "--gradient_accumulation_steps=2"]
    extras = [
        make(
            "observed",
            "ddp",
            observed,
            with_metric_on_last_rank,
            partial(count_reductions, root / "reductions"),
        ),
        make("validated", "fsdp", [*SGD, "--dataset.eval_split=0.3", "--eval_steps=2", "--ema.enable=true"]),
        make(
            "unvalidated", "fsdp", [*SGD, "--dataset.eval_split=0.3", "--eval_steps=99", "--ema.enable=true"]
        ),
    ]
    run_all(2, [case(vectors, root, *each) for each in QUICK] + precisions + extras)
    return root


def assert_equals_one_process(runs, name, layout):
    ours, reference = runs / f"{name}-{layout}", runs / f"{name if name in TRAININGS else 'plain'}-one"
    start = weights(runs / "start-one")
    assert loss_gap(ours, reference) < 1e-4, name
    if name != "muon":  # which, like Adam, magnifies the rounding in gradients that are nearly zero
        assert update_gap(ours, reference, start) < 1e-3, name
    if name == "ema":
        assert update_gap(ours, reference, start, part="pretrained_model_ema") < 1e-3


@pytest.mark.slow
def test_muon_on_sharded_kernels_equals_one_process(vectors, tmp_path):
    muon = [*TRAININGS["muon"][0], "--optimizer.include_convolutions=true", "--scheduler.type=constant"]

    def arguments(layout):
        return flags(
            vectors, tmp_path / layout, "--global_batch_size=8", *LAYOUTS[layout], *muon, kind="diffusion"
        )

    run_all(2, [(arguments("fsdp"),)])
    assert loss_gap(tmp_path / "fsdp", run(arguments("one"))) < 1e-4


@pytest.mark.parametrize(("name", "layout"), QUICK)
def test_equals_one_process(runs, name, layout):
    assert_equals_one_process(runs, name, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nproc", "layout", "names"),
    [
        (4, "hsdp", [*TRAININGS, *MEANS]),
        (2, "ddp", ["compiled"]),
        (2, "fsdp", ["compiled"]),
        (1, "one", ["offload"]),
    ],
)
def test_on_four_ranks_compiled_and_offloaded_alone(vectors, runs, nproc, layout, names):
    run_all(nproc, [case(vectors, runs, name, layout) for name in names])
    for name in names:
        assert_equals_one_process(runs, name, layout)


def test_each_option_has_an_effect(runs):
    start, plain, named = (weights(runs / name) for name in ("start-one", "plain-fsdp", "named-fsdp"))
    still = {key for key in start if torch.equal(start[key], named[key])}
    assert {key for key in start if key.startswith(("model.encoder.", "model.decoder."))} <= still
    assert "model.action_head.weight" not in still
    assert not torch.equal(
        start["model.encoder.layers.0.linear1.weight"], plain["model.encoder.layers.0.linear1.weight"]
    )
    assert weights(runs / "hook-fsdp")["model.action_head.weight"].abs().max() == pytest.approx(0.1)
    assert (
        0 < distance(weights(runs / "ema-fsdp", part="pretrained_model_ema"), plain) < distance(start, plain)
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_mixed_precision_rounds_but_trains(runs, precision, layout):
    folder, exact = runs / f"{precision}-{layout}", series(runs / "plain-one")[0]
    assert series(folder)[0] != exact
    assert series(folder)[0] == pytest.approx(exact, rel=0.02)
    assert series(folder)[-1] < 0.8 * exact
    assert {tensor.dtype for tensor in weights(folder).values()} == {torch.float32}


def test_accumulation_reduces_once_per_update(runs):
    assert json.loads((runs / "reductions").read_text()) == 6


def test_metrics_cover_all_ranks(runs):
    for row in metrics(runs / "observed-ddp"):
        assert row["rare"] == 3
        assert row["loss"] == pytest.approx(row["loss/l1"] + 10 * row["loss/kl"])
        for phase in ("data", "forward", "backward", "optimizer"):
            assert (
                0
                < row[f"time/{phase}_s_min"]
                < row[f"time/{phase}_s"]
                < row[f"time/{phase}_s_max"]
                < row["step_s"]
            )
        assert row["mfu"] == pytest.approx(row["tflops"] / 0.1)
        assert row["mfu"] > 0
        assert row["peak_memory_gb"] > 0.1


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_has_a_trace_and_a_log(runs, rank):
    events = json.loads((runs / f"observed-ddp/traces/rank{rank}.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert (names.count("optimizer"), names.count("forward")) == (2, 4)
    assert "step 6/6" in (runs / f"observed-ddp/logs/rank{rank}.log").read_text()


def test_validating_leaves_sharded_training_alone(runs):
    assert [row["step"] for row in metrics(runs / "validated-fsdp") if "val/loss" in row] == [2, 4, 6]
    assert distance(weights(runs / "validated-fsdp"), weights(runs / "unvalidated-fsdp")) == 0


def test_recomputation_counts_a_batch_once_in_batch_norm(two_cameras, tmp_path):
    live = ["--policy.use_group_norm=false", "--batch_size=2", "--steps=2"]
    plain = run(flags(two_cameras, tmp_path / "a", *live, kind="diffusion"))
    recomputed = run(flags(two_cameras, tmp_path / "b", *live, RECOMPUTE, kind="diffusion"))
    means = [{k: v for k, v in weights(each).items() if "running_" in k} for each in (plain, recomputed)]
    assert means[0]
    assert distance(*means) < 1e-5


def test_a_frozen_encoder_keeps_its_batch_norm_statistics(two_cameras, tmp_path):
    arguments = ["--policy.use_group_norm=false", "--batch_size=2", "--steps=2", "--save_freq=1"]
    run(flags(two_cameras, tmp_path, *arguments, '--optimizer.freeze=["image_encoders"]', kind="diffusion"))
    first, second = (
        {k: v for k, v in weights(tmp_path, f"00000{n}").items() if "rgb_encoder" in k} for n in (1, 2)
    )
    assert any("running_var" in key for key in first)
    assert distance(first, second) == 0
