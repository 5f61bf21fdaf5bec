"""`paceline record`."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from paceline.cli.main import main
from paceline.cli.record import RECORDING_SEED
from paceline.config.evaluation import EnvConfig
from paceline.envs.demo import Discs
from paceline.envs.interface import EpisodeStart
from paceline.features import ACTION, STATE


def record(root, *flags):
    """Each episode's states and actions."""
    main(["record", "--env.type=demo", f"--dataset.root={root}", "--dataset.num_episodes=3", *flags])
    rows = pq.read_table(next(root.glob("data/*/*.parquet"))).to_pydict()
    numbers = np.array(rows["episode_index"])
    return [[np.array(rows[key])[numbers == n] for key in (STATE, ACTION)] for n in np.unique(numbers)]


def start_of(seed):
    simulator = Discs(EnvConfig("demo"))
    simulator.reset(EpisodeStart(seed))
    return simulator.observe([STATE])[STATE]


def test_seeds_lie_apart_from_evaluations_and_failures_are_replaced(tmp_path):
    episodes = record(tmp_path / "all", "--dataset.num_episodes=12")
    starts = [start_of(RECORDING_SEED + number) for number in range(12)]
    np.testing.assert_allclose([states[0] for states, _ in episodes], starts, rtol=1e-6)
    limit = sorted(len(actions) for _, actions in episodes)[2]
    quick = [episode for episode in episodes if len(episode[1]) <= limit][:3]
    assert any(len(actions) > limit for _, actions in episodes[:3])
    np.testing.assert_equal(record(tmp_path / "quick", f"--env.episode_length={limit}"), quick)
    np.testing.assert_allclose(record(tmp_path / "seeded", "--seed=7")[0][0][0], start_of(7), rtol=1e-6)


def test_noise_moves_the_robot_and_leaves_the_experts_actions_clean(tmp_path):
    calm, noisy = (record(tmp_path / level, f"--noise={level}")[0] for level in ("0", "0.02"))
    assert not np.allclose(calm[0][1], noisy[0][1])
    # The expert halves the distance to the goal.
    goals = np.concatenate([2 * actions - states for states, actions in (calm, noisy)])
    np.testing.assert_allclose(goals - goals[0], 0, atol=1e-6)


@pytest.mark.slow
def test_any_number_of_workers_records_the_same(tmp_path):
    flags = ["--env.type=metaworld", "--env.task=reach-v3", "--env.obs_type=environment_state_agent_pos"]
    one, two = (record(tmp_path / count, *flags, "--noise=0.1", f"--num_workers={count}") for count in "12")
    np.testing.assert_equal(one, two)
    assert max(np.abs(actions).max() for _, actions in one) == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--env.type=pusht", "has no scripted expert"),
        ("--env.episode_length=1", "failed 30 times in a row"),
        ("--env.obs_type=pixels", "doesn't take --env.obs_type"),
        ("--dataset.root={}", "isn't empty"),
        ("--dataset.root={}/notes/data", "Can't write to"),
    ],
)
def test_a_mistake_exits_2_and_leaves_nothing(tmp_path, capsys, flag, message):
    (tmp_path / "notes").touch()
    with pytest.raises(SystemExit) as exit_:
        record(tmp_path / "data", flag.format(tmp_path))
    assert exit_.value.code == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
