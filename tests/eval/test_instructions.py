"""A policy that reads an instruction, in a simulator."""

import contextlib
import json

import pytest
import torch

from paceline.cli.flags import parse_eval
from paceline.compat.pretrained import save_pretrained
from paceline.compat.robot import write_robot
from paceline.config.evaluation import EvalConfig
from paceline.config.train import TrainConfig
from paceline.distributed.world import join_world
from paceline.envs.suites.metaworld_tasks import INSTRUCTIONS_FILE
from paceline.errors import UserError
from paceline.eval.run import evaluate
from paceline.eval.simulation import Simulation
from paceline.features import STATE
from paceline.inference.predictor import PolicyPredictor
from paceline.robot import Robot
from tests.eval.support import DRIFT
from tests.policies.tiny import make_stats
from tests.policies.vla.tiny import TASKS, features, tiny_config, write_vlm

WRIST = {"observation.images.wrist": (3, 36, 20)}  # the simulator's has another size


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm") / "files")


def test_the_prompt_reaches_the_policy_and_a_missing_one_is_refused(vlm, tmp_path):
    # As LeRobot saves a fine-tuned VLA: the base model's cameras and state, and the data's statistics.
    config = tiny_config("smolvla", vlm, **features(state=6, action=2))
    stats = make_stats(tiny_config("smolvla", vlm, **features(WRIST, state=2, action=2)).features)
    assert config.input_features[STATE].shape != stats[STATE]["mean"].shape
    save_pretrained(tmp_path / "policy", config, config.build().state_dict(), stats)
    flags = [f"--policy.path={tmp_path / 'policy'}", "--env.type=gym", f"--env.task={DRIFT.task}"]
    flags += ["--eval.n_episodes=1", "--eval.use_async_envs=false", f"--output_dir={tmp_path / 'scores'}"]

    def reward(prompt):
        return evaluate(parse_eval([*flags, f"--env.prompt={prompt}"]))["overall"]["avg_sum_reward"]

    assert reward(TASKS[0]) == reward(TASKS[0]) != reward(TASKS[1])
    with pytest.raises(UserError, match=r"Pass --env\.prompt"):
        evaluate(parse_eval(flags))


def test_training_prompts_with_the_datasets_only_task(vlm, tmp_path):
    policy = tiny_config("smolvla", vlm, **features(WRIST, state=2, action=2))
    config = TrainConfig(policy, env=DRIFT, eval=EvalConfig(n_episodes=1, use_async_envs=False))
    predictor = PolicyPredictor(
        policy.build(), policy.build_processor(make_stats(policy.features)), torch.device("cpu")
    )
    with join_world("cpu") as world:
        with contextlib.closing(Simulation(config, world, policy, TASKS[:1])) as simulation:
            simulation.play(predictor, tmp_path)
        with pytest.raises(UserError, match=f"such as '{TASKS[0]}'"):
            Simulation(config, world, policy, TASKS)
    assert json.loads((tmp_path / "eval_info.json").read_text())["per_task"][0]["metrics"]["prompts"] == [
        TASKS[0]
    ]


@pytest.mark.slow
def test_each_task_of_a_suite_gives_the_policy_its_own_instruction(vlm, tmp_path, monkeypatch):
    config = tiny_config("smolvla", vlm, **features({"observation.image": (3, 32, 32)}, state=4, action=4))
    save_pretrained(tmp_path / "policy", config, config.build().state_dict(), make_stats(config.features))
    read, chunks = [], PolicyPredictor.chunks
    monkeypatch.setattr(
        PolicyPredictor,
        "chunks",
        lambda self, situations, width: (
            read.extend(each.prompt for each in situations) or chunks(self, situations, width)
        ),
    )
    flags = [
        f"--policy.path={tmp_path / 'policy'}",
        "--env.type=metaworld",
        "--env.task=push-v3,door-open-v3",
    ]
    flags += ["--env.observation_height=32", "--env.observation_width=32", "--env.kwargs={fast_render: true}"]
    flags += [
        "--eval.n_episodes=1",
        "--env.episode_length=1",
        "--eval.n_videos=0",
        "--policy.tokenizer_max_length=48",
    ]
    flags.append(f"--output_dir={tmp_path / 'scores'}")
    sentences = {"push-v3": "Shove.", "door-open-v3": "Sesame!"}
    (tmp_path / "theirs.json").write_text(json.dumps({"TASK_DESCRIPTIONS": sentences}))
    monkeypatch.setenv(INSTRUCTIONS_FILE, str(tmp_path / "theirs.json"))
    evaluate(parse_eval(flags))
    assert read == ["Shove.", "Sesame!"]
    write_robot(tmp_path / "policy", config, Robot(tasks=("door open", "push")))
    evaluate(parse_eval(flags))
    assert read[2:] == ["push", "door open"]
