"""A run's folder after editors, copies and faults have had their way with it."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import paceline
from paceline.checkpoint.paths import locate
from paceline.data.lerobot.samples import LeRobotSamples
from paceline.errors import UserError
from tests.data.synthetic import make_dataset
from tests.training.support import (
    FSDP,
    assert_identical,
    complete,
    flags,
    run,
    run_all,
    saved_steps,
    series,
)
from tests.training.test_resume import overwrite

# The rate is so high that the scores go up and down.
SCORED = ["--dataset.eval_split=0.3", "--eval_steps=1", "--save_freq=1", "--optimizer.lr=0.03"]


def best_step(folder):
    return int((folder / "checkpoints/best").readlink().name)


@pytest.fixture(scope="module")
def original(vectors, tmp_path_factory):
    folder = run(flags(vectors, tmp_path_factory.mktemp("original") / "run", *SCORED))
    errors = series(folder, "val/action_error")
    assert best_step(folder) == 1 + errors.index(min(errors)) < 6
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run", symlinks=True)


@pytest.fixture
def resume(vectors, copy):
    """With a step that is surely no better."""
    return lambda *extra: run(flags(vectors, copy, *SCORED, "--steps=7", "--keep_last=1", *extra), worsened)


@contextlib.contextmanager
def worsened():
    from paceline.training.evaluator import Evaluator

    with mock.patch.object(Evaluator, "score", lambda *_: {"val/action_error": 99.0}):
        yield


@pytest.mark.parametrize(
    ("edit", "steps", "is_damage"),
    [
        (lambda rows: b"\n".join([b"", rows[0], b" ", *rows[1:], b"", b""]), [1, 2, 3, 4, 5, 6, 7], False),
        (lambda rows: b"\xef\xbb\xbf" + b"\r\n".join(rows), [1, 2, 3, 4, 5, 6, 7], False),
        (lambda rows: b"\n".join([rows[0][:30], b"[]", b"\0\xff", *rows[2:], b""]), [3, 4, 5, 6, 7], True),
        (lambda rows: b"\n".join(rows).decode().encode("utf-32")[7:], [6, 7], True),
        (lambda rows: b"", [6, 7], False),
        (None, [6, 7], False),
    ],
    ids=["blank lines", "notepad", "torn", "garbage", "emptied", "missing"],
)
def test_no_state_of_the_metrics_loses_a_row_or_the_best(original, copy, resume, edit, steps, is_damage):
    path = copy / "metrics.jsonl"
    if edit:
        path.write_bytes(edited := edit(path.read_bytes().splitlines()))
    else:
        path.unlink()
    resume()
    assert series(copy, "step") == steps
    assert [file.read_bytes() for file in copy.glob("metrics.jsonl.*")] == ([edited] if is_damage else [])
    assert (best_step(copy), saved_steps(copy)) == (best_step(original), [best_step(original), 7])


def dropped(link):
    link.unlink()


def copied(link):
    target = link.resolve()
    link.unlink()
    shutil.copytree(target, link)


def as_text(link):
    target = link.readlink()
    link.unlink()
    link.write_text(str(target))


@pytest.mark.parametrize("has_scores", [True, False], ids=["today's", "as first released"])
@pytest.mark.parametrize("lose", [dropped, copied, as_text])
def test_a_run_that_lost_its_links(original, copy, resume, lose, has_scores):
    for link in [path for path in copy.rglob("*") if path.is_symlink()]:
        lose(link)
    if not has_scores:
        (copy / "scores.json").unlink()
    best = best_step(original)
    meanings = {"": 6, "checkpoints": 6, "checkpoints/last": 6, "checkpoints/last/pretrained_model": 6}
    meanings |= {"checkpoints/best": best, "checkpoints/best/pretrained_model/config.json": best}
    for path, step in meanings.items():
        assert locate(copy / path) == copy / f"checkpoints/{step:06d}/pretrained_model"
    paceline.load_policy(copy / "checkpoints/best/policy")
    resume()
    assert (best_step(copy), saved_steps(copy)) == (best, [best, 7])
    assert (copy / "checkpoints/last").readlink() == Path("000007")


def test_copies_of_the_links_may_be_all_that_is_left(original, copy, resume):
    for name in ("last", "best"):
        copied(copy / "checkpoints" / name)
    for step in copy.glob("checkpoints/0*"):
        shutil.rmtree(step)
    assert locate(copy) == copy / "checkpoints/last/pretrained_model"
    resume()
    assert series(copy, "step") == [1, 2, 3, 4, 5, 6, 7]
    assert saved_steps(copy) == [best_step(original), 7]


def test_with_no_record_of_the_best_every_checkpoint_is_scored_again_and_kept(original, copy, resume):
    (copy / "scores.json").write_text('{"metric": "val/action_error", "rows": [{"step": 1}]}')
    (copy / "metrics.jsonl").unlink()
    (copy / "checkpoints/best").unlink()
    with pytest.raises(UserError, match="no longer says which checkpoint"):
        locate(copy / "checkpoints/best")
    resume()
    assert (best_step(copy), saved_steps(copy)) == (best_step(original), [1, 2, 3, 4, 5, 6, 7])


def test_a_step_that_is_a_link_is_pruned_as_a_link(original, copy, resume, tmp_path):
    for step in copy.glob("checkpoints/0*"):
        step.symlink_to(step.rename(tmp_path / step.name))
    files = set(tmp_path.glob("0*/*/*"))
    resume()
    assert saved_steps(copy) == [best_step(original), 7]
    assert set(tmp_path.glob("0*/*/*")) == files
    assert not list(copy.glob("checkpoints/.*"))


def test_a_step_on_a_disk_that_is_away_is_not_passed_over(copy, resume, tmp_path):
    shutil.rmtree(copy / "checkpoints/000006")
    (copy / "checkpoints/000006").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"000006.*unmounted"):
        resume()
    assert series(copy, "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "file",
    ["model.safetensors", "policy_postprocessor_step_0_*.safetensors", "policy_preprocessor.json"],
)
def test_what_fails_its_checksum_is_never_loaded(vectors, copy, tmp_path, file):
    paceline.load_policy(copy)
    (path,) = copy.glob(f"checkpoints/000006/pretrained_model/{file}")
    overwrite(path)
    tune = [f"--dataset.root={vectors}", f"--policy.path={copy}", f"--output_dir={tmp_path}/tuned"]
    for load in (partial(paceline.load_policy, copy), partial(run, [*tune, "--steps=1"])):
        with pytest.raises(UserError, match=f"{path.name} doesn't match its checksum"):
            load()


def test_only_what_is_loaded_is_hashed_and_only_once(copy):
    overwrite(copy / "checkpoints/000006/training_state/tensors.safetensors")
    config = copy / "checkpoints/000006/pretrained_model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_action_steps": 1}))
    with mock.patch.object(hashlib, "file_digest", side_effect=hashlib.file_digest) as digest:
        paceline.load_policy(copy)
    names = [Path(call.args[0].name).name for call in digest.call_args_list]
    assert names.count("model.safetensors") == 1
    assert "tensors.safetensors" not in names


@pytest.mark.parametrize("mask", [0o022, 0o002, 0o077])
def test_every_file_has_the_umasks_mode(vectors, tmp_path, mask):
    before = os.umask(mask)
    try:
        folder = run(flags(vectors, tmp_path / "run", *SCORED, "--steps=1", "--ema.enable=true"))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}
    assert modes == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)}


@contextlib.contextmanager
def unreadable(row, error):
    """Whoever reads that row fails, and the run must end with that error on every rank."""
    gather = LeRobotSamples.gather

    def failing(samples, indices, *arguments, **keywords):
        batch = gather(samples, indices, *arguments, **keywords)
        if row in batch["index"] and "observation.environment_state" in batch:
            raise error("a bad row")
        return batch

    with mock.patch.object(LeRobotSamples, "gather", failing), pytest.raises(Exception, match="a bad row"):
        yield


def row_of_step(vectors, step, place):
    from paceline.config.dataset import DatasetConfig
    from paceline.data.lerobot.dataset import open_dataset
    from paceline.features import ACTION, Windows

    samples = open_dataset(DatasetConfig(root=str(vectors), eval_split=0.3)).samples(Windows({ACTION: None}))
    return int(samples.sampler(1000).take(4 * (step - 1), 4)[place])


@pytest.mark.parametrize(
    ("nproc", "layout"), [(1, []), *(pytest.param(2, each, marks=pytest.mark.slow) for each in ([], [FSDP]))]
)
def test_an_error_in_the_data_saves_the_run(vectors, tmp_path, nproc, layout):
    """The bad row comes in the last pass of the last rank, in the first pass of the first, or is held out."""
    shared = ["--global_batch_size=4", "--batch_size=1", "--dataset.eval_split=0.3", "--eval_steps=5"]
    shared += [*layout, "--policy.dropout=0.1", "--ema.enable=true"]
    faults = {
        3: (row_of_step(vectors, 4, -1), UserError),
        1: (row_of_step(vectors, 2, 0), ValueError),
        5: (34, UserError),
    }
    jobs = [(flags(vectors, tmp_path / "reference", *shared),)]
    for step, fault in faults.items():
        arguments = flags(vectors, tmp_path / str(step), *shared)
        jobs += [(arguments, partial(unreadable, *fault)), (arguments,)]
    run_all(nproc, jobs)
    for step in faults:
        assert f"Resuming from step {step}," in (tmp_path / f"{step}/logs/rank0.log").read_text()
        assert_identical(tmp_path / str(step), tmp_path / "reference")


@pytest.mark.slow
def test_a_damaged_frame_ends_the_command_with_the_run_saved(tmp_path):
    data = make_dataset(tmp_path / "data", lengths=(40, 40), size=(40, 40), episodes_per_file=1)
    video = sorted(data.rglob("*.mp4"))[-1]
    content = bytearray(video.read_bytes())
    start = content.index(b"mdat")
    end = start + int.from_bytes(content[start - 4 : start]) - 4
    content[end - 150 : end] = bytes(150)
    video.write_bytes(content)
    arguments = ["--steps=40", "--batch_size=1", "--nproc=2", "--dataset.cache_gb=0"]
    code, output = complete(flags(data, tmp_path / "run", *arguments))
    assert (code, output.count(video.name) > 0, "Traceback" in output) == (2, True, False), output
    assert saved_steps(tmp_path / "run") == series(tmp_path / "run", "step")[-1:] != []
