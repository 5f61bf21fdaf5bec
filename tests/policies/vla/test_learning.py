"""Two discs lie on the table, and only the instruction says which of them is the goal.

A policy that ignores it reaches the goal half the time, whether or not the two instructions are swapped.
"""

import json

import numpy as np
import pytest
import torch

from paceline.cli.flags import parse_eval
from paceline.compat.pretrained import save_pretrained
from paceline.config.evaluation import EnvConfig
from paceline.envs.demo import IMAGE, Discs
from paceline.envs.interface import EpisodeStart
from paceline.eval.run import evaluate
from paceline.features import ACTION, STATE, TASK
from paceline.policies.flow.blocks import Projection
from paceline.policies.smolvla.config import SmolVLAConfig
from paceline.policies.smolvla.model import vlm_name
from tests.data.synthetic import write_dataset
from tests.device.support import build_plain
from tests.policies.vla.runs import load
from tests.policies.vla.tiny import features, make_stats, write_vlm
from tests.training.support import run

pytestmark = pytest.mark.slow

SIZE = 16
ALL_TRAINS = {"freeze_vision_encoder": False, "train_expert_only": False, "attention_mode": "self_attn"}


def opening_moves(simulator, seed):
    """Later, the goal is plain from where the cursor has gone, and the instruction teaches nothing."""
    instruction, frames = simulator.reset(EpisodeStart(seed)), []
    for _ in range(2):
        frames.append(simulator.observe([IMAGE, STATE]) | {ACTION: simulator.expert_action()})
        simulator.step(frames[-1][ACTION])
    kinds = {IMAGE: np.uint8, STATE: np.float32, ACTION: np.float32}
    return {key: np.array([f[key] for f in frames], kind) for key, kind in kinds.items()} | {
        TASK: instruction
    }


def train(root, name, steps, vlm_weights, **settings):
    """A SmolVLA that is random, but for `vlm_weights`."""
    config = SmolVLAConfig(
        vlm_model_name=str(root / "vlm"),
        resize_imgs_with_padding=(SIZE, SIZE),
        chunk_size=1,
        n_action_steps=1,
        max_state_dim=2,
        max_action_dim=2,
        min_period=0.5,
        num_steps=4,
        **features({IMAGE: (3, SIZE, SIZE)}, state=2, action=2),
        **settings,
    )
    torch.manual_seed(0)
    policy = build_plain(config)
    for part, module in policy.named_modules():
        # The usual start of 0.02 is far too small for so narrow a model.
        if isinstance(module, Projection) and not part.startswith("tower"):
            gain = 0.3 if part.endswith(("o_proj", "down_proj")) else 1
            torch.nn.init.normal_(module.weight, std=gain / module.in_features**0.5)
    base = root / f"{name}_base"
    save_pretrained(base, config, policy.state_dict() | vlm_weights, make_stats(config))
    return run(
        [
            *(f"--dataset.root={root / 'data'}", f"--policy.path={base}", f"--output_dir={root / name}"),
            *(f"--steps={steps}", "--batch_size=64", "--num_workers=0", "--policy.device=cpu"),
            *("--optimizer.lr=2e-3", "--scheduler.type=diffuser", "--scheduler.name=linear"),
            "--scheduler.num_warmup_steps=20",
        ]
    )


def assert_follows_the_instruction(folder):
    def success(swapped):
        output, options = folder / f"swapped_{swapped}", {"image_size": SIZE, "swap_instructions": swapped}
        task = ["--env.type=demo", "--env.task=choose", f"--env.kwargs={json.dumps(options)}"]
        scoring = ["--eval.n_episodes=50", "--eval.n_videos=0", "--policy.device=cpu"]
        evaluate(parse_eval([f"--policy.path={folder}", f"--output_dir={output}", *task, *scoring]))
        return json.loads((output / "eval_info.json").read_text())["overall"]["pc_success"]

    as_told, swapped = success(False), success(True)
    print(f"success: {as_told}% as instructed, {swapped}% with the instructions swapped")
    assert as_told >= 80 and swapped <= 10


@pytest.fixture(scope="module")
def trained_whole(tmp_path_factory):
    root = tmp_path_factory.mktemp("learning")
    simulator = Discs(EnvConfig("demo", task="choose", kwargs={"image_size": SIZE}))
    episodes = (opening_moves(simulator, seed) for seed in range(2000, 5000))  # scoring starts at seed 1000
    write_dataset(root / "data", episodes, fps=10, storage="png", episodes_per_file=30)
    write_vlm(root / "vlm", width=48, depth=2, tower_width=32)
    return train(root, "whole", 1600, {}, **ALL_TRAINS)


def test_a_small_smolvla_learns_to_follow_the_instruction(trained_whole):
    assert_follows_the_instruction(trained_whole)


def test_so_does_a_new_expert_on_that_vlm_frozen_and_cached(trained_whole):
    """As SmolVLA trains by default."""
    weights = {name: w for name, w in load(trained_whole)[0].state_dict().items() if vlm_name(name)}
    folder = train(trained_whole.parent, "expert", 1200, weights)
    assert "the frozen prefix of each frame" in (folder / "logs/rank0.log").read_text()
    assert_follows_the_instruction(folder)
