"""The paired test, against SciPy's, and through `paceline eval --compare`."""

import json

import numpy as np
import pytest
from scipy import stats

from paceline import EvalRunConfig, UserError, evaluate, load_config
from paceline.cli.flags import parse_eval
from paceline.config.evaluation import EvalConfig
from paceline.eval.comparison import Scores, compare, comparison_lines, holm, paired_p_value, short_names
from tests.eval.support import DRIFT, DRIFT_NAMES, make_predictor, save


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (6, 0), (5, 5), (3, 12), (1100, 1000)])
def test_on_successes_it_is_mcnemars_exact_test(wins, losses):
    expected = stats.binomtest(wins, wins + losses).pvalue
    assert paired_p_value([100] * wins + [0] * 7 + [-100] * losses) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "tolerance"), [(9, 1e-12), (17, 0.005)])
def test_on_other_scores_it_is_the_permutation_test(count, tolerance):
    differences = np.random.default_rng(count).normal(0.3, 1, count)
    expected = stats.permutation_test([differences], np.mean, permutation_type="samples", n_resamples=np.inf)
    assert 0.01 < expected.pvalue < 0.9
    assert paired_p_value(differences) == pytest.approx(expected.pvalue, abs=tolerance)


def test_holms_correction():
    assert holm([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert holm([0.9, 0.6]) == [1, 1]


def test_a_difference_that_holds_for_one_pair_may_be_chance_among_many():
    worse, better = (Scores("pc_success", [100.0] * wins + [0.0] * (50 - wins)) for wins in (20, 26))
    named = [{"name": name} for name in "abc"]
    alone, among_three = compare(named[:2], [worse, better]), compare(named, [worse, better, worse])
    assert comparison_lines(alone)[-1] == (
        "  b against a: +12, better in 6 episodes and worse in 0, p = 0.031: b is better beyond chance"
    )
    assert [pair["p_adjusted"] for pair in among_three["pairs"]] == pytest.approx([3 / 32, 1, 3 / 32])
    assert not any(pair["significant"] for pair in among_three["pairs"])
    errors = [each._replace(lower_is_better=True) for each in (worse, better)]
    assert compare(named[:2], errors)["pairs"][0]["better"] == "a"


@pytest.mark.parametrize("lower_is_better", [False, True])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_score_that_isnt_finite_loses_its_episode_and_no_more(broken, lower_is_better):
    def verdict(first):
        scores = [Scores("error", values, lower_is_better) for values in (first, [0.5] * 8)]
        (pair,) = compare([{"name": "a"}, {"name": "b"}], scores)["pairs"]
        return pair["better"], pair["p_value"]

    assert verdict([broken] * 8) == ("b", 2 / 2**8)
    assert verdict([broken] + [0.5] * 7) == ("b", 1)


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["out/a/checkpoints/last", "out/b/checkpoints/last/"], ["a", "b"]),
        (["run", "run/checkpoints/000100"], ["run", "checkpoints/000100"]),
        (["a/b", "b/a/b"], ["a/b", "b/a/b"]),
    ],
)
def test_names_tell_checkpoints_apart(paths, names):
    assert short_names(paths) == names


def test_each_checkpoint_plays_the_same_episodes_as_alone_and_takes_the_flags(tmp_path):
    a, b = (save(make_predictor("act", seed=n), tmp_path / "ab"[n], DRIFT_NAMES) for n in range(2))
    flags = [
        "--env.type=gym",
        f"--env.task={DRIFT.task}",
        "--env.episode_length=11",
        "--policy.n_action_steps=1",
    ]
    flags += ["--eval.n_episodes=3", "--eval.use_async_envs=false", f"--output_dir={tmp_path / 'out'}"]
    comparison = evaluate(parse_eval([f"--policy.path={a}", f"--compare=[{b}]", *flags]))
    assert [each["folder"] for each in comparison["checkpoints"]] == ["0_a", "1_b"]
    first, second = (
        json.loads((tmp_path / "out" / name / "eval_info.json").read_text())["per_task"]
        for name in ("0_a", "1_b")
    )
    assert first != second == evaluate(parse_eval([f"--policy.path={b}", *flags]))["per_task"]

    settings = EvalConfig(n_episodes=3, use_async_envs=False)
    config = EvalRunConfig(
        load_config(a), DRIFT, settings, output_dir=str(tmp_path / "api"), compare=[str(b)]
    )
    assert [each["name"] for each in evaluate(config)["checkpoints"]] == ["a", "b"]
    with pytest.raises(UserError, match="Name each checkpoint once"):
        evaluate(parse_eval([f"--policy.path={a}", f"--compare=[{a}/]", *flags]))
