"""What a policy says about too few observations, or too little of each frame, is advice that works."""

import pytest

from paceline.errors import UserError
from paceline.features import ACTION, ENV_STATE, STATE, Feature, FeatureType, vector_type
from paceline.policies.features import bind_features
from paceline.policies.smolvla.config import SmolVLAConfig
from tests.policies.tiny import make_config, make_features

TOP, EFFORT = "observation.images.top", "observation.effort"


def observing(*keys, size=(40, 72)):
    camera = Feature(FeatureType.VISUAL, (3, *size))
    seen = {key: camera if key == TOP else Feature(vector_type(key), (4,)) for key in keys}
    return seen | {ACTION: make_features()[ACTION]}


@pytest.mark.parametrize("only", [ENV_STATE, TOP])
def test_one_observation_is_left_to_act(only):
    with pytest.raises(UserError, match="type=act") as refusal:
        make_config("diffusion", observing(only))
    assert "rename_map" not in str(refusal.value)
    assert list(make_config("act", observing(only)).input_features) == [only]


@pytest.mark.parametrize(("kept", "role"), [(TOP, STATE), (ENV_STATE, STATE), (STATE, ENV_STATE)])
def test_a_spare_vector_can_be_renamed(kept, role):
    with pytest.raises(UserError, match="--rename_map"):
        make_config("diffusion", observing(kept, EFFORT))
    assert set(make_config("diffusion", observing(kept, role)).input_features) == {kept, role}


@pytest.mark.parametrize(("keys", "helps"), [([TOP], False), ([STATE, EFFORT], False), ([TOP, EFFORT], True)])
def test_no_rename_gives_a_vla_a_camera_or_a_second_observation(keys, helps):
    with pytest.raises(UserError, match="needs a camera") as refusal:
        bind_features(SmolVLAConfig(), observing(*keys))
    assert ("--rename_map" in str(refusal.value)) == helps


def test_a_crop_that_hides_most_of_the_frame_is_warned_of(caplog):
    large = observing(STATE, TOP, size=(480, 640))
    make_config("diffusion", observing(STATE, TOP, size=(96, 96)), crop_shape=(84, 84))
    make_config("diffusion", large, resize_shape=(84, 84), crop_shape=None)
    assert not caplog.messages
    make_config("diffusion", large, crop_shape=(84, 84))
    (warning,) = caplog.messages
    assert "2.3% of each" in warning and "--policy.resize_shape" in warning
