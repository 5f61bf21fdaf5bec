"""The real library, on a database of the tests' own."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.errors import UserError
from paceline.tracking.trackers import open_trackers
from tests.cli.runs import tiny_flags
from tests.data.synthetic import make_dataset
from tests.tracking.runs import write_video
from tests.training.support import series


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACKIO_DIR", str(folder := tmp_path_factory.mktemp("trackio")))
        patch.setattr("huggingface_hub.whoami", lambda **_: {"name": "me"})  # even a local run asks
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"):
            patch.delenv(name, raising=False)
        trackio = pytest.importorskip("trackio")
        assert folder == trackio.utils.TRACKIO_DIR
        yield trackio.sqlite_storage.SQLiteStorage


def opened(folder, *flags):
    return open_trackers(parse_train(["--policy.type=act", *flags]), folder, 0)


def test_a_run_goes_on_in_one_trackio_run_when_moved_and_its_copy_gets_another(storage, tmp_path):
    run, moved, copy = (tmp_path / name for name in ("run", "moved", "copy"))
    flags = tiny_flags(make_dataset(tmp_path / "data", cameras=(), env_state=True))
    main(["train", *flags, f"--output_dir={run}", "--trackio.project=real", "--steps=2"])
    run.rename(moved)
    main(["train", "--resume=true", f"--config_path={moved}", "--steps=3"])
    shutil.copytree(moved, copy, symlinks=True)
    main(["train", "--resume=true", f"--config_path={copy}", "--steps=4"])

    first, second = storage.get_runs("real")
    logged = [
        [(row["step"], row["train/loss"]) for row in storage.get_logs("real", n)] for n in (first, second)
    ]
    assert logged == [list(enumerate(series(moved), 1)), [(4, series(copy)[-1])]]
    config = storage.get_run_config("real", first)
    assert (config["seed"], config["_Group"]) == (1000, "policy:act-seed:1000-dataset:data")
    assert "_Code" not in config
    assert storage.list_artifacts("real") == []


def test_videos_checkpoints_and_the_named_run(storage, tmp_path, caplog):
    (weights := tmp_path / "pretrained_model").mkdir()
    (weights / "config.json").write_text("{}")
    flags = ["--trackio.project=files", "--trackio.run_name=my cube", "--trackio.disable_artifact=false"]
    trackers = opened(tmp_path, *flags)
    trackers.log_video(5, write_video(tmp_path / "a.mp4"))
    trackers.log_checkpoint(5, weights)
    trackers.close()
    assert "failed" not in caplog.text
    (row,) = storage.get_logs("files", "my cube")
    assert (row["step"], row["eval/video"]["_type"]) == (5, "trackio.video")
    assert [(each["name"], each["type"]) for each in storage.list_artifacts("files")] == [
        ("my_cube", "model")
    ]

    for folder, resume, runs in (("a", "--trackio.resume=must", 1), ("b", "--trackio.resume=null", 2)):
        trackers = opened(tmp_path / folder, *flags, resume)
        trackers.log(6, {"loss": 1.0})
        trackers.close()
        assert len(storage.get_run_records("files")) == runs


@pytest.mark.parametrize("capture", [True, False])
def test_the_console_is_kept_unless_declined(storage, tmp_path, capture):
    import trackio

    trackers = opened(tmp_path, f"--trackio.project=console{capture}", f"--trackio.capture_console={capture}")
    print(line := f"printed in {tmp_path.name}")
    trackers.close()
    files = filter(Path.is_file, trackio.utils.TRACKIO_DIR.rglob("*"))
    assert any(line.encode() in file.read_bytes() for file in files) == capture


@pytest.mark.parametrize(
    ("flags", "space", "private"),
    [
        (["--trackio.enable=true"], None, True),
        (["--trackio.space_id=me/typed", "--trackio.push_to_hub=false"], None, True),
        (["--trackio.space_id=me/typed"], "me/typed", True),
        (["--trackio.push_to_hub=true", "--trackio.private=false"], "me/variable", False),
    ],
)
def test_it_is_given_a_space_only_when_asked(storage, tmp_path, monkeypatch, flags, space, private):
    import trackio

    def init(space_id, private, **_):
        seen.append((*trackio.utils.resolve_space_id_and_server_url(space_id, None), private))
        return mock.Mock()

    seen = []
    monkeypatch.setenv("TRACKIO_SPACE_ID", "me/variable")
    monkeypatch.setenv("TRACKIO_SERVER_URL", "unused")
    monkeypatch.setattr(trackio, "init", init)
    opened(tmp_path, *flags)
    assert seen == [(space, None, private)]
    assert os.environ["TRACKIO_SPACE_ID"] == "me/variable"


def test_it_is_off_unless_asked_and_an_upload_needs_a_space(storage, tmp_path):
    for flags in ([], ["--trackio.push_to_hub=false"], ["--trackio.project=a", "--trackio.enable=false"]):
        opened(tmp_path, *flags)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(UserError, match=r"Add --trackio\.space_id"):
        opened(tmp_path, "--trackio.push_to_hub=true")
