"""The fault campaign: SIGKILL at seeded random moments, and the same command again. KILLS sets how many."""

import contextlib
import os
import random
import re
import time

import psutil
import pytest

from tests.data.synthetic import make_dataset
from tests.training.support import (
    FSDP,
    Command,
    assert_identical,
    complete,
    flags,
    metrics,
    saved_steps,
    wait_until,
)

pytestmark = pytest.mark.kills

KILLS = int(os.environ.get("KILLS", "100"))
LAYOUTS = {"one": (0.5, ["--nproc=1"]), "ddp": (0.3, ["--nproc=2"]), "fsdp": (0.2, ["--nproc=2", FSDP])}
SAVE_FREQ = 4


def drafts(folder):
    """Checkpoints that are being written. Older ones bear such names while they are pruned."""
    found = list(folder.glob("checkpoints/.unfinished-0*"))
    newest = max(saved_steps(folder), default=0)
    return [path for path in found if int(path.name.rpartition("-")[2]) > newest]


def freeze_inside_a_save(processes, folder):
    """Says whether they now stand still with a checkpoint half written. If not, they go on."""
    if not drafts(folder):
        return False
    for process in processes:
        process.suspend()
    wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    if drafts(folder):
        return True
    for process in processes:
        process.resume()
    return False


def strike(command, folder, rng, moment, resumed_at):
    """Wait for the moment, and kill one rank, the launcher alone, or all. Says whether a save was cut short."""
    if moment == "start-up":
        time.sleep(rng.uniform(0.2, 3))
    else:
        # The second save waits for the first, so even the shortest campaign has a checkpoint to resume from.
        target = max(resumed_at + rng.randint(1, 2 * SAVE_FREQ), 2 * SAVE_FREQ + 1)
        command.until(lambda: f"step {target}/" in command.output)
        if moment == "save":
            command.until(lambda: drafts(folder))
        time.sleep(rng.uniform(0, 0.005 if moment == "save" else 0.05))
    ranks = sorted(command.descendants(), key=lambda process: process.pid)
    everyone = [command.process, *ranks]
    if moment == "frozen save":  # the other kills race with the writer, and may all come too late
        command.until(lambda: freeze_inside_a_save(everyone, folder))
        victims = everyone
    else:
        victims = rng.choice([everyone, [command.process], *([rank] for rank in ranks)])
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    assert command.finish() != 0
    wait_until(lambda: not command.descendants())
    return moment != "start-up" and bool(drafts(folder))  # at start-up, they are an earlier kill's


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_run_ends_with_the_reference_weights(tmp_path, layout):
    share, extra = LAYOUTS[layout]
    kills = max(2, round(KILLS * share))
    data = make_dataset(tmp_path / "data", cameras=(), env_state=True)
    steps = 4 * SAVE_FREQ * kills + 40
    extra = [*extra, f"--steps={steps}", f"--save_freq={SAVE_FREQ}", "--keep_last=3", "--ema.enable=true"]
    extra += ["--policy.dropout=0.1", "--num_workers=2", "--scheduler.type=cosine_annealing_with_warmup"]
    folder, rng, cut_saves, resumes = tmp_path / "run", random.Random(layout), 0, 0

    for kill in range(kills + 1):
        resumed_at = max(saved_steps(folder), default=0)
        with Command(flags(data, folder, *extra)) as command:
            if kill < kills:
                moment = "save" if kill % 2 == 0 else rng.choice(["step", "step", "step", "start-up"])
                cut_saves += strike(command, folder, rng, moment if kill else "frozen save", resumed_at)
            else:
                assert command.finish() == 0, command.output
        # Whatever trained went on from the newest checkpoint: it neither restarted nor fell back.
        taken = [int(step) for step in re.findall(r"^step (\d+)/", command.output, re.MULTILINE)]
        assert "damaged" not in command.output
        assert "Can't write" not in command.output  # or the kill would hide that the run was failing
        if taken and resumed_at:
            assert f"Resuming from step {resumed_at}," in command.output
            assert taken[0] in (resumed_at, resumed_at + 1)
            resumes += 1

    assert complete(flags(data, tmp_path / "reference", *extra))[0] == 0
    assert_identical(folder, tmp_path / "reference")
    assert len(metrics(folder)) == steps
    assert resumes > 0
    print(f"{layout}: {kills} kills, {cut_saves} inside a save, {resumes} resumes")
    assert cut_saves > 0
