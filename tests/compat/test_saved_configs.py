"""What a saved config may not do, however it has been copied: direct writes, upload, or import code."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from paceline.cli.flags import parse_eval, parse_train
from paceline.cli.main import main
from paceline.config.optimizer import EmaConfig
from paceline.errors import UserError
from tests.cli.runs import tiny_flags
from tests.data.synthetic import make_dataset
from tests.mock_hub import serve_hub
from tests.training.support import saved_steps

WEIGHTS = "checkpoints/last/pretrained_model"
OURS, THEIRS = f"{WEIGHTS}/paceline_config.json", f"{WEIGHTS}/train_config.json"
SIMULATOR = {"env": {"type": "gym", "task": "some_module:A-v0"}}
TRIMMED = ("dry_run", "allow_changes", "profiler", "finetune", "eval", "num_workers", "log_freq")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    flags = tiny_flags(make_dataset(folder / "data", cameras=(), env_state=True))
    main(["train", *flags, "--steps=2", "--save_freq=1", f"--output_dir={folder / 'run'}"])
    return folder / "run"


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(original, tmp_path / "copy", symlinks=True))


def edit(file, changes):
    tree = json.loads(file.read_text())
    for name, value in changes.items():
        tree[name] = (tree.get(name) or {}) | value if isinstance(value, dict) else value
    file.write_text(json.dumps(tree))


def without_nulls(tree):
    return {k: without_nulls(v) if isinstance(v, dict) else v for k, v in tree.items() if v is not None}


def loose_copies(file, folder):
    tree = json.loads(file.read_text())
    contents = {
        "mine.json": json.dumps(tree),
        "config.json": json.dumps(tree),
        "mine.yaml": yaml.safe_dump(tree),
        "tidy.yml": yaml.safe_dump(without_nulls(tree)),
        "settings": json.dumps({k: v for k, v in tree.items() if k not in ("dry_run", "num_workers")}),
        "short.yaml": yaml.safe_dump({k: v for k, v in tree.items() if k not in TRIMMED}),
    }
    (folder / "checkpoints").mkdir(parents=True)  # as many a project has
    for name, text in contents.items():
        (folder / name).write_text(text)
    return [folder / name for name in contents]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_copy_trains_in_the_copy(original, copy):
    before = contents(original)
    main(["train", f"--config_path={copy}", "--steps=3", "--keep_last=1"])
    assert saved_steps(copy) == [3]
    assert contents(original) == before


def test_a_copy_that_shares_its_checkpoints_prunes_none(copy, tmp_path, capsys):
    (copy / "checkpoints").rename(tmp_path / "scratch")
    (copy / "checkpoints").symlink_to(tmp_path / "scratch")
    main(["train", f"--config_path={copy}", "--steps=3"])
    second = shutil.copytree(copy, tmp_path / "second", symlinks=True)
    with pytest.raises(SystemExit):
        main(["train", f"--config_path={second}", "--steps=4", "--keep_last=1"])
    assert "is the same folder as" in capsys.readouterr().err
    assert saved_steps(copy) == [1, 2, 3]


def test_every_file_of_a_run_names_the_folder_that_it_lies_in(original, copy, tmp_path):
    unlinked = Path(shutil.copytree(copy, tmp_path / "unlinked", symlinks=True))
    (unlinked / "checkpoints/last").unlink()
    for run in (original, copy, unlinked):
        for inner in ("", "config.json", "checkpoints", "checkpoints/000001", WEIGHTS, OURS, THEIRS):
            for resume in ("false", "true"):
                assert parse_train([f"--config_path={run / inner}", f"--resume={resume}"]).output_dir == str(
                    run
                )


def test_what_has_left_its_run_names_no_folder(original, copy, tmp_path, capsys):
    edit(copy / THEIRS, {"output_dir": str(original)})  # as LeRobot saves it
    sources = [
        shutil.copytree(copy / "checkpoints/last", tmp_path / "checkpoints/my_act"),
        shutil.copytree(copy / "checkpoints/last", tmp_path / "checkpoints/000002"),
        shutil.copytree(copy / WEIGHTS, copy / "base"),
        *loose_copies(copy / OURS, tmp_path / "ours"),
        *loose_copies(copy / THEIRS, tmp_path / "theirs"),
        "me/policy",
    ]
    with serve_hub(tmp_path) as hub:
        hub.publish("me/policy", copy / WEIGHTS)
        for source in sources:
            assert parse_train([f"--config_path={source}"]).output_dir is None, source
            assert f"add: --output_dir={original}" in capsys.readouterr().err
    assert parse_train([f"--config_path={sources[0]}", "--resume=true"]).output_dir is None
    (tmp_path / "written.yaml").write_text("policy: {type: act}\noutput_dir: there")
    assert parse_train(["--config_path=written.yaml"]).output_dir == "there"


def test_uploads_and_the_cache_stay_with_the_run_itself(copy, tmp_path):
    def places(*flags):
        config = parse_train(flags)
        return {
            "hub": config.policy.push_to_hub and config.policy.repo_id,
            "wandb": (config.wandb.enable, config.wandb.run_id),
            "trackio": (config.trackio.uploads, config.trackio.run_name),
            "cache": config.dataset.cache_dir,
        }

    saved = {
        "output_dir": str(copy),
        "policy": {"push_to_hub": True, "repo_id": "me/policy"},
        "wandb": {"enable": True, "run_id": "abc"},
        "trackio": {"enable": True, "space_id": "me/space", "run_name": "abc"},
        "dataset": {"cache_dir": str(copy / "cache")},
    }
    edit(copy / OURS, saved)
    kept = {
        "hub": "me/policy",
        "wandb": (True, "abc"),
        "trackio": (True, "abc"),
        "cache": str(copy / "cache"),
    }
    none = {"hub": False, "wandb": (False, None), "trackio": (False, None), "cache": None}
    assert places(f"--config_path={copy}") == kept
    assert places(f"--config_path={copy}", "--output_dir=new") == none
    assert places(f"--config_path={copy}", "--output_dir=new", "--policy.push_to_hub=true")["hub"] is None
    second = shutil.copytree(copy, tmp_path / "second", symlinks=True)
    assert places(f"--config_path={second}", "--resume=true") == none
    shutil.rmtree(copy)  # so it has moved
    assert places(f"--config_path={second}", "--resume=true") == kept | {"cache": None}


def test_lerobots_defaults_upload_nothing_and_download_into_no_strangers_folder(copy, tmp_path):
    trackio = {"enable": True, "push_to_hub": True, "space_id": "a/b", "run_name": "c", "project": "p"}
    dataset = {"repo_id": "a/data", "root": str(tmp_path / "absent")}
    edit(copy / THEIRS, {"trackio": trackio, "policy": {"push_to_hub": True}, "dataset": dataset})
    for file in loose_copies(copy / THEIRS, tmp_path / "theirs"):
        config = parse_train([f"--config_path={file}"])
        assert (config.trackio.enable, config.policy.push_to_hub, config.dataset.root) == (False, False, None)
    asked = parse_train([f"--config_path={file}", "--trackio.enable=true"]).trackio
    assert (asked.project, asked.uploads, asked.run_name) == ("p", False, None)


def test_a_saved_simulator_is_imported_only_when_trusted(copy, tmp_path):
    consent = {"trust_remote_code": True, "env": SIMULATOR["env"] | {"trust_remote_code": True}}
    for name in (OURS, "config.json"):
        edit(copy / name, consent)
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(copy, "unpacked")
    shutil.unpack_archive(tmp_path / "run.tar", tmp_path, filter="data")
    runs = (copy, tmp_path / "unpacked", tmp_path / "unpacked" / WEIGHTS)
    commands = [(parse_eval, [f"--policy.path={run}"]) for run in runs]
    commands += [(parse_train, [f"--config_path={run}", "--resume=true"]) for run in runs]
    files = (copy / "config.json", *loose_copies(copy / OURS, tmp_path / "loose"))
    commands += [(parse_train, [f"--config_path={file}"]) for file in files]
    for parse, flags in commands:
        for no_consent in ([], ["--policy.trust_remote_code=true"], ["--trust_remote_code=false"]):
            with pytest.raises(UserError, match="names the simulator some_module:A-v0"):
                parse([*flags, *no_consent])
        for flag in ("--trust_remote_code", "--env.trust_remote_code=true", "--env.task=some_module:A-v0"):
            assert parse([*flags, flag]).env.task == "some_module:A-v0"
    assert parse_train([f"--config_path={copy}", "--env=null"]).env is None


@pytest.mark.parametrize("name", [OURS, THEIRS])
def test_a_saved_class_is_imported_only_when_trusted(copy, tmp_path, name):
    edit(copy / name, {"policy": {"type": "absent_module:Config", "trust_remote_code": True}})
    for file in loose_copies(copy / name, tmp_path / "loose"):
        for no_consent in ([], ["--env.trust_remote_code=true"]):
            with pytest.raises(UserError, match="importing that would run its code"):
                parse_train([f"--config_path={file}", *no_consent])
        with pytest.raises(UserError, match="No module named 'absent_module'"):
            parse_train([f"--config_path={file}", "--policy.trust_remote_code=true"])


@pytest.mark.parametrize("name", ["mine.yaml", "config.json", "train_config.json"])
def test_a_file_that_a_person_wrote_needs_no_trust_under_any_name(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"policy": {"type": "act"}} | SIMULATOR))
    assert parse_train([f"--config_path={tmp_path / name}"]).env.task == "some_module:A-v0"


@pytest.mark.parametrize("suffix", ["json", "yaml"])
def test_lerobots_micro_batches_become_updates_in_the_schedule_too(copy, tmp_path, suffix):
    def read(**changes):
        accumulating = {
            "accelerator": {"gradient_accumulation": {"steps": 4}},
            "steps": 1002,
            "save_freq": 10,
        }
        tree = json.loads((copy / THEIRS).read_text()) | accumulating | changes
        (file := tmp_path / f"a.{suffix}").write_text(
            (json.dumps if suffix == "json" else yaml.safe_dump)(tree)
        )
        return parse_train([f"--config_path={file}"])

    config = read(
        policy={"type": "pi0", "scheduler_warmup_steps": 100, "scheduler_decay_steps": 800, "n_obs_steps": 1}
    )
    assert (config.steps, config.save_freq) == (250, 3)
    assert (config.policy.scheduler_warmup_steps, config.policy.scheduler_decay_steps) == (25, 200)
    schedule = {"type": "warmup_stable_decay", "num_warmup_steps": 8, "num_decay_steps": 400}
    config = read(
        use_policy_training_preset=False, scheduler=schedule, ema={"type": "power", "update_after_step": 8}
    )
    assert (config.scheduler.num_warmup_steps, config.scheduler.num_decay_steps) == (2, 100)
    assert config.ema == EmaConfig(True, "power", sigma_rel=0.1, update_after_step=8)


def test_lerobots_file_alone_is_refused_if_it_could_not_hold_the_run(copy, tmp_path):
    main(["train", f"--config_path={copy}", "--optimizer.type=muon", "--steps=1", "--output_dir=muon"])
    assert parse_train([f"--config_path=muon/{THEIRS}"]).optimizer.type == "muon"
    with pytest.raises(UserError, match=r"lacks --optimizer\.type=muon\. Give the paceline_config\.json"):
        parse_train([f"--config_path={shutil.copy(f'muon/{THEIRS}', tmp_path)}"])


def test_a_saved_smolvla_gets_a_random_vlm_only_if_the_flag_asks(copy, tmp_path):
    tree = json.loads((copy / OURS).read_text()) | {"policy": {"type": "smolvla", "load_vlm_weights": False}}
    for file in (copy / OURS, tmp_path / "loose.json"):
        file.write_text(json.dumps(tree))
    for new_run in (["--config_path=loose.json"], [f"--config_path={copy}", "--output_dir=new"]):
        assert parse_train(new_run).policy.load_vlm_weights
        assert not parse_train([*new_run, "--policy.load_vlm_weights=false"]).policy.load_vlm_weights
    assert not parse_train([f"--config_path={copy}"]).policy.load_vlm_weights
