"""The recipes in examples/."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.learning import recording_flags
from examples import pusht_flow
from paceline.cli.flags import parse_train
from paceline.cli.main import main
from paceline.config.evaluation import EnvConfig
from paceline.envs.interface import EpisodeStart
from paceline.envs.registry import open_simulator
from paceline.features import ACTION, ENV_STATE, STATE
from tests.data.synthetic import write_dataset

EXAMPLES = Path(__file__).parents[2] / "examples"
ALOHA = f"--config_path={EXAMPLES / 'aloha_transfer_cube.yaml'}"
TOP = "observation.images.top"


def test_the_recipes_parse():
    aloha = parse_train([ALOHA])
    assert (aloha.policy.type, aloha.nproc, aloha.batch_size, aloha.steps) == ("act", 2, 8, 50_000)
    pusht = parse_train([f"--config_path={EXAMPLES / 'pusht_keypoints.yaml'}"])
    assert (pusht.policy.type, pusht.env.type) == ("diffusion", "pusht")
    for name in ("metaworld_mt10", "metaworld_mt10_pictures"):
        mt10 = parse_train([f"--config_path={EXAMPLES / name}.yaml"])
        assert (mt10.policy.type, mt10.env.task) == ("act", "MT10")
        assert f"--dataset.root={mt10.dataset.root}" in recording_flags(EXAMPLES / f"{name}.yaml")


def test_the_flow_recipes_goal_and_mirror_are_the_simulators():
    with gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos") as env:
        env.reset(seed=0)
        block = env.unwrapped.block
        block.angle = env.unwrapped.goal_pose[2]
        block.position = tuple(env.unwrapped.goal_pose[:2])
        corners = env.unwrapped.get_obs()["environment_state"].reshape(8, 2)
    goal = torch.tensor(pusht_flow.GOAL)
    np.testing.assert_allclose(goal, corners, atol=0.06)
    np.testing.assert_allclose(pusht_flow.mirror(goal)[pusht_flow.MIRRORED_CORNERS], goal, atol=0.01)


def test_the_flow_recipe_trains_and_plays(tmp_path):
    sizes = {STATE: 2, ENV_STATE: 16, ACTION: 2}
    episode = {key: np.random.default_rng(0).uniform(0, 512, (20, n)).astype("f") for key, n in sizes.items()}
    root = write_dataset(tmp_path / "data", [episode | {"task": "Push."}], fps=10)
    small = [
        "--steps=2",
        "--global_batch_size=4",
        "--policy.width=8",
        "--env_eval_freq=2",
        "--eval.n_videos=0",
    ]
    small += ["--eval.n_episodes=1", "--env.episode_length=5", "--eval.use_async_envs=false"]
    recipe = f"--config_path={EXAMPLES / 'pusht_flow.yaml'}"
    main(["train", recipe, *small, f"--dataset.root={root}", f"--output_dir={tmp_path / 'run'}"])
    info = json.loads((tmp_path / "run/eval/step_000002/eval_info.json").read_text())
    assert info["per_task"][0]["metrics"]["lengths"] == [5]


def record_aloha(root):
    """Two short episodes in which the arms wave."""
    simulator = open_simulator(EnvConfig("aloha", task="AlohaTransferCube-v0"))
    episodes = []
    for seed in range(2):
        simulator.reset(EpisodeStart(seed))
        frames, start = [], simulator.observe([STATE])[STATE]
        for step in range(6):
            action = (start + 0.1 * np.sin(step / 2 + seed + np.arange(14))).astype(np.float32)
            frames.append(simulator.observe([TOP, STATE]) | {ACTION: action})
            simulator.step(action)
        episode = {key: np.stack([frame[key] for frame in frames]) for key in frames[0]}
        episodes.append(episode | {"task": "Pass the cube from the right arm to the left."})
    write_dataset(root, episodes, fps=50)


@pytest.mark.slow
def test_the_aloha_recipe_trains_and_evaluates_at_full_size(tmp_path):
    root, run = tmp_path / "dataset", tmp_path / "run"
    code = "import sys; from tests.eval.test_recipes import record_aloha; record_aloha(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, root], check=True)
    short = ["--eval.n_episodes=2", "--env.episode_length=5", "--eval.n_videos=1"]
    data = [f"--dataset.root={root}", "--dataset.cache_gb=0", "--policy.pretrained_backbone_weights=null"]
    main(["train", ALOHA, *data, *short, "--steps=2", "--batch_size=1", f"--output_dir={run}"])

    # In the rank's own process this time, where MuJoCo and torch must get along.
    flags = [f"--policy.path={run}", "--env.type=aloha", "--env.task=AlohaTransferCube-v0", *short]
    flags += ["--eval.use_async_envs=false", f"--output_dir={tmp_path / 'eval'}"]
    subprocess.run([sys.executable, "-m", "paceline", "eval", *flags], check=True)
    for folder in (run / "eval" / "step_000002", tmp_path / "eval"):
        metrics = json.loads((folder / "eval_info.json").read_text())["per_task"][0]["metrics"]
        assert metrics["lengths"] == [5, 5]
        assert (folder / "videos" / "eval_episode_0.mp4").stat().st_size > 1000
