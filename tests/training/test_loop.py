"""One process: what a run writes, when, and how it fails."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.checkpoint.scoreboard import Scoreboard
from paceline.cli.main import main
from paceline.errors import PacelineError, UserError
from paceline.training.batch_loader import BatchLoader
from paceline.training.evaluator import Evaluator
from paceline.training.step import TrainStep
from tests.data.synthetic import make_dataset
from tests.training.support import (
    AUGMENT,
    around_steps,
    assert_identical,
    distance,
    flags,
    metrics,
    narrow_resnet,
    run,
    saved_steps,
    series,
    weights,
)


def test_banner_lines_and_metrics(vectors, tmp_path, capsys):
    run(
        flags(
            vectors,
            tmp_path,
            "--steps=5",
            "--log_freq=2",
            "--batch_size=3",
            "--gradient_accumulation_steps=2",
        )
    )
    output = capsys.readouterr().out
    for part in (
        "1 × CPU",
        "fp32 (the default)",
        "6 = 3 per rank × 1 rank × 2 accumulated",
        "step 5/5",
        "ETA",
    ):
        assert part in output
    assert "\x1b" not in output
    assert [(row["step"], row["samples"]) for row in metrics(tmp_path)] == [(2, 12), (4, 24), (5, 30)]
    assert metrics(tmp_path)[-1]["epochs"] == 30 / 36


def test_a_logged_value_is_the_mean_since_the_last(vectors, tmp_path):
    each, thirds = (run(flags(vectors, tmp_path / str(n), f"--log_freq={n}")) for n in (1, 3))
    assert series(thirds) == pytest.approx([sum(series(each)[:3]) / 3, sum(series(each)[3:]) / 3])


def test_metrics_are_written_as_steps_are_logged(vectors, tmp_path):
    seen = []
    run(flags(vectors, tmp_path), lambda: around_steps(lambda _: seen.append(len(metrics(tmp_path)))))
    assert seen == [0, 1, 2, 3, 4, 5]


def test_a_terminal_gets_a_bar(vectors, tmp_path):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, contextlib.redirect_stdout(stream):  # noqa: PTH123
        with mock.patch.dict(os.environ, TERM="xterm"), mock.patch("rich._console", None):
            run(flags(vectors, tmp_path, "--steps=2", "--log_freq=0"))
        shown = os.read(screen, 100_000).decode()
    os.close(screen)
    assert "━" in shown
    assert "ETA" in shown


def test_the_seed_decides_the_run_and_the_loader_does_not(two_cameras, tmp_path):
    common = ["--batch_size=2", "--steps=3", "--policy.dropout=0.1", AUGMENT]
    fast = run(flags(two_cameras, tmp_path / "fast", *common, "--num_workers=3"))
    plain = run(flags(two_cameras, tmp_path / "plain", *common, "--num_workers=0", "--dataset.cache_gb=0"))
    assert_identical(fast, plain)
    assert series(run(flags(two_cameras, tmp_path / "other", *common, "--seed=1"))) != series(fast)


@pytest.mark.parametrize("kind", ["act", "diffusion"])
@pytest.mark.parametrize("extra", [[], ["--accelerator.mixed_precision=fp16", "--optimizer.type=muon"]])
def test_a_step_never_reads_the_device(two_cameras, tmp_path, kind, extra):
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
                by_integers = "aten.index." in str(function) and all(
                    index is None or index.dtype != torch.bool for index in arguments[1]
                )
                reads.extend([] if by_integers else [function])
            return function(*arguments, **keywords or {})

    step = TrainStep.run

    def watched(train_step, loader):
        with Watch():
            step(train_step, loader)
            float(train_step.guard.scale)

    live = ["--policy.use_group_norm=false"] if kind == "diffusion" else []
    arguments = ["--steps=2", "--batch_size=2", "--ema.enable=true", *live, *extra]
    with mock.patch.object(TrainStep, "run", watched):
        run(flags(two_cameras, tmp_path, *arguments, kind=kind))
    assert reads == [torch.ops.aten._local_scalar_dense.default] * 2  # the watch's own, to show that it sees


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_mfu_counts_forward_and_backward(two_cameras, tmp_path, kind):
    from torch.utils.flop_counter import FlopCounterMode

    from paceline.config.serialization import decode
    from paceline.config.train import TrainConfig
    from paceline.rng import draw
    from tests.policies.tiny import make_batch, make_stats

    with narrow_resnet():
        (row,) = metrics(
            run(flags(two_cameras, tmp_path, "--steps=1", "--profiler.peak_tflops=2", kind=kind))
        )
        config = decode(TrainConfig, json.loads((tmp_path / "config.json").read_text())).policy
        policy, processor = config.build(), config.build_processor(make_stats(config.features))
    with FlopCounterMode(display=False) as forward:
        policy(processor(make_batch(config, 8)), draw(policy.loss_draws(), seed=0, step=0, first=0, count=8))
    # Backward costs twice the forward pass, or once in the first layer, whose input needs no gradient.
    assert 2 < row["mfu"] * 2e12 * row["step_s"] / forward.get_total_flops() < 3


def test_length_saves_and_validation_in_epochs(vectors, tmp_path):
    arguments = [word for word in flags(vectors, tmp_path) if not word.startswith("--steps")]
    run([*arguments, "--dataset.eval_split=0.3", "--epochs=3", "--save_epochs=1", "--eval_epochs=2"])
    assert series(tmp_path, "samples")[-1] == 64  # 3 epochs of 21 samples, in batches of 8
    assert saved_steps(tmp_path) == [3, 6, 8]
    assert [row["step"] for row in metrics(tmp_path) if "val/loss" in row] == [6, 8]


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("--save_freq=1", [1, 2, 3, 4, 5, 6]),
        ("--save_freq=4", [4, 6]),
        ("--save_freq=1 --keep_last=2", [5, 6]),
        ("--save_minutes=1e-6", [1, 2, 3, 4, 5, 6]),
        ("--save_minutes=60", [6]),
        ("--save_checkpoint=false", []),
    ],
)
def test_which_steps_are_kept(vectors, tmp_path, extra, expected):
    assert saved_steps(run(flags(vectors, tmp_path, *extra.split()))) == expected


def test_a_background_save_holds_the_weights_of_its_step(vectors, tmp_path):
    every = run(flags(vectors, tmp_path / "every", "--save_freq=1"))
    assert (
        distance(weights(every, "000003"), weights(run(flags(vectors, tmp_path / "short", "--steps=3")))) == 0
    )


@contextlib.contextmanager
def scripted_errors():
    score, errors = Evaluator.score, {1: 5.0, 2: 1.0, 3: 2.0, 4: 1.0, 5: 3.0, 6: 0.0}

    def scripted(evaluator, train_step, *arguments):
        return score(evaluator, train_step, *arguments) | {
            "val/action_error": errors[train_step.progress.step]
        }

    with mock.patch.object(Evaluator, "score", scripted):
        yield


def test_the_best_is_kept_and_patience_survives_a_resume(vectors, tmp_path, capsys):
    arguments = flags(vectors, tmp_path, "--dataset.eval_split=0.3", "--eval_steps=1", "--keep_last=1")
    arguments.append("--validation.patience=3")
    run([*arguments, "--steps=3"], scripted_errors)
    run(arguments, scripted_errors)
    assert (series(tmp_path, "step"), saved_steps(tmp_path)) == ([1, 2, 3, 4, 5], [2, 5])
    assert (tmp_path / "checkpoints/best").readlink() == Path("000002")
    run(arguments)
    assert "already finished, at step 5.\nIt stopped early" in capsys.readouterr().out


def test_rewards_decide_between_equal_rates_of_success():
    scores = {
        1: (0, 0.9, -9),
        2: (0, 0.1, -8),
        3: (50, 0.5, 7),
        4: (50, 0.6, 1),
        5: (50, 0.6, 9),
        6: (10, 1, 9),
    }
    names = ("eval/pc_success", "eval/avg_max_reward", "eval/avg_sum_reward")
    board = Scoreboard(names[0])
    improved = [board.add({"step": n, **dict(zip(names, row, strict=True))}) for n, row in scores.items()]
    assert improved == [True, True, True, True, False, False]


def test_the_weights_that_were_scored_are_the_ones_named(vectors, tmp_path, capsys):
    run(flags(vectors, tmp_path, "--steps=1", "--ema.enable=true"))
    assert capsys.readouterr().out.endswith("last/policy\n")
    assert (tmp_path / "checkpoints/last/policy").resolve().name == "pretrained_model_ema"


def test_validation_before_training(vectors, tmp_path):
    run(flags(vectors, tmp_path, "--dataset.eval_split=0.3", "--validation.at_start=true", "--log_freq=0"))
    assert [(row["step"], "loss" in row, "val/loss" in row) for row in metrics(tmp_path)] == [
        (0, False, True),
        (6, True, True),
    ]


@contextlib.contextmanager
def poisoned(steps):
    inputs, count = BatchLoader.inputs, iter(range(1, 1000))

    def with_nan(loader, micro):
        factor = torch.nan if next(count) in steps else 1
        return {
            key: value * factor if key in loader._processor.config.input_features else value
            for key, value in inputs(loader, micro).items()
        }

    with mock.patch.object(BatchLoader, "inputs", with_nan):
        yield


def test_a_non_finite_step_changes_nothing(two_cameras, tmp_path, capsys):
    arguments = ["--policy.use_group_norm=false", "--batch_size=2", "--steps=4", "--save_freq=1"]
    run(flags(two_cameras, tmp_path, *arguments, kind="diffusion"), lambda: poisoned({3}))
    before, after = (
        {k: v for k, v in weights(tmp_path, f"00000{n}").items() if "tracked" not in k} for n in (2, 3)
    )
    assert distance(before, after) == 0
    assert series(tmp_path, "skipped_steps") == [0, 0, 1, 1]
    assert [loss is None for loss in series(tmp_path)] == [False, False, True, False]
    assert "Skipped 1 step (non-finite gradient)" in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "streak_ends"), [("no", 32), ("fp16", 45)])
def test_a_run_of_non_finite_steps_stops_training(vectors, tmp_path, precision, streak_ends):
    arguments = ["--steps=90", "--save_freq=20", "--log_freq=0", "--max_skipped_steps=3"]
    with pytest.raises(PacelineError, match="non-finite in 3 steps in a row") as error:
        run(
            flags(vectors, tmp_path, *arguments, f"--accelerator.mixed_precision={precision}"),
            lambda: poisoned(range(30, 99)),
        )
    assert int(str(error.value).split("up to step ")[1].split(",")[0]) in range(32, streak_ends + 4)
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_short_run_without_one_update_fails(vectors, tmp_path):
    with pytest.raises(PacelineError, match="non-finite in 6 steps"):
        run(flags(vectors, tmp_path), lambda: poisoned(range(99)))


def test_non_finite_weights_are_never_saved(vectors, tmp_path):
    def spoil(train_step):
        if train_step.progress.step == 4:
            train_step.policy.action_head.bias.data[0] = torch.inf

    with pytest.raises(PacelineError, match=r"action_head\.bias is not finite after step 4"):
        run(flags(vectors, tmp_path, "--save_freq=2"), lambda: around_steps(after=spoil))
    assert saved_steps(tmp_path) == [2]


def test_out_of_memory_names_the_flags(vectors, tmp_path):
    arguments = flags(vectors, tmp_path, "--batch_size=6", "--gradient_accumulation_steps=2")
    with pytest.raises(UserError, match=r"Out of memory on cpu, with \d") as error:
        run(arguments, lambda: around_steps(lambda _: torch.empty(2**50)))
    assert "--batch_size=3 --accelerator.gradient_accumulation.steps=4" in str(error.value)
    assert "activation_checkpointing" in str(error.value)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_keeps_every_earlier_checkpoint(vectors, tmp_path, small_disk):
    arguments = ["--steps=12", "--save_freq=1"]
    with pytest.raises(PacelineError, match="the disk is full"):
        run(flags(vectors, small_disk, *arguments))
    kept = saved_steps(small_disk)
    assert kept == list(range(1, len(kept) + 1))
    assert 0 < len(kept) < 12
    assert len(list((small_disk / "checkpoints").iterdir())) == len(kept) + 1
    subprocess.run(["mount", "-o", "remount,size=20m", small_disk], check=True)
    assert_identical(
        run(flags(vectors, small_disk, *arguments)), run(flags(vectors, tmp_path / "reference", *arguments))
    )


@pytest.mark.skipif(sys.platform != "linux" or torch.version.cuda is None, reason="needs a CUDA build")
def test_nvtx_ranges_name_the_phases(vectors, tmp_path):
    with mock.patch("torch.cuda.nvtx.range_push", side_effect=torch.cuda.nvtx.range_push) as push:
        run(flags(vectors, tmp_path, "--steps=1", "--profiler.nvtx=true"))
    assert [call.args[0] for call in push.call_args_list] == ["data", "forward", "backward", "optimizer"]


def test_a_dry_run_refuses_a_profile_that_would_never_start(vectors, tmp_path):
    with pytest.raises(UserError, match="before the profiler starts"):
        run(flags(vectors, tmp_path, "--profiler.enable=true", "--dry_run=true"))


def without_video(root):
    next(make_dataset(root).glob("videos/**/*.mp4")).unlink()
    return f"--dataset.root={root}"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--batch_sise=4", "--batch_size"),
        ("--dataset.root=/no/such/folder", "/no/such/folder"),
        (without_video, "file-00"),
        ('--policy.output_features={"action": {"type": "ACTION", "shape": [9]}}', "(9,)"),
        ("--eval_steps=3", "--dataset.eval_split"),
        ("--policy.device=tpu", "cuda, cuda:N or cpu"),
        ('--optimizer.freeze=["*"]', "Every parameter is frozen"),
        ("--profiler.enable=true", "before the profiler starts"),
    ],
)
def test_a_mistake_gets_a_short_message_before_the_first_step(vectors, tmp_path, capsys, mistake, message):
    mistake = mistake(tmp_path / "data") if callable(mistake) else mistake
    with pytest.raises(SystemExit) as exit_:
        main(["train", *flags(vectors, tmp_path / "run", mistake)])
    error = capsys.readouterr().err
    assert exit_.value.code == 2
    assert message in error
    assert len(error.splitlines()) <= 4
    assert not metrics(tmp_path / "run")
