"""Whatever `check` passes trains, and a run keeps the statistics that it saved."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import torch

from paceline.compat.pretrained import read_pretrained
from paceline.config.dataset import DatasetConfig
from paceline.data.lerobot import stored_stats
from paceline.data.lerobot.check import check_dataset
from paceline.features import ACTION, ENV_STATE, STATE
from paceline.inference.loading import choose_weights, load_predictor
from tests.data.support import EPISODES, FPS, V3_EPISODES, all_samples, edit_info, load, rows_of, set_column
from tests.data.synthetic import CAMERA, all_stats, make_episodes, write_dataset
from tests.policies.vla import runs as vla_runs
from tests.policies.vla.tiny import CAMERAS, TASKS, VLAS, write_vlm
from tests.training.support import flags, narrow_resnet, run, series

SHAPES = [(), (1,), (1, 1), (3,), (1, 3), (3, 1), (2, 2), (2, 1, 2), (2, 2, 2)]
ODD_VALUES = [
    None,
    math.nan,
    math.inf,
    -1,
    0,
    2.5,
    10**30,
    True,
    "",
    "x",
    "3",
    [],
    [None],
    [[1], 2],
    {},
    {"a": None},
]


def is_trainable(root):
    return check_dataset(DatasetConfig(root=str(root))).trainable


def shaped_dataset(root, seed, flat=False, cameras=(CAMERA,)):
    rng = np.random.default_rng(seed)
    episodes = make_episodes(lengths=(10, 11), cameras=cameras, size=(24, 40), tasks=TASKS)
    for key in (STATE, ENV_STATE, ACTION, "observation.other"):
        shape, dtype = SHAPES[rng.integers(len(SHAPES))], rng.choice(["float32", "float64", "int16", "bool"])
        for episode in episodes:
            values = rng.integers(0, 3, (len(episode[cameras[0]]), *shape)).astype(dtype)
            episode[key] = values.reshape(len(values), -1) if flat else values
    return write_dataset(root, episodes, fps=FPS, storage="png")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
@pytest.mark.parametrize(
    "kind", ["act", "diffusion", *(pytest.param(v, marks=pytest.mark.slow) for v in VLAS)]
)
def test_any_shape_trains_as_its_numbers_in_a_row_do(tmp_path, kind, seed):
    seed = [seed, *kind.encode()]
    if kind in VLAS:
        base = vla_runs.write_base(tmp_path / "base", kind, write_vlm(tmp_path / "vlm"))
    for name in ("shaped", "flat"):
        root = shaped_dataset(tmp_path / name, seed, name == "flat", tuple(CAMERAS))
        assert is_trainable(root)
        folder = tmp_path / f"{name} run"
        run(
            vla_runs.flags(root, base, folder, "--steps=2", "--dataset.new_robot=true")
            if kind in VLAS
            else flags(root, folder, "--steps=2", "--batch_size=2", kind=kind)
        )
    losses = series(tmp_path / "shaped run")
    assert np.isfinite(losses).all() and losses == series(tmp_path / "flat run")


def spoil_a_value(tree, rng):
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.8:
        spoil_a_value(tree[key], rng)
    elif rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = rng.choice(ODD_VALUES)


def spoil_metadata(root, rng):
    path = rng.choice([root / "meta/info.json", *sorted(root.glob("meta/*.json*")), *root.glob(V3_EPISODES)])
    if path.suffix == ".parquet":
        times = [f"videos/{CAMERA}/{name}" for name in ("file_index", "from_timestamp", "to_timestamp")]
        name = rng.choice(["episode_index", "length", "tasks", "data/file_index", "data/chunk_index", *times])
        odd, row = rng.choice([None, math.nan, math.inf, -1.0, 1e30, 0.0, 1.0]), rng.randrange(3)

        def values_of(table):
            values = [0.5 if name == "tasks" else float(value) for value in table[name].to_pylist()]
            return [odd if n == row else value for n, value in enumerate(values)]

        set_column(root, name, values_of, V3_EPISODES)
        return
    lines = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
    records = [json.loads(line) for line in lines]
    record = rng.choice(records)
    spoil_a_value(record["features"] if "features" in record and rng.random() < 0.6 else record, rng)
    path.write_text("\n".join(map(json.dumps, records)))


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.slow)])
def test_any_value_in_the_metadata_is_refused_or_read_rightly(originals, tmp_path, clean, seeds):
    wanted, read = all_samples(clean), 0
    for seed in seeds:
        rng = random.Random(seed)
        root = shutil.copytree(originals / rng.choice(["v2", "v3"]), tmp_path / str(seed))
        spoil_metadata(root, rng)
        if is_trainable(root):
            dataset, read = load(root, use_imagenet_stats=False), read + 1
            got = all_samples(dataset)
            for key, stats in all_stats(dataset).items():
                assert np.array_equal(got[key], wanted[key]), (seed, key)
                assert all(np.isfinite(values).all() for values in stats.values()), (seed, key)
            assert all(task in ("stack", "pour", "x", "3") for task in got["task"]), seed
        shutil.rmtree(root)
    assert read > len(seeds) / 2


def test_a_matrix_is_read_whichever_side_has_its_axes(v3, clean):
    with edit_info(v3) as info:
        info["features"][STATE]["shape"] = [2, 2]
    assert np.array_equal(all_samples(load(v3))[STATE], all_samples(clean)[STATE])


def test_a_resume_a_loaded_policy_and_a_fine_tune_keep_the_saved_statistics(png, tmp_path, monkeypatch):
    def saved(folder):
        return read_pretrained(tmp_path / folder / "checkpoints/last/pretrained_model").stats[ACTION]["q99"]

    mapping = (
        '--policy.normalization_mapping={"ACTION": "QUANTILES", "STATE": "MIN_MAX", "VISUAL": "IDENTITY"}'
    )
    with monkeypatch.context() as patch:  # as a release did that took the stored quantiles
        exact = stored_stats.vector_stats
        patch.setattr(stored_stats, "vector_stats", lambda rows: exact(rows) | {"q99": exact(rows)["q90"]})
        run(flags(png, tmp_path / "run", mapping, "--steps=1"))
    old, right = np.quantile(rows_of(EPISODES, ACTION), [0.9, 0.99], axis=0)

    run(flags(png, tmp_path / "run", mapping, "--steps=2"))
    np.testing.assert_allclose(saved("run"), old, rtol=1e-6)
    weights = choose_weights(str(tmp_path / "run"))
    with narrow_resnet():
        processor = load_predictor(weights, weights.config, torch.device("cpu")).processor  # as `eval` does
    np.testing.assert_allclose(processor.stats[ACTION]["q99"], old, rtol=1e-6)
    for origin, wanted in (("checkpoint", old), ("dataset", right)):
        run(
            vla_runs.flags(
                png, tmp_path / "run", tmp_path / origin, "--steps=1", f"--finetune.stats={origin}"
            )
        )
        np.testing.assert_allclose(saved(origin), wanted, rtol=1e-6)
