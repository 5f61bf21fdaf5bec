"""Raw observations give the same actions in LeRobot as here, or LeRobot stops with a message."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import paceline
from paceline.features import ACTION, STATE
from tests.engine.robots import (
    JOIN,
    JOINTS,
    RESIZE,
    SHUFFLE,
    TOP,
    WRIST,
    as_flag,
    fine_tuning,
    first_frame,
    in_parts,
    record,
    renamed,
    shuffled,
)
from tests.engine.support import flags
from tests.vla.runs import write_base
from tests.vla.tiny import write_vlm

pytestmark = pytest.mark.oracle

SWAP = {TOP: WRIST, WRIST: TOP}
# LeRobot resizes floats, and training bytes, so pixels differ by up to one level in 255. Without that, 1e-5.
ROUNDING = 5e-3


def train(arguments):
    from paceline.cli.flags import parse_train

    return paceline.train(parse_train(arguments)) / "checkpoints/last/policy"


def lerobot_action(folder, observation, rename_map=None):
    """As lerobot-eval and lerobot-rollout do it, which replace the saved renames by their flag."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors
    from lerobot.policies.utils import prepare_observation_for_inference

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder).float().eval()
    overrides = {"rename_observations_processor": {"rename_map": rename_map or {}}}
    before, after = make_pre_post_processors(config, str(folder), preprocessor_overrides=overrides)
    arrays = {key: np.ascontiguousarray(value) for key, value in observation.items() if key != "task"}
    batch = before(prepare_observation_for_inference(arrays, torch.device("cpu"), observation["task"]))
    with torch.no_grad():
        return after(policy.select_action(batch))[0].numpy()


def swapped_and_shuffled(episode):
    return renamed(SWAP)(shuffled(episode))


@pytest.fixture(scope="module")
def other_form(tmp_path_factory):
    root = tmp_path_factory.mktemp("robot") / "data"
    return record(root, swapped_and_shuffled, [JOINTS[place] for place in SHUFFLE])


@pytest.mark.parametrize(("resize", "tolerance"), [([], 1e-5), ([RESIZE], ROUNDING)])
def test_act_gets_its_size_names_and_joint_order(tmp_path, other_form, resize, tolerance):
    base = train(flags(record(tmp_path / "data"), tmp_path / "base", "--steps=1", *resize))
    folder = train(fine_tuning(other_form, base, tmp_path / "run", as_flag("rename_map", SWAP)))
    observation = first_frame(swapped_and_shuffled)
    ours = paceline.load_policy(folder).act(observation)
    for repeated in (None, SWAP):
        np.testing.assert_allclose(lerobot_action(folder, observation, repeated), ours, atol=tolerance)
    assert np.abs(lerobot_action(folder, first_frame(shuffled)) - ours).max() > 2 * tolerance


@pytest.mark.parametrize("kind", ["smolvla", "pi0"])
def test_a_vla_gets_them_too(tmp_path, other_form, kind):
    from paceline.draws import draw

    pretrained = write_base(tmp_path / "pretrained", kind, write_vlm(tmp_path / "vlm"))
    relative = ["--policy.use_relative_actions=true", "--policy.relative_exclude_joints=[grip]"] * (
        kind == "pi0"
    )
    extra = [RESIZE, "--policy.input_features=null", *relative]
    base = train(fine_tuning(record(tmp_path / "data"), pretrained, tmp_path / "base", *extra))
    folder = train(fine_tuning(other_form, base, tmp_path / "run", as_flag("rename_map", SWAP)))
    agent, observation = paceline.load_policy(folder), first_frame(swapped_and_shuffled)
    noise = draw(agent.config.build().predict_draws(), seed=0, step=0, first=0, count=1)["noise"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "normal", lambda *_, **__: noise)
        patch.setattr(torch, "randn", lambda *_, **__: noise)
        theirs = lerobot_action(folder, observation)
    np.testing.assert_allclose(theirs, agent.act(observation), atol=ROUNDING)
    if kind == "pi0":
        assert (
            json.loads((folder / "config.json").read_text())["action_feature_names"] == agent.joints[ACTION]
        )
        assert agent.config.action_feature_names == JOINTS


def test_joined_columns_stop_lerobot_with_the_reason(tmp_path):
    folder = train(flags(record(tmp_path / "data", in_parts), tmp_path / "run", "--steps=1", JOIN))
    with pytest.raises(ImportError, match=f"can't run in LeRobot: {STATE} is state.arm \\+ state.grip"):
        lerobot_action(folder, first_frame())


def test_what_lerobot_fine_tunes_from_ours_comes_back_with_its_steps(tmp_path):
    base = train(flags(record(tmp_path / "data"), tmp_path / "base", "--steps=1", RESIZE))
    data = record(tmp_path / "shuffled", shuffled, [JOINTS[place] for place in SHUFFLE])
    ours = train(fine_tuning(data, base, tmp_path / "run"))
    command = [sys.executable, "-m", "lerobot.scripts.lerobot_train", f"--policy.path={ours}", "--steps=1"]
    command += [
        f"--dataset.root={data}",
        "--dataset.repo_id=local/data",
        f"--output_dir={tmp_path / 'theirs'}",
    ]
    command += ["--policy.push_to_hub=false", "--trackio.enable=false", "--num_workers=0", "--batch_size=2"]
    subprocess.run(command, check=True)
    folder, observation = tmp_path / "theirs/checkpoints/last/pretrained_model", first_frame(shuffled)
    np.testing.assert_allclose(
        paceline.load_policy(folder).act(observation), lerobot_action(folder, observation), atol=ROUNDING
    )
