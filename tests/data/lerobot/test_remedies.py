"""A printed remedy, once followed, gives the clean dataset's samples and loses no sound episode."""

import json
import math
import re
import shutil

import pytest

from paceline.config.dataset import DatasetConfig, MixedSourceConfig
from paceline.data.lerobot import source
from paceline.data.lerobot.check import check_dataset
from paceline.features import ENV_STATE, STATE
from tests.data.support import (
    DAMAGES,
    EPISODES,
    V3_EPISODES,
    assert_twins,
    edit_info,
    edit_tables,
    load,
    make_v3,
    pasted,
    refusal,
    set_cell,
    set_column,
    table_file,
)

EFFORT = "observation.effort"


def with_effort(root):
    set_column(root, EFFORT, lambda table: [[0.5, 1.5]] * len(table))
    with edit_info(root) as info:
        info["features"][EFFORT] = {"dtype": "float32", "shape": [2]}


def check(root, **flags):
    return check_dataset(DatasetConfig(root=root and str(root), **flags))


FIRST = "data/*/file-000.parquet"
SPOILS = {
    "a lost file": (lambda root: next(root.glob("data/*/file-001.parquet")).unlink(), [2]),
    "a cut file": (lambda root: DAMAGES["truncated"](next(root.glob(FIRST))), [0, 1]),
    "no rows": (lambda root: edit_tables(root, lambda table: table[12:], FIRST), [0]),
    "lost rows": (lambda root: edit_tables(root, lambda table: table[3:], FIRST), [0]),
    "a lost column": (lambda root: edit_tables(root, lambda t: t.drop_columns([STATE]), FIRST), [0, 1]),
    "a short row": (lambda root: set_cell(root, STATE, 0, 4, [1.0]), [0]),
    "a NaN": (lambda root: set_cell(root, STATE, 1, 0, [math.nan] * 4), [1]),
    "two entries": (
        lambda root: (
            edit_tables(root, lambda table: table.take([0, 1, 2, 0]), V3_EPISODES),
            set_column(root, "length", lambda _: [12, 9, 15, 5], V3_EPISODES),
        ),
        [0],
    ),
}


@pytest.mark.parametrize("fault", SPOILS)
def test_leaving_out_the_faulty_episodes(v3, originals, fault):
    spoil, faulty = SPOILS[fault]
    spoil(v3)
    (flag,) = check(v3).exclude_flags
    assert pasted(refusal(v3)) == pasted(f" {flag}") == {"exclude_episodes": faulty}
    assert_twins(load(v3, exclude_episodes=faulty), load(originals / "v3", exclude_episodes=faulty))
    assert check(v3, exclude_episodes=faulty).trainable


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", [FIRST, "videos/*/*/file-001.mp4"])
def test_restoring_the_file_that_is_named(v3, originals, clean, pattern, damage):
    DAMAGES[damage](next(v3.glob(pattern)))
    name = re.match(rf"{re.escape(str(v3))}/(\S+) .*(Restore it|git lfs pull)", refusal(v3))[1]
    shutil.copyfile(originals / "v3" / name, v3 / name)
    assert_twins(load(v3), clean)


@pytest.mark.parametrize("cell", [[math.nan] * 4, [1.0], None])
def test_mending_the_row_that_is_named(v3, clean, cell):
    set_cell(v3, STATE, 2, 5, cell)
    episode, frame = map(int, re.search(r"episode (\d+), frame (\d+).*Mend the row", refusal(v3)).groups())
    set_cell(v3, STATE, episode, frame, EPISODES[episode][STATE][frame].tolist())
    assert_twins(load(v3), clean)


@pytest.mark.parametrize("name", ["meta/episodes.jsonl", "meta/tasks.jsonl"])
def test_mending_the_line_that_is_named(v2, clean, name):
    sound = ["", *(v2 / name).read_text().splitlines()]
    lines = [*sound[:2], sound[2][:-3], *sound[3:]]
    (v2 / name).write_text("\n".join(lines))
    place = int(re.search(rf"{name} .* line (\d+).*Mend that line", refusal(v2))[1]) - 1
    lines[place] = sound[place]
    (v2 / name).write_text("\n".join(lines))
    assert_twins(load(v2), clean)


@pytest.mark.parametrize("removed", [0, 3])
def test_removing_either_of_two_entries(v3, clean, removed):
    """The message can't say which is stale, so the rows must decide whichever is left."""
    SPOILS["two entries"][0](v3)
    assert re.search("episode 0 twice.*Remove the stale entry", refusal(v3))
    edit_tables(v3, lambda table: table.take([row for row in range(4) if row != removed]), V3_EPISODES)
    assert_twins(load(v3), clean)


@pytest.mark.parametrize("cell", [[math.nan, 0.0], [1.0], None])
def test_a_fault_in_a_side_feature_costs_no_episode(v3, clean, cell):
    with_effort(v3)
    set_cell(v3, EFFORT, 1, 2, cell)
    report = check(v3)
    assert not report.exclude_flags
    assert_twins(load(v3, **pasted(report.findings[0]["remedy"])), clean)


def test_no_remedy_leaves_nothing_to_train_on(v2):
    table_file(v2, 1).unlink()
    assert "--dataset" not in refusal(v2, episodes=[1]) and not check(v2, episodes=[1]).exclude_flags
    with edit_info(v2) as info:
        info["features"]["actions"] = info["features"].pop("action")
    assert "drop_features" not in refusal(v2, episodes=[0], rename_map={"actions": "action"})


def test_remedies_for_one_of_several_datasets(v2, v3, originals):
    with_effort(v2)
    with_effort(v3)
    set_column(v3, "observation.force", lambda table: ["text"] * len(table))
    with edit_info(v3) as info:
        info["features"]["observation.force"] = info["features"].pop(EFFORT)
    sources = [
        MixedSourceConfig(root=str(v2)),
        MixedSourceConfig(root=str(v3), rename_map={"observation.force": EFFORT}),
    ]
    flags = pasted(refusal(None, sources=sources))
    table_file(v2, 1).unlink()
    field, name = re.search(
        r"with (\S+) in the entry of (\S+)", refusal(None, sources=sources, **flags)
    ).groups()
    sources[0] = MixedSourceConfig(root=name, **json.loads(f"{{{field}}}"))
    twins = [MixedSourceConfig(root=str(originals / "v3"), exclude_episodes=left) for left in ([1], None)]
    assert_twins(load(None, sources=sources, **flags), load(None, sources=twins))


def test_correcting_the_declared_shape(v3, clean):
    with edit_info(v3) as info:
        info["features"]["action"]["shape"] = [7]
    shape = re.search(r"has the shape (\[.*?\]).*Correct info.json\.$", refusal(v3))[1]
    with edit_info(v3) as info:
        info["features"]["action"]["shape"] = json.loads(shape)
    assert_twins(load(v3), clean)


def test_the_folder_that_was_meant(v3, clean):
    for wrong in (v3.parent, v3 / "meta"):
        assert_twins(load(re.search(r"Did you mean (.*)\?", refusal(wrong))[1]), clean)


def test_the_jobs_memory_is_the_limit_and_fewer_episodes_fit(v3, originals, monkeypatch):
    monkeypatch.setattr(source, "usable_memory", lambda: 4000)
    assert "Choose fewer with --dataset.episodes" in refusal(v3)
    assert_twins(load(v3, episodes=[0, 1]), load(originals / "v3", episodes=[0, 1]))


def test_check_says_what_the_built_in_policies_lack(tmp_path):
    root = make_v3(tmp_path / "data", cameras=())
    (warning,) = check(root).findings
    assert ENV_STATE in load(root, **pasted(warning["message"])).features
    assert not check(root, drop_features=[STATE]).trainable
