"""Downloads, with the real client and a Hub on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import HfApi, constants, snapshot_download

from tests.data.support import (
    assert_twins,
    load,
    make_v3,
    refusal,
    table_file,
    video_file,
)
from tests.data.synthetic import CAMERA
from tests.mock_hub import serve_hub

REPO = "someone/robot"


@pytest.fixture
def hub(tmp_path, v2):
    with serve_hub(tmp_path / "home") as hub:
        hub.publish(REPO, v2, repo_type="dataset", revisions=("main", "v2.1"))
        yield hub


@pytest.fixture(params=["cache", "root"])
def root(request, tmp_path):
    return tmp_path / "my copy" if request.param == "root" else None


def content(hub):
    return sorted(name for name in hub.downloads if not name.startswith("meta/"))


def test_only_what_is_needed_is_downloaded_and_only_once(hub, root, v2):
    with ThreadPoolExecutor(3) as ranks:
        datasets = list(ranks.map(lambda _: load(root, repo_id=REPO, episodes=[1]), range(3)))
    assert content(hub) == [str(file_of(v2, 1).relative_to(v2)) for file_of in (table_file, video_file)]
    assert len(set(hub.downloads)) == len(hub.downloads)
    for dataset in datasets:
        assert_twins(dataset, load(v2, episodes=[1]))
    assert load(root, repo_id=REPO, drop_features=[CAMERA]).num_frames == 36
    assert len(content(hub)) == 4


def test_revisions(hub, v3, tmp_path):
    first = hub.repos["dataset", REPO].refs["v2.1"]
    hub.publish(REPO, make_v3(tmp_path / "newer", lengths=(4,)), repo_type="dataset")
    sizes = [load(None, repo_id=REPO, revision=revision).num_frames for revision in (None, "main", first)]
    assert sizes == [36, 4, 36]
    hub.publish(REPO, tmp_path / "newer", repo_type="dataset", revisions=["v3.0"])
    assert load(None, repo_id=REPO).num_frames == 4
    assert "has no revision v9" in refusal(None, repo_id=REPO, revision="v9")
    load(tmp_path / "copy", repo_id=REPO)
    assert "at revision v3.0, not" in refusal(tmp_path / "copy", repo_id=REPO, revision="v2.1")
    assert "Nothing says that" in refusal(v3, repo_id=REPO, revision="main")


def test_offline_uses_what_is_there_and_names_what_is_not(hub, root, monkeypatch):
    online = load(root, repo_id=REPO, episodes=[0])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_twins(load(root, repo_id=REPO, episodes=[0]), online)
    assert "episode_000001.parquet is missing, and HF_HUB_OFFLINE forbids" in refusal(root, repo_id=REPO)
    assert "HF_HUB_OFFLINE forbids" in refusal(None, repo_id="someone/else")
    assert not hub.requests


def test_lerobots_own_download_is_used(hub, tmp_path, clean):
    snapshot_download(REPO, repo_type="dataset", revision="v2.1", cache_dir=tmp_path / "home/lerobot/hub")
    hub.downloads.clear()
    assert_twins(load(None, repo_id=REPO), clean)
    hub.fail = "."
    assert_twins(load(None, repo_id=REPO), clean)
    assert not hub.downloads


def test_a_local_recording_is_read_without_asking(hub, v3, tmp_path):
    make_v3(tmp_path / "home/lerobot" / REPO, lengths=(5,))
    assert (load(None, repo_id=REPO).num_frames, load(v3, repo_id="any name").num_frames) == (5, 36)
    assert not hub.requests


def test_a_failed_download_can_be_repeated(hub, root, clean):
    hub.fail = "000002.mp4"
    assert "episode_000002.mp4 is missing, and downloading it" in refusal(root, repo_id=REPO)
    hub.fail = None
    assert_twins(load(root, repo_id=REPO), clean)


def test_wrong_names(hub, root, v2):
    assert "the Hub has no dataset someone/else" in refusal(root, repo_id="someone/else")
    assert "isn't a name like" in refusal(root, repo_id="../up/there")
    hub.publish("someone/other", v2 / "data", repo_type="dataset")
    assert "has no meta/info.json" in refusal(root, repo_id="someone/other")
    assert not (root and root.exists())


def test_the_mock_takes_the_clients_uploads(hub, v3):
    api = HfApi()
    api.create_repo("someone/policy", private=True)
    api.upload_folder(repo_id="someone/policy", folder_path=v3 / "meta", allow_patterns="*.json")
    assert hub.files("someone/policy")["info.json"] == (v3 / "meta/info.json").read_bytes()
    assert hub.repos["model", "someone/policy"].private
