"""The built-in task: the expert solves it, and nothing does without the camera or the instruction."""

import itertools

import numpy as np
import pytest

from paceline.config.evaluation import EnvConfig
from paceline.envs.demo import IMAGE, INSTRUCTIONS, Discs
from paceline.envs.interface import EpisodeStart


def success_rate(env, act, seeds=range(100)):
    simulator, successes = Discs(env), 0
    for seed in seeds:
        prompt = simulator.reset(EpisodeStart(seed))
        steps = range(simulator.spec.tasks[0].episode_length)
        successes += any(simulator.step(act(simulator, prompt)).success for _ in steps)
    return successes / len(seeds)


def follow_the_named_colour(simulator, prompt):
    image = simulator.observe([IMAGE])[IMAGE].astype(int)
    redness = (image[..., 0] - image[..., 2]) * (1 if prompt == INSTRUCTIONS[0] else -1)
    return (np.argwhere(redness > 80).mean(0)[::-1] + 0.5) / len(image)


@pytest.mark.parametrize("task", ["reach", "choose"])
def test_the_expert_always_succeeds(task):
    assert success_rate(EnvConfig("demo", task), lambda simulator, _: simulator.expert_action()) == 1


def test_no_fixed_place_succeeds_often():
    for place in itertools.product((0.2, 0.5, 0.8), repeat=2):
        assert success_rate(EnvConfig("demo"), lambda *_, place=place: np.array(place)) <= 0.1


def test_pixels_and_instruction_suffice_and_swapping_the_instructions_defeats_them():
    seeds = range(20)
    assert success_rate(EnvConfig("demo", "choose"), follow_the_named_colour, seeds) == 1
    swapped = EnvConfig("demo", "choose", kwargs={"swap_instructions": True})
    assert success_rate(swapped, follow_the_named_colour, seeds) == 0
    assert {Discs(EnvConfig("demo", "choose")).reset(EpisodeStart(seed)) for seed in seeds} == set(
        INSTRUCTIONS
    )
