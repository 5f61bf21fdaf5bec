"""Work that the ranks share, such as scoring."""

import time
from functools import partial

import pytest

from paceline.distributed.shared_work import ScoringAbandoned, on_all_ranks
from paceline.distributed.world import join_world
from paceline.launch.supervisor import run_on_ranks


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
