"""Samples with their cache open."""

from paceline.features import FeatureType, Windows
from tests.data.support import load


def opened(root, folder, cache_gb=1, as_planes=False, **flags):
    dataset = load(root, cache_dir=str(folder), cache_gb=cache_gb, **flags)
    cameras = [key for key, feature in dataset.features.items() if feature.type is FeatureType.VISUAL]
    samples = dataset.samples(Windows(dict.fromkeys(cameras)))
    samples.with_planes(cameras if as_planes else ()).prepare()
    return samples


def prepared(root, folder, cache_gb=1, **flags):
    """And filled."""
    samples = opened(root, folder, cache_gb, **flags)
    for frames in samples._frames.values():
        frames.packing.filling.wait()
    list(samples.fill(0, 1))
    return samples
