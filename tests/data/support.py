"""Ways to age, bend and break a clean dataset, and to compare what comes out."""

import itertools
import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.lerobot.writer import Encoding
from paceline.data.statistics import MOMENTS, vector_stats
from paceline.errors import UserError
from paceline.features import STATE, Windows
from tests.data.synthetic import CAMERA, all_stats, make_dataset, make_episodes, write_video

SHARED = Path(__file__).parents[3] / "shared" / "data"
V3_EPISODES = "meta/episodes/*/*.parquet"
FPS = 10
TASKS = ("stack", "pour")
EPISODES = make_episodes(tasks=TASKS)


def lossless(**options):
    """Video that gives back the very pixels that went in, so that twins can be compared exactly."""
    return Encoding("libx264rgb", "rgb24", {"qp": "0", "g": "2", "preset": "ultrafast"} | options)


def make_v3(root, **options):
    return make_dataset(root, **{"tasks": TASKS, "encoding": lossless()} | options)


def make_v2(root, version="v2.1"):
    """The same episodes as `make_v3`, with a file for each."""
    source = make_v3(root.with_name(f"{root.name} source"), episodes_per_file=1)
    for number in range(len(EPISODES)):
        for old, new in (
            (f"data/chunk-000/file-{number:03d}.parquet", table_file(root, number)),
            (f"videos/{CAMERA}/chunk-000/file-{number:03d}.mp4", video_file(root, number)),
        ):
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source / old, new)
    meta = root / "meta"
    meta.mkdir()
    shutil.move(source / "meta/info.json", meta)
    with edit_json(meta / "info.json") as info:
        info["codebase_version"] = version
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    listed = [
        {"episode_index": n, "tasks": [e["task"]], "length": len(e[STATE])} for n, e in enumerate(EPISODES)
    ]
    write_lines(meta / "episodes.jsonl", listed)
    write_lines(meta / "tasks.jsonl", [{"task_index": n, "task": task} for n, task in enumerate(TASKS)])
    if version == "v2.0":
        shutil.move(source / "meta/stats.json", meta)
    else:
        stats = [{key: _moments(episode[key]) for key in (STATE, "action")} for episode in EPISODES]
        write_lines(
            meta / "episodes_stats.jsonl", [{"episode_index": n, "stats": s} for n, s in enumerate(stats)]
        )
    shutil.rmtree(source)
    return root


def _moments(rows):
    return {name: vector_stats(rows)[name].tolist() for name in MOMENTS} | {"count": [len(rows)]}


def table_file(v2_root, episode):
    return v2_root / f"data/chunk-000/episode_{episode:06d}.parquet"


def video_file(v2_root, episode):
    return v2_root / f"videos/chunk-000/{CAMERA}/episode_{episode:06d}.mp4"


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def edit_lines(path, change):
    write_lines(path, [change(json.loads(line)) for line in path.read_text().splitlines()])


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def edit_info(root):
    return edit_json(root / "meta/info.json")


def edit_tables(root, change, pattern="data/*/*.parquet"):
    for path in root.glob(pattern):
        pq.write_table(change(pq.ParquetFile(path).read()), path)


def set_column(root, name, values_of, pattern="data/*/*.parquet"):
    """Add or replace a column in each table, with `values_of(table)`."""

    def change(table):
        values = values_of(table)
        kept = table.select([column for column in table.column_names if column != name])
        return kept.append_column(name, values if isinstance(values, pa.ChunkedArray) else pa.array(values))

    edit_tables(root, change, pattern)


def set_cell(root, name, episode, frame, value):
    def values_of(table):
        rows = table.to_pylist()
        return [
            value if (r["episode_index"], r["frame_index"]) == (episode, frame) else r[name] for r in rows
        ]

    set_column(root, name, values_of)


def rewrite_videos(v2_root, frames_of=lambda frames: frames, fps=FPS, encoding=None):
    for number, episode in enumerate(EPISODES):
        write_video(video_file(v2_root, number), frames_of(episode[CAMERA]), fps, encoding or lossless())


def load(root, rename_map=None, tolerance_s=1e-4, **flags):
    config = DatasetConfig(root=root and str(root), **{"cache_gb": 0} | flags)
    return open_dataset(config, rename_map=rename_map or {}, tolerance_s=tolerance_s)


def all_samples(dataset):
    samples = dataset.samples(Windows(dict.fromkeys(dataset.features, (-1, 0, 2))))
    samples.prepare()
    batch = samples.gather(np.arange(len(samples)))
    samples.close()
    return batch


def assert_batches_equal(got, wanted, ignore=()):
    assert got.keys() == wanted.keys()
    for key in got.keys() - set(ignore):
        assert got[key] == wanted[key] if key == "task" else torch.equal(got[key], wanted[key]), key


def assert_twins(dataset, twin, ignore=()):
    assert dataset.features == twin.features
    assert_batches_equal(all_samples(dataset), all_samples(twin), ignore)
    for key in (STATE, "action"):
        assert all_stats(dataset)[key].keys() == all_stats(twin)[key].keys()
        for name, values in all_stats(twin)[key].items():
            np.testing.assert_allclose(
                all_stats(dataset)[key][name], values, atol=1e-5, err_msg=f"{key} {name}"
            )


def refusal(root, **flags):
    """The message with which a dataset is refused before any sample is loaded."""
    with pytest.raises(UserError) as raised:
        dataset = load(root, **flags)
        dataset.samples(Windows(dict.fromkeys(dataset.features)))
    return str(raised.value)


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {SHARED / name}")
    return SHARED / name


def pasted(message):
    """The flag at the end of a message's first line, as a shell and the parser would take it."""
    line = message.splitlines()[0]
    (word,) = shlex.split(line[line.rindex(" --") :])
    name, _, value = word.partition("=")
    return {name.removeprefix("--").removeprefix("dataset."): json.loads(value)}


def b_frames(g="10", more=""):
    return Encoding(options={"g": g, "bf": "3", "x264-params": f"b-adapt=0:scenecut=0{more}"})


def decode_plainly(path, count=None):
    with av.open(str(path)) as container:
        return np.stack(
            [f.to_ndarray(format="rgb24") for f in itertools.islice(container.decode(video=0), count)]
        )


def remux(path, container="mp4", audio=False, **options):
    """Copy a video's packets into another kind of file, under the same name."""
    original = path.rename(path.with_name("original"))
    with av.open(str(original)) as old, av.open(str(path), "w", container, options) as new:
        sound = new.add_stream("aac", 8000, layout="mono") if audio else None
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for number, packet in enumerate(p for p in old.demux() if p.size):
            packet.stream = stream
            new.mux(packet)
            if sound:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
                silence.sample_rate, silence.pts = 8000, 800 * number
                new.mux(sound.encode(silence))
    original.unlink()


def scribble(video):
    """Overwrite frames in the middle, and leave the file's length and index as they are."""
    content = bytearray(video.read_bytes())
    content[len(content) // 2 : len(content) * 3 // 4] = b"\xff" * (len(content) * 3 // 4 - len(content) // 2)
    video.write_bytes(content)


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
DAMAGES = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "truncated, or isn't": lambda path: path.write_text("<html>Not found</html>"),
    "a Git LFS pointer": lambda path: path.write_text(LFS_POINTER),
}


def rows_of(episodes, key):
    return np.concatenate([episode[key] for episode in episodes])


def assert_describes(stats, rows, names=("mean", "std", "min", "max", "q01", "q90")):
    rows = rows.astype(np.float64)
    for name in names:
        wanted = (
            np.quantile(rows, int(name[1:]) / 100, axis=0) if name[0] == "q" else getattr(rows, name)(axis=0)
        )
        np.testing.assert_allclose(stats[name].ravel(), wanted, atol=1e-5, err_msg=name)
