"""Commands without --output_dir, all started in one second."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from paceline.cli.flags import parse_train
from paceline.errors import UserError
from paceline.launch.output_folder import output_folder
from paceline.training.run import train
from tests.training.support import flags, run, saved_steps, series, stop_the_clock

FIRST, SECOND = Path("outputs/train/2030-01-01/23-59-59_act"), Path("outputs/train/2030-01-02/00-00-00_act")


@pytest.fixture
def unnamed(vectors, tmp_path, monkeypatch):
    stop_the_clock(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return [flag for flag in flags(vectors, None, "--steps=2") if not flag.startswith("--output_dir")]


@pytest.mark.parametrize("change", ["--steps=2", "--steps=3", "--seed=5"])
def test_a_run_never_resumes_another(unnamed, change):
    assert run(unnamed) == FIRST
    losses = series(FIRST)
    assert run([*unnamed, change]) == SECOND
    assert (series(FIRST), saved_steps(FIRST)) == (losses, [2])
    assert len(series(SECOND)) == (3 if change == "--steps=3" else 2)


def test_a_dry_run_plans_a_new_run_and_leaves_nothing(unnamed, capsys):
    run(unnamed)
    before = set(Path().rglob("*"))
    run([*unnamed, "--dry_run=true", "--seed=5"])
    assert f"{SECOND}, a new run" in capsys.readouterr().out
    assert set(Path().rglob("*")) == before


def test_the_runs_of_a_sweep_get_a_folder_each(unnamed):
    config, count = parse_train(unnamed), 8
    together = threading.Barrier(count, timeout=60)

    def start(_):
        together.wait()
        with output_folder(config, "train") as folder:
            together.wait()  # as when all are still opening their data
            return folder

    with ThreadPoolExecutor(count) as sweep:
        assert len(set(sweep.map(start, range(count)))) == count


def test_a_name_that_is_taken_after_it_was_seen_free_is_passed_over(unnamed, monkeypatch):
    FIRST.mkdir(parents=True)
    monkeypatch.setattr("os.path.lexists", lambda path: False)
    with output_folder(parse_train(unnamed), "train") as folder:
        assert folder == SECOND


def test_only_the_first_rank_of_a_launcher_takes_a_name(unnamed, monkeypatch):
    variables = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with output_folder(parse_train(unnamed), "train"):
        assert not list(Path().iterdir())


@pytest.mark.parametrize("present", [[], [Path("outputs")]])
def test_a_refused_run_leaves_the_place_as_it_was(unnamed, present):
    for folder in present:
        folder.mkdir()
    with pytest.raises(UserError, match="99"):
        train(parse_train([*unnamed, "--dataset.episodes=[99]"]))
    assert list(Path().rglob("*")) == present


@pytest.mark.parametrize("obstruct", [Path.touch, lambda path: path.symlink_to("unmounted")])
def test_a_place_that_takes_no_folder_is_refused(unnamed, obstruct):
    obstruct(Path("outputs"))
    with pytest.raises(UserError, match=r"Can't write .* outputs/train/.* Choose another --output_dir"):
        run(unnamed)
