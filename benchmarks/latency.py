"""Success against latency, for each way of joining chunks: a tiny SmolVLA in the demo's simulator.

    python -m benchmarks.latency [--episodes=200] [--folder=outputs/latency]

The demo's own expert needs a single chunk, so these demonstrations are slower, and swing left or right at random.
Nothing is timed. The run stays in the folder, so a second call only scores it again.
"""

import argparse
import contextlib
import io
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import paceline
from paceline.cli.flags import parse_eval, parse_train
from paceline.compat.pretrained import save_pretrained
from paceline.envs.demo import FPS, IMAGE, Discs
from paceline.eval.rollout import Simulators
from paceline.features import ACTION, STATE, TASK
from paceline.policies.flow.blocks import Projection
from tests.data.synthetic import write_dataset
from tests.device.support import build_plain
from tests.policies.vla.tiny import features, make_stats, write_vlm

SIZE, CHUNK, TRAVEL, REST, LIMIT = 16, 16, 24, 6, 32
LATENCIES, JOINS = (0, 2, 4, 6, 8), ("wait", "switch", "blend", "rtc")
DEMONSTRATIONS, STEPS = range(10_000, 11_500), 2500  # scoring starts at the seed 1000


def demonstration(simulator: Discs, seed: int) -> dict:
    """An arc to the disc in TRAVEL steps, and a rest there."""
    instruction = simulator.reset(paceline.EpisodeStart(seed))
    start = simulator.observe([STATE])[STATE]
    way = 2 * (simulator.expert_action() - start)
    swing = np.random.default_rng([seed, 1]).choice([-0.3, 0.3]) * np.array([-way[1], way[0]])
    frames = []
    for done in np.minimum(np.arange(1, TRAVEL + REST + 1) / TRAVEL, 1):
        action = np.clip(start + done * way + np.sin(np.pi * done) * swing, 0, 1)
        frames.append(simulator.observe([IMAGE, STATE]) | {ACTION: action})
        simulator.step(action)
    kinds = {IMAGE: np.uint8, STATE: np.float32, ACTION: np.float32}
    return {key: np.array([each[key] for each in frames], kinds[key]) for key in kinds} | {TASK: instruction}


def train(folder: Path) -> None:
    if not (folder / "base").exists():
        simulator = Discs(paceline.EnvConfig("demo", kwargs={"image_size": SIZE}))
        episodes = (demonstration(simulator, seed) for seed in DEMONSTRATIONS)
        write_dataset(folder / "data", episodes, fps=FPS, storage="png", episodes_per_file=100)
        config = paceline.SmolVLAConfig(
            vlm_model_name=str(write_vlm(folder / "vlm", width=48, depth=2, tower_width=32)),
            resize_imgs_with_padding=(SIZE, SIZE),
            chunk_size=CHUNK,
            n_action_steps=CHUNK // 2,
            max_state_dim=2,
            max_action_dim=2,
            min_period=0.5,
            freeze_vision_encoder=False,
            train_expert_only=False,
            attention_mode="self_attn",
            **features({IMAGE: (3, SIZE, SIZE)}, state=2, action=2),
        )
        torch.manual_seed(0)
        policy = build_plain(config)
        for name, module in policy.named_modules():
            # The usual start of 0.02 is far too small for so narrow a model.
            if isinstance(module, Projection) and not name.startswith("tower"):
                gain = 0.3 if name.endswith(("o_proj", "down_proj")) else 1
                torch.nn.init.normal_(module.weight, std=gain / module.in_features**0.5)
        save_pretrained(folder / "base", config, policy.state_dict(), make_stats(config))
    flags = f"--steps={STEPS} --batch_size=32 --num_workers=0 --policy.device=cpu --optimizer.lr=2e-3"
    flags += " --scheduler.type=diffuser --scheduler.name=linear --scheduler.num_warmup_steps=20"
    places = [f"--dataset.root={folder}/data", f"--policy.path={folder}/base", f"--output_dir={folder}/run"]
    paceline.train(parse_train([*places, *flags.split()]))


def score(folder: Path, episodes: int, latency: int, join: str) -> str:
    """Success, and the mean of each episode's largest jump between two commands."""
    flags = [f"--policy.path={folder}/run", f"--output_dir={folder}/{join}_{latency}", "--policy.device=cpu"]
    flags += ["--env.type=demo", f"--env.kwargs={{image_size: {SIZE}}}", f"--env.episode_length={LIMIT}"]
    flags += [f"--eval.n_episodes={episodes}", "--eval.n_videos=0", "--eval.film_failures=false"]
    played, play = [], Simulators.play

    def watched(*given, **options):
        played.extend(finished := play(*given, **options))
        return finished

    with (
        mock.patch.object(Simulators, "play", watched),
        mock.patch(
            "paceline.eval.rollout.policy_width", lambda *_: 50
        ),  # this VLA is not as large as its kind
        contextlib.redirect_stdout(io.StringIO()),
    ):
        info = paceline.evaluate(parse_eval([*flags, f"--latency.steps={latency}", f"--latency.join={join}"]))
    jumps = [np.linalg.norm(np.diff(each.actions, axis=0), axis=1).max() for each in played]
    return f"{info['overall']['pc_success']:.1f}% ({np.mean(jumps):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--folder", type=Path, default=Path("outputs/latency"))
    flags = parser.parse_args()
    train(folder := flags.folder.absolute())
    print(f"| Latency | {' | '.join(JOINS)} |\n|{'---|' * (1 + len(JOINS))}")
    for latency in LATENCIES:
        cells = [score(folder, flags.episodes, latency, join) for join in JOINS]
        print(f"| {latency} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
