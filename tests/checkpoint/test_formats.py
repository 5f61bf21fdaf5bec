"""Runs that earlier releases wrote, which every later one must open. Never regenerate a fixture: add one."""

import json
import shutil

import pytest

from tests.training.support import ROOT, run, series, weights

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format_*"))


def test_the_current_format_has_a_fixture():
    from paceline.checkpoint.state import FORMAT_VERSION

    assert [path.name for path in FIXTURES] == [f"format_{n}" for n in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_it_resumes_as_it_did_then(fixture, tmp_path):
    expected = json.loads((fixture / "expected.json").read_text())
    folder = shutil.copytree(fixture / "run", tmp_path / "run", symlinks=True)
    config = folder / "checkpoints/last/pretrained_model/train_config.json"
    run(["--resume=true", f"--config_path={config}", f"--dataset.root={fixture / 'data'}", "--steps=8"])
    assert "Resuming from step 3," in (folder / "logs/rank0.log").read_text()
    assert series(folder) == pytest.approx(expected["losses"], rel=1e-4)
    average = weights(folder, part="pretrained_model_ema")["model.action_head.bias"]
    assert average.tolist() == pytest.approx(expected["averaged_bias"], abs=1e-5)


def test_stored_scores_still_count(tmp_path):
    fixture = ROOT / "tests/fixtures/format_2"
    folder = shutil.copytree(fixture / "run", tmp_path / "run", symlinks=True)
    run([f"--config_path={folder}", f"--dataset.root={fixture / 'data'}", "--steps=4"])
    stored, now = (json.loads((each / "scores.json").read_text()) for each in (fixture / "run", folder))
    assert now | {"rows": now["rows"][:1]} == stored
