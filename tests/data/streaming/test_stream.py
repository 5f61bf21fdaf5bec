"""A stream from a Hub on loopback, against the same dataset on disk."""

import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from paceline.config.dataset import MixedSourceConfig
from paceline.data.streaming import dataset as streamed_dataset
from paceline.data.streaming import folder, remote, store
from paceline.errors import Interrupted, UserError
from tests.data.streaming.support import (
    LISTING,
    TOP,
    WRIST,
    Alone,
    DiskWatch,
    batches,
    media_sent,
    samples_of,
    size_of,
    streamed,
)
from tests.data.support import assert_batches_equal, load, refusal, shared
from tests.data.synthetic import all_stats
from tests.mock_hub import Trouble, unreliable

SMALL = {"repo_id": "me/small"}
ENOUGH = 900_000


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE_S", 0.01)


def read_all(dataset, reference, epochs=1, count=16, **options):
    """The stream's indices. Each batch must be the one that the dataset on disk gives."""
    samples, plain, seen = samples_of(dataset), samples_of(reference), []
    for indices, batch in batches(samples, range(0, epochs * len(samples), count), count, **options):
        assert_batches_equal(batch, plain.gather(indices))
        seen += indices.tolist()
    return np.array(seen[: epochs * len(samples)]).reshape(epochs, -1)


def error_of(cache, budget=ENOUGH, **flags):
    with pytest.raises(UserError) as raised, streamed(cache, budget, **flags) as dataset:
        samples = samples_of(dataset)
        list(batches(samples, range(0, len(samples), 8), 8))
    return str(raised.value)


@pytest.mark.parametrize(
    "layout", ["v2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("uneven", "images"))]
)
def test_ten_times_the_budget_from_an_unreliable_hub(hub, large, cache, layout):
    root = large(layout)
    hub.publish("me/large", root, repo_type="dataset")
    budget, hub.trouble = size_of(root) // 10, (disk := DiskWatch(cache, unreliable(0)))
    with streamed(cache, budget, repo_id="me/large") as dataset:
        (seen,) = read_all(dataset, reference := load(root))
        np.testing.assert_equal(all_stats(dataset), all_stats(reference))
    assert sorted(seen) == list(range(reference.num_frames))
    assert budget / 2 < disk.look() <= budget
    # A file of the second camera is fetched for each of the first's that it overlaps.
    assert sum(hub.sent.values()) < {"uneven": 1.8, "v2": 1.3, "images": 2.4}[layout] * size_of(root)


def test_the_smallest_budget_is_named_and_holds_for_several_ranks(hub, small, cache):
    message = error_of(cache, 200_000, **SMALL, streaming_episode_pool_size=3)
    budget = round(
        1e9 * float(re.search(r"Use --dataset.streaming_byte_budget_gb=([\d.]+) or more", message)[1])
    )
    assert "one window of 3 episodes" in error_of(
        cache, budget * 0.99, **SMALL, streaming_episode_pool_size=3
    )
    hub.sent.clear()
    hub.trouble, plain, together = (disk := DiskWatch(cache)), samples_of(load(small)), threading.Barrier(3)

    def rank(number):
        with streamed(cache, budget, **SMALL, streaming_episode_pool_size=3) as dataset:
            seen, positions = [], range(4 * number, 12 * 26, 12)
            for indices, batch in batches(
                samples_of(dataset), positions, 4, workers=number, started=together.wait
            ):
                assert_batches_equal(batch, plain.gather(indices))
                seen.append(indices)
                together.wait(60)
            return seen

    with ThreadPoolExecutor(3) as ranks:
        stream = np.stack(list(ranks.map(rank, range(3))), axis=1).ravel()
    assert disk.look() <= budget
    assert sum(size for path, size in media_sent(hub).items() if TOP in path) <= 2.1 * size_of(
        small / "videos" / TOP
    )
    with streamed(cache, 10**7, **SMALL, streaming_episode_pool_size=3) as dataset:
        assert stream.tolist() == samples_of(dataset).sampler(0).take(0, len(stream)).tolist()


def test_a_budget_below_the_metadata_names_one_that_does(small, cache):
    message = error_of(cache, 1000, **SMALL, eval_split=0.2)
    budget = 1e9 * float(re.search(r"metadata of me/small. Use \S+=([\d.]+) or more", message)[1])
    with streamed(cache, budget, **SMALL, eval_split=0.2) as dataset:
        read_all(dataset, load(small, eval_split=0.2))


def test_a_resume_fetches_only_what_is_next_from_the_same_commit(hub, small, large, cache):
    with streamed(cache, ENOUGH, **SMALL) as dataset:
        first = samples_of(dataset).sampler(0).take(10**6, 4)
        settled, fingerprint = dict(dataset.stream), dataset.fingerprint
    hub.publish("me/small", large("v2"), repo_type="dataset")
    hub.downloads.clear()
    with streamed(cache, 3 * ENOUGH, **SMALL, settled=settled) as dataset:
        ((indices, batch),) = batches(samples_of(dataset), range(10**6, 10**6 + 1), 4)
        assert (indices.tolist(), dataset.fingerprint) == (first.tolist(), fingerprint)
    assert_batches_equal(batch, samples_of(load(small)).gather(indices))
    assert 0 < len(hub.downloads) < 10 and all(name.endswith(".mp4") for name in hub.downloads)
    with streamed(cache, ENOUGH, **SMALL, revision="main", settled=settled) as dataset:
        assert dataset.fingerprint != fingerprint


def test_what_ended_runs_have_left_counts_and_a_live_run_is_left_alone(hub, small, large, cache):
    hub.publish("me/other", small, repo_type="dataset")
    with streamed(cache, 10**7, repo_id="me/other", run="other") as live:
        with streamed(cache, 10**7, **SMALL) as dataset:
            read_all(dataset, load(small))
        read_all(live, load(small))
        assert len(list(cache.glob("*.stream"))) == 2
    for path in list(cache.glob("*/me--small*/videos/*/*/*"))[::2]:  # as a kill leaves them
        path.rename(path.with_name(f"{path.name}.partial")).write_bytes(b"torn" * 5000)
    hub.trouble = lambda method, path: disk(method, path) if "/resolve/" in path else Trouble()
    disk = DiskWatch(cache)
    with streamed(cache, ENOUGH, **SMALL, run="new") as dataset:
        read_all(dataset, load(small))
    assert disk.look() <= ENOUGH and len(list(cache.glob("*.stream"))) == 1


@pytest.mark.parametrize(("budget", "held"), [(ENOUGH, range(0, 24, 3)), (1_100_000, [22, 23])])
def test_held_out_episodes_are_read_while_training_fills_the_disk(hub, small, cache, budget, held):
    hub.trouble = disk = DiskWatch(cache)
    flags = {"eval_episodes": list(held), "use_imagenet_stats": False}
    reference = load(small, **flags)
    with streamed(cache, budget, **SMALL, **flags) as dataset:
        training, held_out = samples_of(dataset), samples_of(dataset.held_out)
        np.testing.assert_equal(all_stats(dataset.held_out), all_stats(reference))
        every, plain, fetched = np.arange(len(held_out)), samples_of(reference), []
        for step, (indices, batch) in enumerate(batches(training, range(0, 320, 8), 8)):
            assert_batches_equal(batch, plain.gather(indices))
            if step % 19 == 0:
                assert_batches_equal(held_out.gather(every), samples_of(reference.held_out).gather(every))
                fetched.append(hub.downloads.count(f"videos/{TOP}/chunk-000/file-{held[-1] // 2:03d}.mp4"))
    assert disk.look() <= budget
    assert (len(set(fetched)) == 1) == (len(held) == 2)  # a few stay on disk


def test_a_weighted_mixture_with_a_dataset_on_disk(hub, small, cache):
    def sources(**place):
        local = MixedSourceConfig(root=str(small), episodes=[0, 1], weight=1)
        return [MixedSourceConfig(**place, weight=3, episode_weights={5: 0.0, 6: 4.0}), local]

    with streamed(cache, ENOUGH, sources=sources(**SMALL)) as dataset:
        (seen,) = read_all(dataset, load(None, sources=sources(root=str(small))))
    own = len(seen) - load(small, episodes=[0, 1]).num_frames
    assert np.mean(seen >= own) == pytest.approx(0.25, abs=0.01)


def test_of_tables_with_images_only_the_other_columns_come_first(hub, large, cache, monkeypatch):
    monkeypatch.setattr(folder, "_GAP_BYTES", 2000)
    hub.publish("me/images", root := large("images"), repo_type="dataset")
    with streamed(cache, ENOUGH, repo_id="me/images", episodes=list(range(30))) as dataset:
        np.testing.assert_equal(all_stats(dataset), all_stats(load(root, episodes=list(range(30)))))
    tables = {path.rpartition("/")[2]: size for path, size in hub.sent.items() if "/data/" in path}
    assert len(tables) == 10
    assert all(size < (root / "data/chunk-000" / name).stat().st_size / 2 for name, size in tables.items())


def test_a_cameras_statistics_come_from_a_bounded_download(hub, small, cache, monkeypatch):
    monkeypatch.setattr(streamed_dataset, "_SURVEYED_BYTES", 1)
    with streamed(cache, 10**7, **SMALL, use_imagenet_stats=False) as dataset:
        assert dataset.stats_of([TOP])[TOP]["mean"] == pytest.approx(0.5, abs=0.01)
    assert len(media_sent(hub)) == 8


def test_an_example_downloads_nothing(hub, small, cache):
    with streamed(cache, ENOUGH, **SMALL) as dataset:
        example, real = (
            samples_of(dataset).example(np.arange(3), 0),
            samples_of(load(small)).gather(np.arange(3)),
        )
    assert_batches_equal(example, real, ignore=[TOP, WRIST])
    assert (example[TOP].shape, example[TOP].stride()) == (real[TOP].shape, real[TOP].stride())
    assert not media_sent(hub)


def on_videos(trouble):
    return lambda method, path: trouble() if path.endswith(".mp4") else Trouble()


def test_a_download_that_is_garbled_is_repeated(hub, small, cache):
    troubles = iter([Trouble(garbles=True)] * 2)
    hub.trouble = on_videos(lambda: next(troubles, Trouble()))
    with streamed(cache, ENOUGH, **SMALL) as dataset:
        read_all(dataset, load(small))


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (Trouble(garbles=True), "keeps arriving damaged"),
        (Trouble(status=429), r"sent nothing of videos/.* of me/small for \d+ s \(HTTP 429\)"),
        (Trouble(cut_at=0), "sent nothing of videos/"),
        (Trouble(status=403), "downloading it from me/small failed"),
    ],
)
def test_a_hub_that_keeps_failing_is_named(hub, small, cache, trouble, message):
    hub.trouble = on_videos(lambda: trouble)
    assert re.search(message, error_of(cache, **SMALL, timeout_s=0.1))


def test_a_signal_ends_the_wait_for_a_silent_hub(hub, small, cache):
    def silent():
        ranks.signal = signal.SIGTERM
        over.wait()
        return Trouble()

    hub.trouble, ranks, over = on_videos(silent), Alone(), threading.Event()
    try:
        with (
            pytest.raises(Interrupted, match="SIGTERM"),
            streamed(cache, ENOUGH, **SMALL, ranks=ranks) as dataset,
        ):
            next(batches(samples_of(dataset), range(0, 80, 8), 8))
        assert not media_sent(hub)
    finally:
        over.set()


def test_faults_in_the_data(hub, small, cache, tmp_path):
    def published(change):
        change(root := shutil.copytree(small, tmp_path / str(len(hub.repos["dataset", "me/small"].commits))))
        hub.publish("me/small", root, repo_type="dataset")
        hub.sent.clear()
        return error_of(cache, **SMALL)

    def without_places(root):
        listing = pq.read_table(root / LISTING)
        pq.write_table(listing.drop_columns([n for n in listing.column_names if TOP in n]), root / LISTING)

    video, table = f"videos/{WRIST}/chunk-000/file-007.mp4", "data/chunk-000/file-003.parquet"
    message = published(lambda root: (root / video).unlink())
    assert "is missing" in message and "exclude_episodes='[21,22,23]'" in message and not media_sent(hub)
    assert "file-003.parquet (episodes 21, 22, 23) is truncated" in published(
        lambda root: (root / table).write_bytes(b"PAR1" * 100)
    )
    assert "file-007.mp4 (episodes 2" in published(lambda root: (root / video).write_bytes(b"none" * 100))
    assert "Leave out --dataset.streaming" in published(without_places)


def test_a_fault_in_a_window_leaves_validation_alone(hub, small, cache, tmp_path):
    """The download runs ahead, so it finds the fault long before the step that needs that window."""
    root = shutil.copytree(small, tmp_path / "data")
    (root / f"videos/{WRIST}/chunk-000/file-007.mp4").write_bytes(b"none" * 100)
    hub.publish("me/small", root, repo_type="dataset")
    with streamed(cache, 10 * ENOUGH, **SMALL, eval_episodes=[0]) as dataset:
        samples = samples_of(dataset)
        with pytest.raises(UserError, match=r"file-007\.mp4"):
            list(batches(samples, range(0, len(samples), 16), 16))
        got, wanted = (samples_of(each).gather(np.arange(2)) for each in (dataset.held_out, load(small)))
        assert_batches_equal(got, wanted)


def test_what_cannot_be_streamed(hub, small, cache, tmp_path, monkeypatch):
    assert "would receive a download" in error_of(cache, **SMALL, root=str(tmp_path / "empty"))
    assert "the Hub has no dataset me/none" in error_of(cache, repo_id="me/none")
    assert "has no revision v9" in error_of(cache, **SMALL, revision="v9")
    assert "is for `paceline train`" in refusal(None, **SMALL, streaming=True)
    monkeypatch.setattr(store.shutil, "disk_usage", lambda path: SimpleNamespace(free=10**5))
    assert "GB that are free in" in error_of(cache, **SMALL)
    hub.requests.clear()
    with streamed(cache, ENOUGH, **SMALL, root=str(small)) as dataset:
        assert dataset.fingerprint == load(small).fingerprint and not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pusht", "pusht_png_v30", "g1_v30", "cr5_v21"])
def test_real_datasets(hub, cache, monkeypatch, name):
    monkeypatch.setattr(folder, "_GAP_BYTES", 2000)
    hub.publish("me/real", root := shared(name), repo_type="dataset")
    hub.trouble, reference = unreliable(3, bytes_per_s=None), load(root)
    with streamed(cache, 10**8, repo_id="me/real", streaming_episode_pool_size=1) as dataset:
        for indices, batch in batches(samples_of(dataset), range(0, 2000, 500), 2):
            assert_batches_equal(batch, samples_of(reference).gather(indices))
        np.testing.assert_equal(all_stats(dataset), all_stats(reference))
