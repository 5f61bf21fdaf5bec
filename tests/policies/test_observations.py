"""What Diffusion says about too few observations, or too little of each frame, is advice that works."""

import pytest

from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, vector_type
from tests.policies.tiny import make_config, make_features

TOP, EFFORT = "observation.images.top", "observation.effort"


def observing(*keys, size=(40, 72)):
    camera = Feature(FeatureType.VISUAL, (3, *size))
    seen = {key: camera if key == TOP else Feature(vector_type(key), (4,)) for key in keys}
    return seen | {ACTION: make_features()[ACTION]}


@pytest.mark.parametrize("only", [ENV_STATE, TOP])
def test_one_observation_is_left_to_act(only):
    with pytest.raises(UserError, match="--policy.type=act") as refusal:
        make_config("diffusion", observing(only))
    assert "rename_map" not in str(refusal.value)
    assert list(make_config("act", observing(only)).input_features) == [only]


@pytest.mark.parametrize(("kept", "role"), [(TOP, STATE), (ENV_STATE, STATE), (STATE, ENV_STATE)])
def test_a_spare_vector_can_be_renamed(kept, role):
    with pytest.raises(UserError, match="--rename_map"):
        make_config("diffusion", observing(kept, EFFORT))
    assert set(make_config("diffusion", observing(kept, role)).input_features) == {kept, role}


def test_a_crop_that_hides_most_of_the_frame_is_warned_of(caplog):
    large = observing(STATE, TOP, size=(480, 640))
    make_config("diffusion", observing(STATE, TOP, size=(96, 96)), crop_shape=(84, 84))
    make_config("diffusion", large, resize_shape=(84, 84), crop_shape=None)
    assert not caplog.messages
    make_config("diffusion", large, crop_shape=(84, 84))
    (warning,) = caplog.messages
    assert "2.3% of each" in warning and "--policy.resize_shape" in warning
