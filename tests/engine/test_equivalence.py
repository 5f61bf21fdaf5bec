"""The same run on any topology: real ranks, two cameras, padded windows and augmentation, for 20 steps."""

import contextlib
import itertools
import json
from functools import partial
from unittest import mock

import pytest

from paceline.engine.feed import Feed
from paceline.engine.shards import local
from tests.engine.support import (
    AUGMENT,
    FSDP,
    around_steps,
    flags,
    loss_gap,
    run,
    run_all,
    series,
    update_gap,
    weights,
)

LOSS_TOLERANCE, UPDATE_TOLERANCE = 1e-4, 1e-3
KINDS = {
    "act": [],
    "diffusion": ["--policy.crop_shape=[36,36]", "--policy.do_mask_loss_for_padding=true"],
}
OPTIMIZERS = {
    "preset": [],
    "sgd": ["--optimizer.type=sgd", "--optimizer.lr=1e-3", "--scheduler.type=constant"],
}
LAYOUTS = {
    "one": (1, []),
    "ddp": (2, []),
    "fsdp": (2, [FSDP]),
    "hsdp": (4, ["--parallelism.dp_replicate=2", "--parallelism.dp_shard=2"]),
}
CASES = [case for case in itertools.product(KINDS, LAYOUTS, (1, 2)) if case[1:] != ("one", 1)]


def record_shares(folder):
    def record(trainer):
        if trainer.progress.step == 1:
            tensors = [*trainer.policy.parameters(), *trainer.optimizer.state.values()]
            share = sum(local(each).numel() for each in tensors) / sum(each.numel() for each in tensors)
            (folder / f"share{trainer.world.rank}.json").write_text(json.dumps(share))

    return around_steps(after=record)


@contextlib.contextmanager
def own_denominator():
    """The classic mistake: each rank divides by its own count of unpadded elements."""
    count = Feed._count

    def own_count(feed, term, indices):
        return feed._world.size * count(feed, term, indices.reshape(feed._world.size, -1)[feed._world.rank])

    with mock.patch.object(Feed, "_count", own_count):
        yield


@pytest.fixture(scope="module")
def runs(two_cameras, tmp_path_factory):
    root = tmp_path_factory.mktemp("matrix")

    def job(name, kind, *extra):
        common = ["--steps=20", "--global_batch_size=8", AUGMENT, *KINDS[kind]]
        return flags(two_cameras, root / name, *common, *extra, kind=kind), partial(
            record_shares, root / name
        )

    jobs = {1: [], 2: [], 4: []}
    for kind, layout, accumulation, optimizer in itertools.product(KINDS, LAYOUTS, (1, 2), OPTIMIZERS):
        nproc, extra = LAYOUTS[layout]
        extra = [*extra, *OPTIMIZERS[optimizer], f"--gradient_accumulation_steps={accumulation}"]
        jobs[nproc].append(job(f"{kind}-{layout}-{accumulation}-{optimizer}", kind, *extra))
    jobs[2].append((*job("wrong", "act", *OPTIMIZERS["sgd"]), own_denominator))
    for kind in KINDS:
        run(*job(f"{kind}-start", kind, *OPTIMIZERS["sgd"], "--optimizer.lr=0", "--steps=1"))
    for nproc, each in jobs.items():
        run_all(nproc, each)
    return root


@pytest.mark.parametrize(("kind", "layout", "accumulation"), CASES)
def test_equals_one_process(runs, kind, layout, accumulation):
    ours, reference = f"{kind}-{layout}-{accumulation}", f"{kind}-one-1"
    assert series(runs / f"{ours}-preset", "samples") == list(range(8, 161, 8))
    assert loss_gap(runs / f"{ours}-preset", runs / f"{reference}-preset") < LOSS_TOLERANCE
    start = weights(runs / f"{kind}-start")
    assert update_gap(runs / f"{ours}-sgd", runs / f"{reference}-sgd", start) < UPDATE_TOLERANCE


@pytest.mark.parametrize(("layout", "share"), [("ddp", 1), ("fsdp", 0.5), ("hsdp", 0.5)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_holds_its_share(runs, kind, layout, share):
    shares = [json.loads(path.read_text()) for path in (runs / f"{kind}-{layout}-1-preset").glob("share*")]
    assert shares == pytest.approx([share] * LAYOUTS[layout][0], abs=0.01)


def test_a_wrong_denominator_fails_the_comparison(runs):
    assert update_gap(runs / "wrong", runs / "act-one-1-sgd", weights(runs / "act-start")) > UPDATE_TOLERANCE
    assert loss_gap(runs / "wrong", runs / "act-one-1-sgd") > LOSS_TOLERANCE
