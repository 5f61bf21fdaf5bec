"""The same run on any topology: real ranks, two cameras, padded windows and augmentation, for 20 steps."""

import contextlib
import itertools
import json
from functools import partial
from unittest import mock

import pytest

from paceline.distributed.shards import local
from paceline.training.batch_loader import BatchLoader
from tests.training.support import (
    AUGMENT,
    FSDP,
    NOISY_STATE,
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
    "diffusion": ["--policy.crop_shape=[36,36]", "--policy.do_mask_loss_for_padding=true", NOISY_STATE],
}
OPTIMIZERS = {
    "preset": [],
    # By name, since ACT's backbone would otherwise keep a rate of its own.
    "sgd": ["--optimizer.type=sgd", "--optimizer.lr_by_name={'*': 1e-3}", "--scheduler.type=constant"],
}
# Ranks, the share of the weights and optimizer state that each must hold, and flags.
LAYOUTS = {
    "one": (1, 1, []),
    "ddp": (2, 1, []),
    "fsdp": (2, 0.5, [FSDP]),
    "hsdp": (4, 0.5, ["--parallelism.dp_replicate=2", "--parallelism.dp_shard=2"]),
}


def record_shares(folder):
    def record(train_step):
        if train_step.progress.step == 1:
            tensors = [*train_step.policy.parameters(), *train_step.optimizer.state.values()]
            share = sum(local(each).numel() for each in tensors) / sum(each.numel() for each in tensors)
            (folder / f"share{train_step.world.rank}.json").write_text(json.dumps(share))

    return around_steps(after=record)


@contextlib.contextmanager
def own_denominator():
    """The classic mistake: each rank divides by its own count of unpadded elements."""
    count = BatchLoader._count

    def own_count(loader, term, indices):
        return loader._world.size * count(
            loader, term, indices.reshape(loader._world.size, -1)[loader._world.rank]
        )

    with mock.patch.object(BatchLoader, "_count", own_count):
        yield


def job(data, folder, kind, optimizer, *extra):
    common = ["--steps=20", "--global_batch_size=8", AUGMENT, *KINDS[kind], *OPTIMIZERS[optimizer]]
    return flags(data, folder, *common, *extra, kind=kind), partial(record_shares, folder)


@pytest.fixture(scope="module")
def references(two_cameras, tmp_path_factory):
    root = tmp_path_factory.mktemp("references")
    for kind in KINDS:
        run(
            *job(
                two_cameras,
                root / f"{kind}-start",
                kind,
                "sgd",
                "--optimizer.lr_by_name={'*': 0}",
                "--steps=1",
            )
        )
        for optimizer in OPTIMIZERS:
            run(*job(two_cameras, root / f"{kind}-{optimizer}", kind, optimizer))
    return root


# Gloo needs minutes for the many collectives of these rows.
SLOW = {("fsdp", "preset"), ("hsdp", "preset"), ("hsdp", "sgd")}
ROWS = [
    pytest.param(*row, marks=[pytest.mark.slow] * (row in SLOW))
    for row in itertools.product(LAYOUTS, OPTIMIZERS)
]


@pytest.mark.parametrize(("layout", "optimizer"), ROWS)
def test_equals_one_process(two_cameras, references, tmp_path, layout, optimizer):
    nproc, share, extra = LAYOUTS[layout]
    cases = {tmp_path / f"{kind}-{n}": (kind, n) for kind in KINDS for n in (1, 2) if nproc * n > 1}
    jobs = [
        job(two_cameras, folder, kind, optimizer, *extra, f"--gradient_accumulation_steps={accumulation}")
        for folder, (kind, accumulation) in cases.items()
    ]
    run_all(nproc, jobs)
    for folder, (kind, _) in cases.items():
        reference, start = references / f"{kind}-{optimizer}", weights(references / f"{kind}-start")
        assert series(folder, "samples") == list(range(8, 161, 8))
        assert loss_gap(folder, reference) < LOSS_TOLERANCE, folder
        if optimizer == "sgd":
            assert update_gap(folder, reference, start) < UPDATE_TOLERANCE, folder
        shares = [json.loads(path.read_text()) for path in folder.glob("share*")]
        assert shares == pytest.approx([share] * nproc, abs=0.01), folder


def test_a_wrong_denominator_fails_the_comparison(two_cameras, references, tmp_path):
    run_all(2, [(*job(two_cameras, tmp_path, "act", "sgd"), own_denominator)])
    assert update_gap(tmp_path, references / "act-sgd", weights(references / "act-start")) > UPDATE_TOLERANCE
    assert loss_gap(tmp_path, references / "act-sgd") > LOSS_TOLERANCE
