"""Video reaches the GPU as planes, and becomes RGB there without a wait."""

from unittest import mock

import pytest

from paceline.data.cache.colours import DeviceColours
from tests.null_gpu.support import EAGER, STEPS, faults, flags, observe

pytestmark = pytest.mark.null_gpu


def test_colours_are_converted_on_the_gpu(data, vlm, tmp_path):
    with mock.patch.object(
        DeviceColours, "_to_rgb", autospec=True, side_effect=DeviceColours._to_rgb
    ) as convert:
        seen = observe(flags("act", data, vlm, tmp_path, *EAGER))
    sent = [call.args[1] for call in convert.call_args_list]
    assert len(sent) >= STEPS and all(rows.is_cuda and rows.shape == (4, 40 * 40 * 3 // 2) for rows in sent)
    assert not faults(seen)
