"""`paceline cache`."""

import fcntl
import os

import numpy as np
import pytest

from paceline.cli.main import main
from paceline.data.cache.folder import Cache
from paceline.features import Windows
from tests.data.support import load, make_v3
from tests.data.synthetic import CAMERA

A, B, C = (letter * 32 for letter in "abc")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With a VLA's outputs, a streamed dataset and the results of trials."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = tmp_path / "paceline"
    Cache(None, 1).open(f"{A}.features", 5_000_000, lambda file: os.write(file, b"x" * 2_000_000)).close()
    for name in (f"streams/{B}.stream/videos/0.mp4", f"speedups/{C}.json"):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_bytes(b"x" * 100_000)
    return home


@pytest.fixture
def cache(capsys):
    def run(*words):
        main(["cache", *words])
        return capsys.readouterr().out

    return run


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_it_lists_every_kind(home, cache):
    before = files_in(home)
    _, *rows, _, total = cache().splitlines()
    assert sorted(row.split()[:6] for row in rows) == [
        ["aaaaaaaa", "features", "2.0", "MB", "5.0", "MB"],
        ["bbbbbbbb", "stream", "0.1", "MB", "0.1", "MB"],
        ["cccccccc", "speedups", "0.1", "MB", "0.1", "MB"],
    ]
    assert total == f"3 entries, 2.2 MB in {home}." and files_in(home) == before


def test_it_clears_by_id_or_kind_or_all(home, cache):
    assert cache("clear", "bbbbbbbb") == "Cleared 1 entry, 0.1 MB.\n"
    assert cache("clear", "speedups", "frames") == "Cleared 1 entry, 0.1 MB.\n"
    assert files_in(home) == [f"frames/{A}.features", "frames/lock"]
    cache("clear")
    assert files_in(home) == ["frames/lock"] and cache() == f"Nothing is cached in {home}.\n"


@pytest.mark.parametrize("lock", ["", "alive"], ids=["on this machine", "on another"])
def test_what_a_job_uses_is_kept(home, cache, tmp_path, lock):
    samples = load(make_v3(tmp_path / "my\x1b data"), cache_gb=1).samples(Windows({CAMERA: None}))
    samples.prepare()
    pixels = samples.gather(np.arange(36))[CAMERA]
    (home / f"streams/{B}.stream/alive").touch()
    fcntl.flock(held := os.open(home / f"streams/{B}.stream" / lock, os.O_RDONLY), fcntl.LOCK_SH)
    assert f"in use     {CAMERA}, 32×32 RGB, of {tmp_path}/my? data" in cache("list", "frames")
    assert cache("clear").count("(in use)") == 2
    assert samples.describe() == "1 camera cached (0.1 MB)" and len(files_in(home)) == 5
    assert samples.gather(np.arange(36))[CAMERA].equal(pixels)
    samples.close()
    os.close(held)
    cache("clear")
    assert files_in(home) == ["frames/lock"]


def test_nothing_else_is_ever_removed(tmp_path, cache):
    folder, kept = tmp_path / "mine", tmp_path / "kept"
    names = ["notes.txt", "holiday.frames", f"{A}.json", f"{A}.stream", f"{B}.frames/a", f"deep/{A}.frames"]
    for path in [*(folder / name for name in names), kept / "precious"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (folder / f"{C}.stream").symlink_to(kept)
    (folder / f"{C}.frames").symlink_to(kept / "precious")
    before = files_in(tmp_path)
    (folder / f"{B}.stream").mkdir()
    (folder / f"{B}.stream/link").symlink_to(kept)
    (folder / f"{B}.images.partial").write_text("a killed build")
    assert cache("clear", f"--dataset.cache_dir={folder}").startswith("Cleared 2 entries")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["clear", "features", "frame"], "'frame' is neither an ID"),
        (["clear", ""], "'' is neither an ID"),
        (["clear", "--dataset.cache_dir="], "is no folder"),
        (["clear", "--dataset.cache_dir=absent"], "is no folder"),
        (["claer"], "invalid choice"),
    ],
)
def test_a_mistake_clears_nothing(home, capsys, words, message):
    before = files_in(home)
    with pytest.raises(SystemExit, match="2"):
        main(["cache", *words])
    assert message in capsys.readouterr().err and files_in(home) == before
