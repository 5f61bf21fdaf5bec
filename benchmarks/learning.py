"""Do the recipes learn, and how long would LeRobot take? Exits 1 if a run misses its bar.

    python -m benchmarks.learning [one_rank] [two_ranks] [diffusion_recipe] [recipe] [mt10] [mt10_pictures]
    python -m benchmarks.learning --time [--rounds 3]

The runs stay in outputs/learning, so an interrupted one resumes, and a finished one is only scored again.

--time trains nothing to the end. It times both trainers' steps on examples/pusht_keypoints.yaml, and multiplies by
the recipe's steps. LeRobot gets the same model, batch and moving average, but it has neither Muon nor relative
actions for Diffusion: it steps with fused Adam, which is less work. So its time is that of as many steps, and no
promise of the same success.
"""

import argparse
import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from benchmarks import harness, training
from benchmarks.harness import DATA, ROOT

FIRST_SEED = 1000
PUSHT = "examples/pusht_keypoints.yaml"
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
    "--env.type=pusht",
)
ONLY_OURS = ("use_relative_actions", "relative_exclude_joints")
LEROBOT_SETTINGS = ("0:0", "1:0", "2:0", "1:1", "0:0:compiled")
WARMUP, TIMED_STEPS = 10, 30


@dataclass(frozen=True)
class Trial:
    flags: tuple[str, ...]
    episodes: int
    """Of each task."""
    least_success: float
    least_reward: float = 0.85
    records: bool = False
    """Whether its data is recorded first, by the command in its recipe's comment."""


TRIALS = {
    "one_rank": Trial(SHORT, episodes=100, least_success=30),
    "two_ranks": Trial((*SHORT, "--nproc=2"), episodes=100, least_success=30),
    "diffusion_recipe": Trial((f"--config_path={PUSHT}",), 500, least_success=50),
    "recipe": Trial(("--config_path=examples/pusht_flow.yaml",), 500, least_success=65),
    "mt10": Trial(("--config_path=examples/metaworld_mt10.yaml",), 50, 90, least_reward=0, records=True),
    "mt10_pictures": Trial(
        ("--config_path=examples/metaworld_mt10_pictures.yaml",), 10, 50, least_reward=0, records=True
    ),
}


def paceline(*arguments: str) -> None:
    if code := subprocess.run([sys.executable, "-m", "paceline", *arguments], cwd=ROOT).returncode:
        sys.exit(code)


def recording_flags(recipe: Path) -> list[str]:
    lines = [line.removeprefix("#") for line in recipe.read_text().splitlines() if line.startswith("#")]
    commands = "\n".join(lines).replace("\\\n", " ").splitlines()
    return next(shlex.split(line)[2:] for line in commands if line.split()[:2] == ["paceline", "record"])


def meets_its_bar(name: str, trial: Trial, folder: Path) -> bool:
    data = folder.with_name(f"{name}_data") if trial.records else DATA / "pusht_keypoints"
    if trial.records and not data.exists():
        recipe = ROOT / trial.flags[0].partition("=")[2]
        paceline("record", *recording_flags(recipe), f"--dataset.root={data}")
    paceline("train", *trial.flags, "--env_eval_freq=0", f"--dataset.root={data}", f"--output_dir={folder}")
    episodes = [f"--seed={FIRST_SEED}", f"--eval.n_episodes={trial.episodes}", "--eval.n_videos=0"]
    places = [f"--policy.path={folder}", f"--output_dir={folder / 'score'}"]
    paceline("eval", "--trust_remote_code=true", *episodes, *places)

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


def timed_case(flags: str) -> training.Case:
    return training.Case("", "pusht_keypoints", flags, WARMUP, TIMED_STEPS, 0, LEROBOT_SETTINGS)


def in_lerobot(recipe: dict) -> training.Case:
    """All of the recipe that LeRobot has."""
    flags = [
        f"--policy.{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in recipe["policy"].items()
        if name not in ONLY_OURS
    ]
    return timed_case(" ".join([*flags, f"--batch_size={recipe['global_batch_size']}", "--ema.type=warmup"]))


def time_both(recipe: dict, rounds: int, settings: list[str]) -> None:
    def lerobot() -> harness.Figures:
        figures = harness.run("lerobot", "-m", "benchmarks.learning", "--as-lerobot", *settings).figures
        settings[:] = [min(settings, key=figures.__getitem__)]  # later rounds keep the fastest
        return {"step_s": figures[settings[0]], **figures}

    harness.print_hardware()
    ours = timed_case(f"--config_path={PUSHT} --env_eval_freq=0")
    results = harness.alternate(
        {"lerobot": lerobot, "paceline": partial(training.time_paceline, ours, 1)}, rounds
    )
    ratio = harness.median_ratio(results["lerobot"], results["paceline"], "step_s")
    print(f"\n{PUSHT}: {ratio:.2f}× LeRobot's steps per second (workers:threads {settings[0]})")
    for side, figures in results.items():
        step_s = harness.median(figures, "step_s")
        minutes = step_s * recipe["steps"] / 60
        print(f"  {side}: {step_s:.3f} s/step measured, so {minutes:.1f} min for {recipe['steps']:,} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--output_dir", type=Path, default=ROOT / "outputs" / "learning")
    parser.add_argument("--time", action="store_true", help="time both trainers' steps, and train nothing")
    parser.add_argument("--rounds", type=int, default=3, help="for --time")
    parser.add_argument(
        "--lerobot-settings",
        nargs="+",
        default=list(LEROBOT_SETTINGS),
        help="workers:threads[:compiled] to try",
    )
    parser.add_argument("--as-lerobot", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    recipe = yaml.safe_load((ROOT / PUSHT).read_text())
    if arguments.as_lerobot:
        training.run_lerobot(in_lerobot(recipe), arguments.as_lerobot)
        return
    if arguments.time:
        time_both(recipe, arguments.rounds, arguments.lerobot_settings)
        return
    if unknown := set(arguments.trials) - TRIALS.keys():
        parser.error(f"no trial is named {min(unknown)}")
    met = [
        meets_its_bar(name, TRIALS[name], arguments.output_dir.resolve() / name) for name in arguments.trials
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
