import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.rng import Draw, draw

SPECS = {"noise": Draw("normal", (3, 5)), "time": Draw("integer", high=7), "crop": Draw("uniform", (2,))}


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    first=st.integers(0, 30), count=st.integers(1, 10), seed=st.integers(0, 2**70), step=st.integers(0, 10**9)
)
def test_a_slice_is_that_of_the_whole_batch(first, count, seed, step):
    whole = draw(SPECS, seed=seed, step=step, first=0, count=40)
    for name, part in draw(SPECS, seed=seed, step=step, first=first, count=count).items():
        assert torch.equal(part, whole[name][first : first + count])


def test_seed_step_name_and_position_give_unrelated_numbers():
    def sample(name="a", seed=0, step=0, first=0):
        return draw({name: Draw("normal", (4000,))}, seed=seed, step=step, first=first, count=1)[name][0]

    streams = [
        sample(),
        sample(name="b"),
        sample(seed=1),
        sample(seed=2**32),
        sample(step=1),
        sample(first=1),
    ]
    assert np.abs(np.corrcoef(torch.stack(streams)) - np.eye(6)).max() < 0.06


def test_distributions():
    values = draw(SPECS, seed=0, step=0, first=0, count=20_000)
    noise = values["noise"].flatten()
    assert [noise.mean(), noise.std(), noise.pow(4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.02)
    assert (values["time"].bincount() / 20_000).tolist() == pytest.approx([1 / 7] * 7, abs=0.01)
    assert values["crop"].flatten().quantile(torch.tensor([0, 0.3, 1])).tolist() == pytest.approx(
        [0, 0.3, 1], abs=0.01
    )
