"""Do the recipes learn, which ingredients count, and how long does LeRobot take? Exits 1 if a run misses its bar.

    python -m benchmarks.learning [one_rank] [two_ranks] [diffusion_recipe] [recipe] [mt10] [mt10_pictures]
    python -m benchmarks.learning [absolute] [adamw] [batch_64] [mse] [clean_state] [plain_noise] [lerobot]
    python -m benchmarks.learning --time [--rounds 3]

The runs stay in outputs/learning, so an interrupted one resumes, and a finished one is only scored again.

The second line's runs have no bar. Each changes one ingredient of examples/pusht_keypoints.yaml, except `lerobot`:
that is `lerobot-train` with the recipe's model, batch, schedule and moving average, and Adam at 2e-3. It always
trains afresh, and its time includes starting up.

--time trains nothing to the end. It times both trainers' steps on that recipe, in turns.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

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
ONLY_OURS = ("use_relative_actions", "relative_exclude_joints", "loss_type", "training_noise_scale")
ADAM_RATE = "--optimizer.lr=2e-3"
LEROBOT_SETTINGS = ("0:0", "1:0", "2:0", "1:1", "0:0:compiled")
WARMUP, TIMED_STEPS = 10, 30


@dataclass(frozen=True)
class Trial:
    flags: tuple[str, ...]
    episodes: int
    """Of each task."""
    least_success: float = 0
    least_reward: float = 0
    records: bool = False
    """Whether its data is recorded first, by the command in its recipe's comment."""


def varied(*flags: str, **options: Any) -> Trial:
    return Trial((f"--config_path={PUSHT}", *flags), episodes=500, **options)


TRIALS = {
    "one_rank": Trial(SHORT, episodes=100, least_success=30, least_reward=0.85),
    "two_ranks": Trial((*SHORT, "--nproc=2"), episodes=100, least_success=30, least_reward=0.85),
    "diffusion_recipe": varied(least_success=65, least_reward=0.85),
    "recipe": Trial(("--config_path=examples/pusht_flow.yaml",), 500, least_success=65, least_reward=0.85),
    "mt10": Trial(("--config_path=examples/metaworld_mt10.yaml",), 50, least_success=90, records=True),
    "mt10_pictures": Trial(("--config_path=examples/metaworld_mt10_pictures.yaml",), 10, 50, records=True),
}
ABLATIONS = {
    "absolute": varied("--policy.use_relative_actions=false"),
    "adamw": varied("--optimizer.type=adamw", "--optimizer.include_convolutions=null", ADAM_RATE),
    "batch_64": varied("--global_batch_size=64", "--steps=12000", "--optimizer.lr=0.0025"),
    "mse": varied("--policy.loss_type=mse"),
    "clean_state": varied("--dataset.state_noise=0"),
    "plain_noise": varied("--policy.training_noise_scale=1"),
}


def paceline(*arguments: str) -> None:
    if code := subprocess.run([sys.executable, "-m", "paceline", *arguments], cwd=ROOT).returncode:
        sys.exit(code)


def recording_flags(recipe: Path) -> list[str]:
    lines = [line.removeprefix("#") for line in recipe.read_text().splitlines() if line.startswith("#")]
    commands = "\n".join(lines).replace("\\\n", " ").splitlines()
    return next(shlex.split(line)[2:] for line in commands if line.split()[:2] == ["paceline", "record"])


def meets_its_bar(name: str, trial: Trial, root: Path) -> bool:
    folder = root / name
    data = root / f"{name}_data" if trial.records else DATA / "pusht_keypoints"
    if trial.records and not data.exists():
        recipe = ROOT / trial.flags[0].partition("=")[2]
        paceline("record", *recording_flags(recipe), f"--dataset.root={data}")
    paceline("train", *trial.flags, "--env_eval_freq=0", f"--dataset.root={data}", f"--output_dir={folder}")
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    score = evaluate(folder, root / f"{name}_score", trial.episodes)
    met = score["pc_success"] >= trial.least_success and score["avg_max_reward"] >= trial.least_reward
    bar = f"({'meets' if met else 'MISSES'} {trial.least_success:g}% and {trial.least_reward})"
    print(summary(name, last["step"], last["elapsed_s"], score), bar * bool(trial.least_success), flush=True)
    return met


def evaluate(policy: Path, folder: Path, episodes: int, *flags: str) -> dict[str, float]:
    chosen = [f"--seed={FIRST_SEED}", f"--eval.n_episodes={episodes}", "--eval.n_videos=0", *flags]
    paceline("eval", "--trust_remote_code=true", *chosen, f"--policy.path={policy}", f"--output_dir={folder}")
    return json.loads((folder / "eval_info.json").read_text())["overall"]


def summary(name: str, steps: int, seconds: float, score: dict[str, float]) -> str:
    return f"{name}: {steps} steps in {seconds / 60:.1f} min; " + (
        "{pc_success:.1f}% success ({pc_success_low:.1f} to {pc_success_high:.1f}) and a mean best reward of "
        "{avg_max_reward:.3f} on {n_episodes} episodes".format_map(score)
    )


def train_lerobot(recipe: dict, root: Path) -> None:
    """Paceline scores its checkpoint, so that the episodes and the sampler's noise are those of the other runs."""
    folder, steps = root / "lerobot", recipe["steps"]
    flags = harness.for_lerobot(in_lerobot(recipe).arguments(steps, folder))
    flags += [ADAM_RATE, f"--scheduler.num_warmup_steps={recipe['policy']['scheduler_warmup_steps']}"]
    flags += ["--num_workers=0", "--save_checkpoint=true"]
    shutil.rmtree(folder, ignore_errors=True)  # LeRobot refuses a folder that exists
    seconds = harness.run("lerobot", "-m", "lerobot.scripts.lerobot_train", *flags).seconds
    averaged = folder / "checkpoints" / "last" / "pretrained_model_ema"
    score = evaluate(averaged, root / "lerobot_score", 500, "--env.type=pusht")
    print(summary("lerobot", steps, seconds, score), flush=True)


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
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help="by default, those with a bar")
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
    trials, root, met = TRIALS | ABLATIONS, arguments.output_dir.resolve(), []
    if unknown := set(arguments.trials) - {*trials, "lerobot"}:
        parser.error(f"no trial is named {min(unknown)}")
    for name in arguments.trials:
        if name == "lerobot":
            train_lerobot(recipe, root)
        else:
            met.append(meets_its_bar(name, trials[name], root))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
