"""Scoring's dealings with the other ranks, and with the simulator's names."""

import time
from functools import partial

import pytest

import paceline
from paceline.distributed.shared_work import ScoringAbandoned, on_all_ranks
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks
from tests.api.support import settings
from tests.data.synthetic import make_dataset


def _work(checks, check):
    for _ in range(checks):
        check()
        time.sleep(0.001)
    return checks


def _stop_one_rank():
    with join_world("cpu") as world:
        assert on_all_ranks(world, partial(_work, 50 * world.rank), lambda: False) == [0, 50]
        # The other rank's work is endless, whether the one that is asked to stop is busy or has finished.
        for checks in (10**9, 0):
            with pytest.raises(ScoringAbandoned):
                on_all_ranks(
                    world, partial(_work, 10**9 if world.is_main else checks), lambda: not world.is_main
                )
        assert world.gather(world.rank) == [0, 1]


@pytest.mark.slow
def test_a_stop_request_to_one_rank_ends_the_work_of_all():
    run_on_ranks(_stop_one_rank, 2)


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
