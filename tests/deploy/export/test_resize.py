import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paceline import images
from paceline.deploy.export.resize import resize

sizes = st.tuples(st.integers(2, 150), st.integers(2, 150))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sizes, sizes)
@example((480, 640), (96, 128))
@example((720, 1280), (224, 224))
@example((48, 64), (48, 32))
def test_it_gives_the_bytes_that_training_saw(before, after):
    pixels = np.random.default_rng(0).integers(256, size=(*before, 3), dtype=np.uint8)
    pixels[: before[0] // 2, : before[1] // 2] = 255  # where rounding up would overflow
    assert np.array_equal(resize(torch.from_numpy(pixels)[None], after)[0], images.resize(pixels, after))
