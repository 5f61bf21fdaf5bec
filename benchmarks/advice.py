"""Does following the advice of `paceline check` make a better policy? Exits 1 unless it clearly does.

    python -m benchmarks.advice [--rounds=3] [--seed=1000]

Each round records demonstrations of the built-in task and spoils a copy. The demo's ACT then trains for the same
number of steps on the clean data, on the spoiled data, and on the spoiled data with the flags that `check` printed.
"""

import argparse
import contextlib
import io
import json
import shlex
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from paceline.cli.main import main as paceline
from paceline.config.evaluation import EnvConfig
from paceline.data.lerobot.writer import DatasetWriter
from paceline.envs.demo import FPS, IMAGE, Discs
from paceline.envs.interface import EpisodeStart
from paceline.eval.results import success_interval
from paceline.features import ACTION, STATE, TASK

DEMONSTRATIONS, ROLLOUTS = 1000, 200
SHARES = {"idle start": 0.4, "black camera": 0.05, "foreign video": 0.05, "jump": 0.05, "duplicate": 0.05}
TRAINING = f"""
    --policy.type=act --policy.chunk_size=6 --policy.n_action_steps=4 --policy.dim_model=64 --policy.n_heads=4
    --policy.dim_feedforward=128 --policy.n_encoder_layers=1 --policy.use_vae=false --policy.pre_norm=true
    --policy.dropout=0 --policy.pretrained_backbone_weights=null --policy.optimizer_lr=1e-3
    --policy.optimizer_lr_backbone=3e-4 --policy.device=cpu --optimizer.freeze=[backbone.stages.2.*,backbone.stages.3.*]
    --scheduler.type=diffuser --scheduler.name=cosine --scheduler.num_warmup_steps=6 --steps=120 --batch_size=32
    --dataset.use_imagenet_stats=false --num_workers=0 --save_checkpoint=false
    --env.type=demo --eval.n_episodes={ROLLOUTS} --eval.n_videos=0
""".split()

Episode = dict[str, Any]


def demonstrate(seed: int) -> Episode:
    simulator, frames, done = Discs(EnvConfig("demo")), [], False
    task = simulator.reset(EpisodeStart(seed))
    while not done:
        frames.append(simulator.observe([IMAGE, STATE]) | {ACTION: simulator.expert_action()})
        done = simulator.step(frames[-1][ACTION]).done
    episode = {key: np.float32([frame[key] for frame in frames]) for key in (STATE, ACTION)}
    return episode | {IMAGE: np.stack([frame[IMAGE] for frame in frames]), TASK: task}


def spoil(episodes: list[Episode], random: np.random.Generator) -> list[Episode]:
    kinds = random.choice([*SHARES, "none"], len(episodes), p=[*SHARES.values(), 1 - sum(SHARES.values())])
    spoiled = []
    for kind, episode in zip(kinds, episodes, strict=True):
        other, length = episodes[random.choice(np.flatnonzero(kinds == "none"))], len(episode[ACTION])
        if kind == "idle start":  # the operator hasn't yet taken the controls
            wait = int(random.integers(FPS, 3 * FPS))
            frames = np.arange(-wait, length).clip(0)
            episode = episode | {key: episode[key][frames] for key in (IMAGE, STATE, ACTION)}
            episode[ACTION][:wait] = episode[STATE][0]
        elif kind == "black camera":
            episode = episode | {IMAGE: 0 * episode[IMAGE]}
        elif kind == "foreign video":
            episode = episode | {IMAGE: other[IMAGE][np.arange(length).clip(0, len(other[IMAGE]) - 1)]}
        elif kind == "jump":
            episode = episode | {ACTION: episode[ACTION].copy()}
            episode[ACTION][random.integers(1, length - 1), random.integers(2)] += random.uniform(1, 5)
        spoiled.append(other if kind == "duplicate" else episode)
    return spoiled


def printed(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        paceline([str(word) for word in words])
    return output.getvalue()


def successes(root: Path, run: Path, seed: int, flags: list[str]) -> int:
    places = f"--dataset.root={root}", f"--dataset.cache_dir={run.parent / 'cache'}", f"--output_dir={run}"
    printed("train", *TRAINING, *places, f"--seed={seed}", *flags)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return round(last["eval/pc_success"] / 100 * ROLLOUTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    wins = defaultdict(list)
    for number in range(arguments.rounds):
        seed = arguments.seed + 10_000 * number
        # The rollouts take the seeds before these, so no scored scene has been demonstrated.
        episodes = [demonstrate(seed + ROLLOUTS + each) for each in range(DEMONSTRATIONS)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            clean = DatasetWriter(folder / "clean", FPS).write(episodes)
            spoiled = DatasetWriter(folder / "spoiled", FPS).write(
                spoil(episodes, np.random.default_rng(seed))
            )
            report = json.loads(printed("check", spoiled, "--json", f"--output={folder / 'page.html'}"))
            print(
                "advice:",
                dict(Counter(kind for kind, _ in {(a["kind"], a["episode"]) for a in report["advice"]})),
            )
            advice = shlex.split(" ".join(report["train_flags"]))
            for side, root, flags in (
                ("clean", clean, []),
                ("spoiled", spoiled, []),
                ("advised", spoiled, advice),
            ):
                wins[side].append(successes(root, folder / f"{side} run", seed, flags))
                print(f"  round {number + 1}, {side}: {wins[side][-1]} of {ROLLOUTS}", flush=True)
    total = arguments.rounds * ROLLOUTS
    intervals = {side: success_interval(sum(each), total) for side, each in wins.items()}
    for side, (low, high) in intervals.items():
        print(
            f"{side}: {100 * sum(wins[side]) / total:.1f}% success ({low:.1f} to {high:.1f}) in {total} rollouts"
        )
    sys.exit(0 if intervals["advised"][0] > intervals["spoiled"][1] else 1)


if __name__ == "__main__":
    main()
