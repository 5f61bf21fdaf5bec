"""Raw observations give the same actions in LeRobot as here, or LeRobot stops with a message."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import paceline
from paceline.features import STATE
from paceline.rng import draw
from tests.oracle.test_vlas import load_in_lerobot, narrow, vlm  # noqa: F401
from tests.policies.vla.runs import write_base
from tests.training.robots import (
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
from tests.training.support import flags

pytestmark = pytest.mark.oracle

SWAP = {TOP: WRIST, WRIST: TOP}
# LeRobot resizes floats and training bytes. On frames of one colour, that rounding can't tell them apart.
COLOURS = {TOP: (250, 10, 90), WRIST: (20, 200, 160)}


def train(arguments):
    from paceline.cli.flags import parse_train

    return paceline.train(parse_train(arguments)) / "checkpoints/last/policy"


def in_lerobot(folder, observation, rename_map=None):
    """The policy's inputs and its action. LeRobot's commands replace the saved renames by their flag."""
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.utils import prepare_observation_for_inference

    policy = load_in_lerobot(folder)[0].eval()
    overrides = {"rename_observations_processor": {"rename_map": rename_map or {}}}
    before, after = make_pre_post_processors(policy.config, str(folder), preprocessor_overrides=overrides)
    arrays = {key: np.ascontiguousarray(value) for key, value in observation.items() if key != "task"}
    inputs = before(prepare_observation_for_inference(arrays, torch.device("cpu"), observation["task"]))
    if hasattr(policy.model, "sample_noise"):
        spec = paceline.load_config(folder).build().predict_draws()
        policy.model.sample_noise = lambda *_: draw(spec, seed=0, step=0, first=0, count=1)["noise"]
    with torch.no_grad():
        return inputs, after(policy.select_action(dict(inputs)))[0].numpy()


def assert_same_in_lerobot(folder, observation, rename_map=None):
    agent, seen = paceline.load_policy(folder), {}
    predict = agent._predictor.policy.predict
    agent._predictor.policy.predict = lambda batch, draws: predict(seen.update(batch) or batch, draws)
    agent.act(observation)
    inputs, _ = in_lerobot(folder, observation, rename_map)
    one_level = 1.01 / 255 / (0.224 if agent.config.type == "act" else 1)
    for key in agent.config.input_features:
        tolerance = one_level if key in agent.config.cameras else 1e-6
        torch.testing.assert_close(inputs[key], seen[key], atol=tolerance, rtol=0)

    plain = observation | {key: np.full_like(observation[key], colour) for key, colour in COLOURS.items()}
    agent.reset()
    np.testing.assert_allclose(in_lerobot(folder, plain, rename_map)[1], agent.act(plain), atol=1e-4)


def swapped_and_shuffled(episode):
    return renamed(SWAP)(shuffled(episode))


@pytest.fixture(scope="module")
def other_form(tmp_path_factory):
    root = tmp_path_factory.mktemp("robot") / "data"
    return record(root, swapped_and_shuffled, [JOINTS[place] for place in SHUFFLE])


@pytest.mark.parametrize("repeated", [None, SWAP])
def test_act_gets_its_size_names_and_joint_order(tmp_path, other_form, repeated):
    base = train(flags(record(tmp_path / "data"), tmp_path / "base", "--steps=1", RESIZE))
    folder = train(fine_tuning(other_form, base, tmp_path / "run", as_flag("rename_map", SWAP)))
    assert_same_in_lerobot(folder, first_frame(swapped_and_shuffled), repeated)


@pytest.mark.parametrize("kind", ["smolvla", "pi0"])
def test_a_vla_gets_them_too(tmp_path, other_form, kind, vlm, narrow):  # noqa: F811
    sizes = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"} if kind == "pi0" else {}
    pretrained = write_base(tmp_path / "pretrained", kind, vlm, **sizes)
    relative = (
        ["--policy.use_relative_actions=true", "--policy.relative_exclude_joints=[grip]"] if sizes else []
    )
    extra = [RESIZE, "--policy.input_features=null", *relative]
    base = train(fine_tuning(record(tmp_path / "data"), pretrained, tmp_path / "base", *extra))
    folder = train(fine_tuning(other_form, base, tmp_path / "run", as_flag("rename_map", SWAP)))
    assert_same_in_lerobot(folder, first_frame(swapped_and_shuffled))
    if kind == "pi0":
        names = json.loads((folder / "config.json").read_text())["action_feature_names"]
        assert names == [JOINTS[place] for place in SHUFFLE]
        assert paceline.load_config(folder).action_feature_names == JOINTS


def test_joined_columns_stop_lerobot_with_the_reason(tmp_path):
    folder = train(flags(record(tmp_path / "data", in_parts), tmp_path / "run", "--steps=1", JOIN))
    with pytest.raises(ImportError, match=f"can't run in LeRobot: {STATE} is state.arm \\+ state.grip"):
        in_lerobot(folder, first_frame())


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
    assert_same_in_lerobot(tmp_path / "theirs/checkpoints/last/pretrained_model", first_frame(shuffled))
