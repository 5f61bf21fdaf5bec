"""Training takes its order from the dataset's own sampler."""

import numpy as np

import paceline
from paceline.data.map_style.dataset import MapStyleSamples
from tests.api.support import Net, Pairs, settings


class Backwards:
    def __init__(self, size):
        self._size = size

    def take(self, position, count):
        return ~np.arange(position, position + count) % self._size


def test_training_follows_the_sampler_that_the_samples_supply(tmp_path, monkeypatch):
    monkeypatch.setattr(MapStyleSamples, "sampler", lambda samples, seed: Backwards(len(samples)))
    data, model, seen = Pairs(noise=0), Net(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    paceline.train(settings(tmp_path, batch_size=8), policy=model, dataset=data)
    assert seen[-6:] == [data.x[Backwards(len(data)).take(8 * step, 8)].tolist() for step in range(6)]
