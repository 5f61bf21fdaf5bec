"""Scoring's dealings with the simulator's names."""

import pytest

import paceline
from tests.api.support import settings
from tests.data.synthetic import make_dataset


def test_rename_map_is_queried_only_for_names_that_nothing_has(tmp_path, capsys):
    root = make_dataset(
        tmp_path / "data", cameras=("observation.images.top",), size=(8, 12), state_dim=2, action_dim=2
    )
    config = settings(
        tmp_path / "run",
        dry_run=True,
        policy=paceline.ACTConfig(pretrained_backbone_weights=None, dim_model=16, dim_feedforward=16),
        dataset=paceline.DatasetConfig(root=str(root)),
        env=paceline.EnvConfig(type="gym", task="tests.envs.toy_envs:Drift-v0"),
        rename_map={"observation.images.wrist": "observation.images.top", "typo": "observation.x"},
    )
    config.eval.use_async_envs = False
    with pytest.raises(paceline.UserError, match="--rename_map names typo, which"):
        paceline.train(config)
    config.rename_map["typo"] = "observation.state"  # as a robot may call it
    paceline.train(config)
    said = capsys.readouterr().err
    assert "--rename_map names typo, which" in said and "--ema" not in said
