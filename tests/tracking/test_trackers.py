import json
import logging
import struct
from collections import defaultdict

import pytest

from paceline.cli.main import main
from paceline.config.dataset import DatasetConfig
from paceline.config.tracking import TensorBoardConfig, WandbConfig
from paceline.config.train import TrainConfig
from paceline.errors import UserError
from paceline.policies.act.config import ACTConfig
from paceline.tracking import trackers as trackers_module
from paceline.tracking.trackers import open_trackers
from tests.cli.runs import tiny_flags
from tests.data.synthetic import make_dataset
from tests.tracking.runs import write_video

BLOCK, HEADER = 32_768, 7


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """The real W&B client, with nothing sent anywhere and nothing written to the user's folders."""
    wandb = pytest.importorskip("wandb")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        quiet = {
            "MODE": "offline",
            "ERROR_REPORTING": "false",
            "X_DISABLE_STATS": "true",
            "X_DISABLE_META": "true",
        }
        for name, value in quiet.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield
        wandb.teardown()


def offline_records(run_dir):
    """What `wandb sync` would upload, by kind. The file is a LevelDB log of protocol buffers."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # W&B's service may still be writing the file when a run has finished
    records = defaultdict(list)
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        data, position, message = file.read_bytes(), HEADER, b""
        while position + HEADER <= len(data):
            _, length, part = struct.unpack_from("<IHB", data, position)
            message += data[position + HEADER : position + HEADER + length]
            position += HEADER + length
            position += -position % BLOCK if -position % BLOCK < HEADER else 0
            if part in (1, 4):  # a whole record, or the last part of one
                record, message = Record.FromString(message), b""
                kind = record.WhichOneof("record_type")
                records[kind].append(getattr(record, kind))
    return records


def history(records):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in records["history"]
    ]


def with_wandb(**settings):
    wandb = WandbConfig(enable=True, mode="offline", **settings)
    return TrainConfig(ACTConfig(), DatasetConfig(repo_id="a/" + "b" * 80), job_name="cube", wandb=wandb)


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "pretrained_model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text(name)
    return folder


def test_wandb_gets_flags_metrics_videos_and_checkpoints(offline, tmp_path, checkpoint, caplog):
    trackers = open_trackers(with_wandb(project="p", entity="e", notes="n"), tmp_path, 0)
    trackers.log(5, {"step": 5, "loss": 0.5, "loss/l1": 0.25, "mfu": None, "eval/pc_success": 40.0})
    trackers.log_video(5, write_video(tmp_path / "a.mp4"))
    trackers.log_checkpoint(5, checkpoint)
    trackers.close()

    assert not [
        record for record in caplog.records if record.name.startswith("paceline") and record.levelno > 20
    ]
    records = offline_records(tmp_path)
    run = records["run"][0]
    assert (run.project, run.entity, run.notes, run.display_name) == ("p", "e", "n", "cube")
    assert sorted(run.tags) == [("dataset:a/" + "b" * 80)[:64], "policy:act", "seed:1000"]
    assert {item.key: item.value_json for item in run.config.update}["seed"] == "1000"
    metrics, video = history(records)
    logged = {key: value for key, value in metrics.items() if not key.startswith("_")}
    assert logged == {"train/steps": 5, "train/loss": 0.5, "train/loss/l1": 0.25, "eval/pc_success": 40.0}
    (copy,) = tmp_path.glob(f"wandb/offline-run-*/files/{video['eval/video.path']}")
    assert copy.read_bytes() == (tmp_path / "a.mp4").read_bytes()
    (artifact,) = records["artifact"]
    assert (artifact.type, "step-5" in artifact.aliases) == ("model", True)
    assert sorted(entry.path for entry in artifact.manifest.contents) == ["config.json", "model.safetensors"]


def test_wandb_keeps_one_run_across_resumes(offline, tmp_path, checkpoint):
    config = with_wandb(disable_artifact=True, add_tags=False)
    runs = []
    for resumed_step, steps in ((0, (1, 2, 3)), (1, (2, 3))):
        trackers = open_trackers(config, tmp_path, resumed_step)
        for step in steps:
            trackers.log(step, {"loss": 1.0})
        trackers.log_checkpoint(3, checkpoint)
        trackers.close()
        records = offline_records(tmp_path)
        runs.append(records["run"][-1])
        assert [row["train/steps"] for row in history(records)][-len(steps) :] == list(steps)
        assert not records["artifact"]
    assert runs[0].run_id == runs[1].run_id
    assert runs[0].start_time != runs[1].start_time
    assert not runs[0].tags

    open_trackers(with_wandb(run_id="chosen"), tmp_path / "other", 0).close()
    assert offline_records(tmp_path / "other")["run"][0].run_id == "chosen"


def test_a_failing_tracker_is_reported_once_and_stops_nothing(offline, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "paceline")
    trackers = open_trackers(with_wandb(), tmp_path, 0)
    for step in (1, 2):
        trackers.log_checkpoint(step, tmp_path / "absent")
        trackers.log(step, {"loss": 1.0})
    trackers.close()
    assert len(history(offline_records(tmp_path))) == 2
    open_trackers(with_wandb(project="no/slashes"), tmp_path, 0).log(1, {"loss": 1.0})
    warnings = [record.getMessage() for record in caplog.records if record.name.startswith("paceline")]
    assert [warning.partition(",")[0] for warning in warnings] == [
        "wandb failed to log a checkpoint",
        "wandb failed to start",
    ]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = TrainConfig(ACTConfig(), tensorboard=TensorBoardConfig(enable=True))
    for resumed_step, steps, loss in ((0, (1, 2, 3, 4), 1.0), (2, (3,), 0.5)):
        trackers = open_trackers(config, tmp_path, resumed_step)
        for step in steps:
            trackers.log(step, {"step": step, "loss": loss, "val/loss": None, "time/data_s": 0.25})
        trackers.close()
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(board.Tags()["scalars"]) == ["time/data_s", "train/loss"]
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 1), (2, 1), (3, 0.5)]


def test_a_missing_package_is_refused_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers_module, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"paceline\[wandb\]"):
        open_trackers(with_wandb(), tmp_path, 0)


def test_a_real_run_reaches_both_trackers_across_a_resume(offline, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_dir = tmp_path / "run"
    flags = tiny_flags(make_dataset(tmp_path / "data", cameras=(), env_state=True))
    flags += [f"--output_dir={run_dir}", "--wandb.enable", "--wandb.mode=offline", "--tensorboard.enable"]
    main(["train", *flags, "--steps=2"])
    main(["train", "--resume=true", f"--config_path={run_dir}", "--steps=4"])

    losses = [json.loads(line)["loss"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 4
    records = offline_records(run_dir)
    assert [row["train/loss"] for row in history(records)] == losses
    assert len({run.run_id for run in records["run"]}) == 1
    assert [max(artifact.aliases) for artifact in records["artifact"]] == ["step-2", "step-4"]
    board = events.EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses)
