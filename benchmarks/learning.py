"""Do policies learn Push-T from the human demonstrations' keypoints? Exits 1 if a run misses its bar.

    python -m benchmarks.learning [one_rank] [two_ranks] [diffusion_recipe] [recipe]

The runs stay in outputs/learning, so an interrupted one resumes, and a finished one is only scored again.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import DATA, ROOT

FIRST_SEED = 1000
SHORT = (
    "--policy.type=diffusion",
    "--policy.horizon=16",
    "--policy.n_action_steps=8",
    "--policy.down_dims=[64,128,256]",
    "--policy.noise_scheduler_type=DDIM",
    "--policy.num_inference_steps=10",
    "--optimizer.lr=1e-3",
    "--global_batch_size=64",
    "--steps=5000",
)


@dataclass(frozen=True)
class Trial:
    flags: tuple[str, ...]
    episodes: int
    least_success: float
    least_reward: float = 0.85


TRIALS = {
    "one_rank": Trial(SHORT, episodes=100, least_success=30),
    "two_ranks": Trial((*SHORT, "--nproc=2"), episodes=100, least_success=30),
    "diffusion_recipe": Trial(
        ("--config_path=examples/pusht_keypoints.yaml", "--env_eval_freq=0"), 500, least_success=30
    ),
    "recipe": Trial(("--config_path=examples/pusht_flow.yaml", "--env_eval_freq=0"), 500, least_success=65),
}


def paceline(*arguments: str) -> None:
    if code := subprocess.run([sys.executable, "-m", "paceline", *arguments], cwd=ROOT).returncode:
        sys.exit(code)


def meets_its_bar(name: str, trial: Trial, folder: Path) -> bool:
    data = f"--dataset.root={DATA / 'pusht_keypoints'}"
    paceline("train", *trial.flags, data, f"--output_dir={folder}")
    episodes = [f"--seed={FIRST_SEED}", f"--eval.n_episodes={trial.episodes}", "--eval.n_videos=0"]
    places = [f"--policy.path={folder}", f"--output_dir={folder / 'score'}"]
    paceline("eval", "--env.type=pusht", "--trust_remote_code=true", *episodes, *places)

    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    score = json.loads((folder / "score" / "eval_info.json").read_text())["overall"]
    met = score["pc_success"] >= trial.least_success and score["avg_max_reward"] >= trial.least_reward
    print(
        f"{name}: {last['step']} steps in {last['elapsed_s'] / 60:.1f} min, loss {last['loss']:.5f}; "
        "{pc_success:.1f}% success ({pc_success_low:.1f} to {pc_success_high:.1f}) and a mean best reward of "
        "{avg_max_reward:.3f} on {n_episodes} episodes".format_map(score),
        f"({'meets' if met else 'MISSES'} {trial.least_success:g}% and {trial.least_reward})",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--output_dir", type=Path, default=ROOT / "outputs" / "learning")
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - TRIALS.keys():
        parser.error(f"no trial is named {min(unknown)}")
    met = [
        meets_its_bar(name, TRIALS[name], arguments.output_dir.resolve() / name) for name in arguments.trials
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
