"""Streamed training runs, with real ranks, signals and kills."""

import signal
import threading
import time
from functools import partial

import pytest

from paceline import evaluate
from paceline.cli.flags import parse_eval
from paceline.cli.main import main
from paceline.errors import RankFailed, UserError
from paceline.launch.supervisor import run_on_ranks
from tests.data.streaming.support import DiskWatch, size_of
from tests.data.synthetic import make_dataset
from tests.mock_hub import Trouble, unreliable
from tests.policies.vla import runs as vla
from tests.policies.vla.tiny import CAMERAS, TASKS, write_vlm
from tests.training.support import (
    FSDP,
    Command,
    around_steps,
    assert_identical,
    flags,
    metrics,
    run,
    run_all,
    saved_steps,
    series,
)

HELD_OUT = ("--dataset.eval_episodes=[22,23]", "--eval_steps=4")
POOL = "--dataset.streaming_episode_pool_size=2"


@pytest.fixture
def streaming(small, cache, tmp_path):
    def line(name, *more):
        common = (
            "--dataset.repo_id=me/small --dataset.streaming=true --dataset.streaming_byte_budget_gb=0.001"
        )
        own = *common.split(), f"--dataset.cache_dir={cache}", "--global_batch_size=8", "--steps=8"
        return flags(None, tmp_path / name, *own, *more)[1:]

    return line


def validation(folder):
    return [row["val/loss"] for row in metrics(folder) if "val/loss" in row]


def test_a_run_that_the_hub_stops_resumes_bit_for_bit_on_its_commit(hub, large, streaming, tmp_path):
    with pytest.raises(UserError, match="downloading it from me/small failed"):
        run(
            streaming("resumed", *HELD_OUT, "--steps=80"),
            partial(
                around_steps, after=lambda step: setattr(hub, "fail", "mp4" if step.progress.step else None)
            ),
        )
    stopped = saved_steps(tmp_path / "resumed")[-1]
    assert 0 < stopped < 80
    hub.fail = None
    run(streaming("whole", *HELD_OUT, steps := f"--steps={stopped + 8}"))
    hub.publish("me/small", large("v2"), repo_type="dataset")
    run(streaming("resumed", *HELD_OUT, steps, "--dataset.streaming_byte_budget_gb=1", "--num_workers=0"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert validation(tmp_path / "resumed")[-1] == validation(tmp_path / "whole")[-1]
    with pytest.raises(UserError, match="was streamed"):
        evaluate(parse_eval([f"--policy.path={tmp_path / 'whole'}", f"--output_dir={tmp_path / 'scores'}"]))


@pytest.mark.slow
def test_a_dry_run_reads_one_group_of_files_and_paceline_cache_clears_it(hub, streaming, cache, capsys):
    run(streaming("dry", "--dry_run=true"))
    assert [name[-12:] for name in hub.downloads if name.endswith(".mp4")] == ["file-000.mp4"] * 2
    capsys.readouterr()
    main(["cache", f"--dataset.cache_dir={cache}"])
    assert "me/small" in capsys.readouterr().out
    main(["cache", "clear", f"--dataset.cache_dir={cache}"])
    assert not list(cache.glob("*.stream"))


@pytest.mark.slow
def test_a_vla_sees_in_a_stream_what_it_sees_on_disk(hub, tmp_path):
    data = make_dataset(
        tmp_path / "data", lengths=(5, 4, 7), cameras=tuple(CAMERAS), size=(24, 40), tasks=TASKS
    )
    hub.publish("me/data", data, repo_type="dataset")
    base = vla.write_base(tmp_path / "base", "smolvla", write_vlm(tmp_path / "vlm"))
    own = "--dataset.eval_episodes=[1]", "--eval_steps=2", "--steps=2", "--optimizer.lr=0"
    streamed = "--dataset.repo_id=me/data", "--dataset.streaming=true"
    run(vla.flags(data, base, tmp_path / "disk", *own))
    run(vla.flags(data, base, tmp_path / "stream", *own, *streamed)[1:])
    assert validation(tmp_path / "stream") == pytest.approx(validation(tmp_path / "disk"), rel=1e-5)
    assert len(validation(tmp_path / "stream")) == 2


def hold_up_rank_1(step):
    if step.world.rank == 1 and step.progress.step == 3:
        time.sleep(600)


@pytest.mark.slow
def test_two_ranks_train_as_one_does_within_one_budget(hub, streaming, cache, tmp_path):
    weights = (
        "--dataset.trim_idle=true",
        '--dataset.episode_weights={"2":3}',
        "--dataset.frame_weights=[[22,0,3,0]]",
    )
    budget = "--dataset.streaming_byte_budget_gb=0.00101"  # the least that it accepts
    own = (*HELD_OUT, *weights, POOL, budget, "--steps=20", "--batch_size=2")
    run(streaming("one", *own))
    hub.trouble = disk = DiskWatch(cache, unreliable(1, refusals=0.05))
    run_all(2, [(streaming("ddp", *own),), (streaming("fsdp", *own, FSDP),)])
    for two in (tmp_path / "ddp", tmp_path / "fsdp"):
        assert series(two) == pytest.approx(series(tmp_path / "one"), rel=1e-4)
        assert validation(two) == pytest.approx(validation(tmp_path / "one"), rel=1e-4)
    assert 500_000 < disk.look() <= 1_010_000


@pytest.mark.slow
def test_a_kill_amid_downloads_loses_nothing_and_keeps_to_the_budget(hub, large, streaming, cache, tmp_path):
    hub.publish("me/small", large("uneven"), repo_type="dataset")
    budget = size_of(large("uneven")) // 10
    own = (f"--dataset.streaming_byte_budget_gb={budget / 1e9}", "--steps=12", "--save_freq=6")
    with Command(streaming("whole", *own)) as command:
        assert command.finish() == 0, command.output
    hub.trouble = disk = DiskWatch(cache, unreliable(2, bytes_per_s=50_000))
    with Command(streaming("killed", *own)) as command:
        command.until(lambda: 6 in saved_steps(tmp_path / "killed") and any(cache.rglob("*.mp4.partial")))
        command.process.kill()
    with Command(streaming("killed", *own)) as command:
        assert command.finish() == 0 and "Resuming from step 6" in command.output, command.output
    assert_identical(tmp_path / "killed", tmp_path / "whole")
    assert disk.look() <= budget


@pytest.mark.slow
@pytest.mark.parametrize("answers", [0, 9])
def test_a_signal_to_one_rank_saves_and_stops_while_the_hub_is_silent(hub, streaming, tmp_path, answers):
    def trouble(method, path):
        if path.endswith(".mp4") and next(left, None) is None:
            silent.set()
            over.wait()
        return Trouble()

    hub.trouble, left, silent, over = trouble, iter(range(answers)), threading.Event(), threading.Event()
    try:
        with Command(streaming("run", POOL, "--nproc=2", "--steps=1000")) as command:
            command.until(lambda: silent.is_set() and len(metrics(tmp_path / "run")) >= bool(answers))
            command.rank(1).send_signal(signal.SIGTERM)
            assert command.finish() == 128 + signal.SIGTERM, command.output
    finally:
        over.set()
    step = len(metrics(tmp_path / "run"))
    assert f"Stopped by SIGTERM after step {step}." in command.output and "Traceback" not in command.output
    assert saved_steps(tmp_path / "run") == ([step] if answers else [])


@pytest.mark.slow
def test_the_watchdog_waits_for_a_slow_download_and_not_for_a_rank_that_hangs(
    hub, streaming, tmp_path, capfd
):
    def trouble(method, path):
        is_slow = path.endswith(".mp4") and next(numbers) == 0
        return Trouble(bytes_per_s=1500 if is_slow else None)  # over 20 s

    hub.trouble, numbers = trouble, iter(range(10**6))
    line = streaming("run", POOL, "--parallelism.timeout_s=12", "--steps=1000")
    with pytest.raises(RankFailed) as raised:
        run_on_ranks(partial(run, line, partial(around_steps, hold_up_rank_1)), 2)
    assert raised.value.exit_code == 1
    assert series(tmp_path / "run", "step") == [1, 2, 3]
    assert "Timeout: rank 1 " in capfd.readouterr().err
