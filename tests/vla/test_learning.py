import json

import numpy as np
import pytest
import torch

from paceline.cli.flags import parse_eval
from paceline.compat.pretrained import save_pretrained
from paceline.config.evaluation import EnvConfig
from paceline.data.writer import write_dataset
from paceline.engine.evaluate import evaluate
from paceline.eval.simulators.demo import IMAGE, Discs
from paceline.features import ACTION, STATE, TASK
from paceline.policies.flow.blocks import Projection
from paceline.policies.smolvla.config import SmolVLAConfig
from tests.engine.support import run
from tests.vla.tiny import features, make_stats, write_vlm

SIZE = 16


def opening_moves(simulator, seed):
    """Later, the goal is plain from where the cursor has gone, and the instruction teaches nothing."""
    instruction, frames = simulator.reset(seed), []
    for _ in range(2):
        frames.append(simulator.observe([IMAGE, STATE]) | {ACTION: simulator.expert_action()})
        simulator.step(frames[-1][ACTION])
    kinds = {IMAGE: np.uint8, STATE: np.float32, ACTION: np.float32}
    return {key: np.array([f[key] for f in frames], kind) for key, kind in kinds.items()} | {TASK: instruction}


def write_untrained(folder, vlm):
    """A random SmolVLA that trains whole. The usual start of 0.02 is far too small for so narrow a model."""
    config = SmolVLAConfig(
        vlm_model_name=str(vlm),
        resize_imgs_with_padding=(SIZE, SIZE),
        freeze_vision_encoder=False,
        train_expert_only=False,
        attention_mode="self_attn",
        chunk_size=1,
        n_action_steps=1,
        max_state_dim=2,
        max_action_dim=2,
        min_period=0.5,
        num_steps=4,
        **features({IMAGE: (3, SIZE, SIZE)}, state=2, action=2),
    )
    torch.manual_seed(0)
    policy = config.build()
    for name, module in policy.named_modules():
        if isinstance(module, Projection) and not name.startswith("tower"):
            gain = 0.3 if name.endswith(("o_proj", "down_proj")) else 1
            torch.nn.init.normal_(module.weight, std=gain / module.in_features**0.5)
    save_pretrained(folder, config, policy.state_dict(), make_stats(config))
    return folder


@pytest.mark.slow
def test_a_small_smolvla_follows_the_instruction(tmp_path):
    """Two discs lie on the table, and only the instruction says which of them is the goal."""
    simulator = Discs(EnvConfig("demo", task="choose", kwargs={"image_size": SIZE}))
    episodes = (opening_moves(simulator, seed) for seed in range(2000, 5000))
    data = write_dataset(tmp_path / "data", episodes, fps=10, storage="png", episodes_per_file=30)
    base = write_untrained(tmp_path / "base", write_vlm(tmp_path / "vlm", width=48, depth=2, tower_width=32))
    folder = run(
        [
            *(f"--dataset.root={data}", f"--policy.path={base}", f"--output_dir={tmp_path / 'run'}"),
            *("--steps=1600", "--batch_size=64", "--num_workers=0", "--log_freq=100", "--policy.device=cpu"),
            *("--optimizer.lr=2e-3", "--scheduler.type=diffuser", "--scheduler.name=linear"),
            "--scheduler.num_warmup_steps=20",
        ]
    )

    def success(swapped):
        output, options = tmp_path / f"swapped_{swapped}", {"image_size": SIZE, "swap_instructions": swapped}
        task = ["--env.type=demo", "--env.task=choose", f"--env.kwargs={json.dumps(options)}"]
        scoring = ["--eval.n_episodes=50", "--eval.n_videos=0", "--policy.device=cpu"]
        evaluate(parse_eval([f"--policy.path={folder}", f"--output_dir={output}", *task, *scoring]))
        return json.loads((output / "eval_info.json").read_text())["overall"]["pc_success"]

    as_told, swapped = success(False), success(True)
    print(f"success: {as_told}% as instructed, {swapped}% with the instructions swapped")
    assert as_told >= 80 and swapped <= 10
