"""Repeating a command ends where the run would have."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load, save

from paceline.errors import UserError
from tests.data.synthetic import make_dataset
from tests.training.support import (
    AUGMENT,
    FSDP,
    around_steps,
    assert_identical,
    distance,
    flags,
    loss_gap,
    metrics,
    run,
    run_all,
    saved_steps,
    series,
    update_gap,
    weights,
)

# The save at step 5 falls between logged steps and inside the second epoch, and more epochs follow.
EVERYTHING = ["--steps=12", "--save_freq=5", "--log_freq=3", "--num_workers=2", "--ema.enable=true", AUGMENT]
RECIPES = {
    "act": ["--policy.dropout=0.1", "--accelerator.mixed_precision=no"],
    "diffusion": [
        "--policy.use_group_norm=false",
        "--policy.crop_shape=[36,36]",
        "--scheduler.num_warmup_steps=3",
    ],
}
LAYOUTS = {"one": (1, []), "ddp": (2, []), "fsdp": (2, [FSDP]), "ddp3": (3, [])}
# Three ranks are the fewest on which the order of a sum matters.
CASES = [("act", "one"), ("act", "ddp3"), ("act", "fsdp"), ("diffusion", "one"), ("diffusion", "ddp")]
SGD = ["--optimizer.type=sgd", "--optimizer.lr=1e-2", "--optimizer.momentum=0.9"]


class copy_as_if_killed(contextlib.AbstractContextManager):
    """Before a run: give it the reference's folder, without the checkpoints after `step`."""

    def __init__(self, reference, folder, step):
        self._arguments = reference, folder, step

    def __call__(self):
        return self

    def __enter__(self):
        from paceline.distributed.world import join_world

        with join_world("cpu") as world:
            world.from_main(lambda: rewind(*self._arguments))

    def __exit__(self, *_):
        return None


def rewind(reference, folder, step):
    shutil.copytree(reference, folder, symlinks=True)
    for later in saved_steps(folder):
        if later > step:
            shutil.rmtree(folder / f"checkpoints/{later:06d}")


def assert_resumed(folder, step):
    assert f"Resuming from step {step}," in (folder / "logs/rank0.log").read_text()


@pytest.fixture(scope="module")
def runs(two_cameras, vectors, tmp_path_factory):
    root = tmp_path_factory.mktemp("resume")
    jobs = {1: [], 2: [], 3: []}

    def pair(name, nproc, data, *extra, kind="act"):
        jobs[nproc].append((flags(data, root / name, *extra, kind=kind),))
        again = root / f"{name}-again"
        jobs[nproc].append((flags(data, again, *extra, kind=kind), copy_as_if_killed(root / name, again, 5)))

    for layout, (nproc, extra) in LAYOUTS.items():
        batch = f"--batch_size={12 // nproc}"
        for kind, recipe in RECIPES.items():
            if (kind, layout) not in CASES:
                continue
            pair(f"{kind}-{layout}", nproc, two_cameras, *EVERYTHING, batch, *recipe, *extra, kind=kind)
    pair("muon-fsdp", 2, vectors, *EVERYTHING, FSDP, "--optimizer.type=muon")
    pair("fp16-ddp", 2, vectors, *EVERYTHING, "--accelerator.mixed_precision=fp16")

    moved = ["--steps=20", "--save_freq=7", "--global_batch_size=8", *SGD]
    run(flags(vectors, root / "start", *moved, "--steps=1", "--optimizer.lr=0"))
    run(flags(vectors, root / "reference", *moved))
    run(flags(vectors, root / "moved", *moved, "--steps=5"))
    jobs[2].append((flags(vectors, root / "moved", *moved, "--steps=10", FSDP),))
    jobs[2].append((flags(vectors, root / "moved", *moved, "--steps=15", "--batch_size=2"),))
    for nproc, each in jobs.items():
        run_all(nproc, each)
    run(flags(vectors, root / "moved", *moved))
    return root


@pytest.mark.parametrize("name", [*(f"{k}-{layout}" for k, layout in CASES), "muon-fsdp", "fp16-ddp"])
def test_bit_for_bit(runs, name):
    assert_resumed(runs / f"{name}-again", 5)
    assert series(runs / f"{name}-again", "step") == [3, 6, 9, 12]
    assert_identical(runs / f"{name}-again", runs / name)


def test_through_four_topologies(runs):
    for step in (5, 10, 15):
        assert_resumed(runs / "moved", step)
    assert loss_gap(runs / "moved", runs / "reference") < 1e-4
    assert update_gap(runs / "moved", runs / "reference", weights(runs / "start")) < 1e-3


@pytest.fixture
def stopped(vectors, tmp_path):
    """Gives the flags for a folder that holds six steps, saved at 3 and 6."""
    run(flags(vectors, tmp_path / "run", "--save_freq=3"))
    return lambda *extra: flags(vectors, tmp_path / "run", "--save_freq=3", *extra)


def snapshot(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts
    }


def test_a_finished_run_says_so(stopped, tmp_path, capsys):
    before = snapshot(tmp_path)
    run(stopped())
    assert "already finished, at step 6" in capsys.readouterr().out
    assert snapshot(tmp_path) == before


def test_resume_loads_no_earlier_batch(stopped):
    from unittest import mock

    from paceline.data.lerobot.samples import LeRobotSamples

    with mock.patch.object(
        LeRobotSamples, "gather", autospec=True, side_effect=LeRobotSamples.gather
    ) as gather:
        run(stopped("--steps=8"))
    assert gather.call_count == 2


def test_lerobots_way_to_resume(stopped, vectors, tmp_path):
    saved = tmp_path / "run/checkpoints/last/pretrained_model/train_config.json"
    run(["--resume=true", f"--config_path={saved}", "--steps=9"])
    assert_resumed(tmp_path / "run", 6)
    assert_identical(tmp_path / "run", run(flags(vectors, tmp_path / "reference", "--steps=9")))


def test_resume_without_a_checkpoint_is_refused(vectors, tmp_path):
    with pytest.raises(UserError, match="has no checkpoint"):
        run(flags(vectors, tmp_path / "run", "--resume=true"))


@pytest.mark.parametrize(
    ("change", "listed"),
    [
        ("--seed=1", "--seed was 1000 and is now 1"),
        ("--optimizer.lr=0.1", "--optimizer.lr was 1e-05 and is now 0.1"),
        ("--policy.pretrained_path=other", "which only a new run starts from"),
        ("--policy.kl_weight=1", "--policy.kl_weight was 10.0 and is now 1.0"),
        ("--accelerator.mixed_precision=bf16", 'mixed_precision was "no" and is now "bf16"'),
        ("--dataset.episodes=[0,1]", "--dataset.episodes was null"),
        ("--batch_size=2", "--batch_size=2 --accelerator.gradient_accumulation.steps=4"),
    ],
)
def test_a_change_is_listed_and_refused(stopped, tmp_path, change, listed):
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="--allow_changes=true") as error:
        run(stopped("--steps=9", change))
    assert listed in str(error.value)
    assert snapshot(tmp_path) == before


def test_data_may_move_but_not_change(stopped, vectors, tmp_path):
    run(stopped("--steps=7", f"--dataset.root={shutil.copytree(vectors, tmp_path / 'copy')}"))
    other = make_dataset(tmp_path / "other", cameras=(), env_state=True, seed=1)
    with pytest.raises(UserError, match="the data's content"):
        run(stopped("--steps=9", f"--dataset.root={other}"))


def test_an_allowed_change_takes_effect(stopped, tmp_path):
    changes = ["--policy.optimizer_lr=0.01", "--batch_size=4", "--optimizer.type=sgd", "--ema.enable=true"]
    run(stopped("--steps=8", "--allow_changes=true", *changes))
    assert series(tmp_path / "run", "lr")[5:] == [1e-5, 0.01, 0.01]
    assert series(tmp_path / "run", "samples")[5:] == [48, 52, 56]
    run(stopped("--steps=9", *changes))
    assert saved_steps(tmp_path / "run") == [3, 6, 8, 9]


def overwrite(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("pretrained_model/model.safetensors", overwrite),
        ("training_state/tensors.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("training_state/state.json", Path.unlink),
        ("training_state/checksums.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(stopped, tmp_path, capsys, file, damage):
    reference = shutil.copytree(tmp_path / "run", tmp_path / "reference", symlinks=True)
    damage(tmp_path / "run/checkpoints/000006" / file)
    run(stopped())
    assert f"000006 is damaged: {file}" in capsys.readouterr().err
    assert (tmp_path / "run/checkpoints/000006.damaged").is_dir()
    assert_resumed(tmp_path / "run", 3)
    assert_identical(tmp_path / "run", reference)


def test_a_run_with_no_whole_checkpoint_is_not_overwritten(stopped, tmp_path):
    for path in tmp_path.glob("run/checkpoints/0*/pretrained_model/model.safetensors"):
        overwrite(path)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="Every checkpoint"):
        run(stopped())
    assert snapshot(tmp_path) == before


def test_a_kill_between_the_save_and_the_log(vectors, tmp_path):
    arguments = ["--log_freq=3", "--dataset.eval_split=0.3"]
    reference = run(flags(vectors, tmp_path / "reference", *arguments))
    folder = shutil.copytree(reference, tmp_path / "run", symlinks=True)
    (folder / "metrics.jsonl").write_text((reference / "metrics.jsonl").read_text()[:-40])
    (folder / "checkpoints/best").unlink()
    run(flags(vectors, folder, *arguments), lambda: around_steps(lambda _: pytest.fail("took a step")))
    assert_identical(folder, reference)
    assert metrics(folder)[-1]["val/loss"] == metrics(reference)[-1]["val/loss"]
    assert (folder / "checkpoints/best").readlink() == Path("000006")


def test_a_copy_that_lost_its_links_resumes(stopped, tmp_path):
    folder = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    run(stopped("--steps=7", f"--output_dir={folder}"))
    assert (folder / "checkpoints/last").readlink() == Path("000007")


def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped, tmp_path):
    (tmp_path / "run/checkpoints/000006/training_state/state.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        run(stopped())
    assert saved_steps(tmp_path / "run") == [3, 6]


def test_missing_optimizer_state_is_refused(stopped, tmp_path):
    state = tmp_path / "run/checkpoints/000006/training_state"
    tensors = load((state / "tensors.safetensors").read_bytes())
    del tensors["optimizer/action_head.bias/exp_avg"]
    (state / "tensors.safetensors").write_bytes(save(tensors))
    checksums = json.loads((state / "checksums.json").read_text())
    checksums["sha256"]["training_state/tensors.safetensors"] = hashlib.sha256(save(tensors)).hexdigest()
    (state / "checksums.json").write_text(json.dumps(checksums))
    with pytest.raises(UserError, match=r"lacks 1 tensor .*action_head\.bias/exp_avg"):
        run(stopped("--steps=7"))


def test_an_edited_config_and_an_emptied_one_are_no_damage(stopped, tmp_path):
    path = tmp_path / "run/checkpoints/000006/pretrained_model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"n_action_steps": 1}))
    (tmp_path / "run/config.json").write_text("")
    run(stopped("--steps=7"))
    assert_resumed(tmp_path / "run", 6)


def test_another_architecture_cannot_be_allowed(stopped):
    with pytest.raises(UserError, match="can't apply to this run"):
        run(stopped("--steps=7", "--allow_changes=true", "--policy.latent_dim=6"))


def test_keep_last_frees_the_disk_before_the_next_save(stopped, tmp_path):
    seen = []
    run(
        stopped("--steps=7", "--keep_last=1"),
        lambda: around_steps(lambda _: seen.append(saved_steps(tmp_path / "run"))),
    )
    assert seen == [[6]]


def test_metrics_without_a_checkpoint_are_kept(stopped, tmp_path):
    before = (tmp_path / "run/metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert series(run(stopped("--steps=2", "--seed=1")), "step") == [1, 2]
    assert (tmp_path / "run/metrics.jsonl.old").read_text() == before


def test_scores_beyond_the_checkpoint_are_dropped(vectors, tmp_path):
    arguments = flags(vectors, tmp_path, "--dataset.eval_split=0.3", "--save_freq=3")
    shutil.rmtree(run(arguments) / "checkpoints/000006")
    run([*arguments, "--steps=4"])
    assert sorted(path.name for path in tmp_path.glob("validation/*")) == [
        "step_000003.json",
        "step_000004.json",
    ]


def test_torchruns_restarts_need_a_folder(vectors, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="Add --output_dir"):
        run([f"--dataset.root={vectors}", "--policy.type=act"])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "isn't a run's"),
        ("checkpoints/last/training_state/training_step.json", "--policy.path="),
    ],
)
def test_a_foreign_folder_is_left_alone(vectors, tmp_path, file, message):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(UserError, match=message):
        run(flags(vectors, tmp_path))
    assert list(snapshot(tmp_path)) == [tmp_path / file]


def test_fine_tuning_starts_from_the_weights(stopped, vectors, tmp_path):
    arguments = [
        f"--dataset.root={vectors}",
        f"--policy.path={tmp_path / 'run'}",
        "--optimizer.lr=0",
        "--steps=1",
    ]
    tuned = run([*arguments, f"--output_dir={tmp_path / 'tuned'}"])
    assert distance(weights(tuned), weights(tmp_path / "run")) == 0
