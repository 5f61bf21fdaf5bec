"""`paceline eval` against `lerobot-eval`: seconds for an episode, on one checkpoint, in fp32.

    python -m benchmarks.evaluation [pusht] [aloha] [metaworld] [libero] [--videos=off|default] [--rounds=3]
    python -m benchmarks.evaluation metaworld libero [--policy=small|act] [--chunk=10]

The weights are random, so every episode runs to its limit on both sides. LeRobot plays all episodes at once,
in synchronous or asynchronous simulators, whichever a trial finds faster. The suites are measured without videos, and
an episode's time leaves out, on both sides, building the scene, which is done once for a task's many episodes.
LIBERO needs `make benchmark-evaluation`, which installs it.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Figures, alternate, median, median_ratio, print_hardware, report, run


@dataclass(frozen=True)
class Case:
    title: str
    policy: str
    fields: dict[str, Any]
    cameras: tuple[str, ...]
    image: tuple[int, int, int]
    joints: int
    episodes: int
    steps: int
    suite_flags: str = ""
    state: int | None = None
    """Its size, if that isn't the action's."""


SMALL_DIFFUSION = {
    "horizon": 16,
    "n_action_steps": 8,
    "down_dims": (64, 128, 256),
    "noise_scheduler_type": "DDIM",
    "num_inference_steps": 10,
}
SUITE_POLICIES = {
    "small": ("small Diffusion", "diffusion", SMALL_DIFFUSION | {"n_obs_steps": 1, "resize_shape": (96, 96)}),
    "act": ("full ACT", "act", {}),
}
"""On a CPU, full ACT takes longer over a frame than the simulator does to draw it. The small one doesn't."""
CASES = {
    "pusht": Case(
        "Push-T from pixels, small Diffusion",
        "diffusion",
        SMALL_DIFFUSION,
        ("observation.image",),
        (3, 96, 96),
        2,
        8,
        300,
    ),
    "aloha": Case("ALOHA, full ACT", "act", {}, ("observation.images.top",), (3, 480, 640), 14, 1, 400),
    "metaworld": Case(
        "Meta-World's push",
        "act",
        {},
        ("observation.image",),
        (3, 480, 480),
        4,
        1,
        150,
        "--env.task=push-v3",
    ),
    "libero": Case(
        "LIBERO-Object's first task",
        "act",
        {},
        ("observation.images.image", "observation.images.image2"),
        (3, 256, 256),
        7,
        1,
        280,
        # LeRobot's soft reset is its faster one.
        "--env.task=libero_object --env.task_ids=[0] --env.observation_height=256 --env.observation_width=256 "
        "--env.hard_reset=false",
        state=8,
    ),
}


def with_policy(suite: Case, policy: str, chunk: int) -> Case:
    title, kind, fields = SUITE_POLICIES[policy]
    length = {"chunk_size": chunk} if kind == "act" else {"horizon": 8 * math.ceil(chunk / 8)}
    return replace(
        suite,
        title=f"{suite.title}, {title} with chunks of {chunk}",
        policy=kind,
        fields=fields | length | {"n_action_steps": chunk},
    )


def write_checkpoint(case: Case, folder: str | Path) -> None:
    import numpy as np
    import torch

    from paceline.compat.pretrained import save_pretrained
    from paceline.config.registry import config_class
    from paceline.features import ACTION, STATE, Feature, FeatureType
    from paceline.policies.features import bind_features

    features = {
        STATE: Feature(FeatureType.STATE, (case.state or case.joints,)),
        **dict.fromkeys(case.cameras, Feature(FeatureType.VISUAL, case.image)),
        ACTION: Feature(FeatureType.ACTION, (case.joints,)),
    }
    spread = {"min": 0.0, "max": 512.0, "mean": 0.0, "std": 0.1}
    stats = {
        key: {stat: np.full(features[key].shape, value) for stat, value in spread.items()}
        for key in (STATE, ACTION)
    }
    stats |= {
        key: {"mean": np.full((3, 1, 1), 0.45), "std": np.full((3, 1, 1), 0.225)} for key in case.cameras
    }
    config = bind_features(config_class(case.policy)(**case.fields), features)
    torch.manual_seed(0)
    save_pretrained(Path(folder), config, config.build().state_dict(), stats)


def lerobot_without_videos() -> None:
    """lerobot-eval has no flag for this."""
    from lerobot.scripts import lerobot_eval

    evaluate = lerobot_eval.eval_policy_all
    lerobot_eval.eval_policy_all = lambda **kwargs: evaluate(**kwargs | {"max_episodes_rendered": 0})
    if "--env.type=libero" in sys.argv:
        from tests.libero.lerobot_side import prepare_lerobot

        prepare_lerobot(sys.argv[-1].removeprefix("--output_dir="))
        from lerobot.sim.integrations.libero import LiberoEnv

        time_building(LiberoEnv)
    if "--env.type=metaworld" in sys.argv:
        from lerobot.sim.integrations.metaworld import MetaworldEnv

        time_building(MetaworldEnv)
    lerobot_eval.main()


def time_building(suite: Any) -> None:
    """LeRobot builds its scene inside the first episode, and Paceline before it."""
    build = suite._ensure_env

    def timed(env: Any) -> None:
        if env._env is None:
            started = time.monotonic()
            build(env)
            if hasattr(env._env, "render"):
                env._env.render()  # Meta-World opens OpenGL only now
            report(building_s=time.monotonic() - started)

    suite._ensure_env = timed


def measure(side: str, videos: bool, flags: list[str]) -> Figures:
    if side == "paceline":
        command = ["-m", "paceline", "eval", *([] if videos else ["--eval.n_videos=0"])]
    elif videos:
        command = ["-m", "lerobot.scripts.lerobot_eval"]
    else:
        command = ["-c", "from benchmarks.evaluation import lerobot_without_videos as main; main()"]
    env = {"MUJOCO_GL": "egl"}
    if "--env.type=libero" in flags:  # it is installed for LeRobot's Python, where Paceline is too
        side, paths = "lerobot", (str(ROOT / ".venv-libero"), os.environ.get("PYTHONPATH"))
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as folder:
        finished = run(side, *command, *flags, f"--output_dir={folder}", env=env)
        overall = json.loads(Path(folder, "eval_info.json").read_text())["overall"]
    episode_s = overall["eval_ep_s"] - finished.figures.get("building_s", 0) / overall["n_episodes"]
    return {"episode_s": episode_s, "videos": len(overall["video_paths"]), **finished.figures}


def compare(name: str, case: Case, checkpoint: str, videos: bool, rounds: int, steps: int | None) -> None:
    steps = steps or case.steps
    print(f"\n{case.title}: {case.episodes} × {steps} steps, videos {'on' if videos else 'off'}", flush=True)
    flags = [f"--policy.path={checkpoint}", "--policy.device=cpu", f"--env.type={name}"]
    flags += [f"--eval.n_episodes={case.episodes}", *case.suite_flags.split()]
    flags += [f"--eval.max_episode_steps={steps}" if case.suite_flags else f"--env.episode_length={steps}"]
    at_its_best = [*flags, f"--eval.batch_size={case.episodes}"]
    if case.episodes > 1:  # a single simulator is always synchronous
        choices = [f"--eval.use_async_envs={value}" for value in ("true", "false")]
        trial = {each: measure("lerobot", videos, [*at_its_best, each])["episode_s"] for each in choices}
        print("  LeRobot's seconds for an episode:", {each: round(trial[each], 2) for each in trial})
        at_its_best.append(min(trial, key=trial.__getitem__))
    sides = {
        "paceline": partial(measure, "paceline", videos, flags),
        "lerobot": partial(measure, "lerobot", videos, at_its_best),
    }
    ours, theirs = alternate(sides, rounds).values()
    for key, label in (("episode_s", "an episode"), ("seconds", "the whole command")):
        ratio = median_ratio(theirs, ours, key)
        print(f"{label}: {median(ours, key):.2f} s against {median(theirs, key):.2f} s, {ratio:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--videos", choices=["off", "default"], help="by default, each in turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="shorter episodes")
    parser.add_argument("--chunk", type=int, default=10, help="actions for each prediction in the suites")
    parser.add_argument("--policy", choices=SUITE_POLICIES, help="for the suites; by default, each in turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case is named {min(unknown)}")
    print_hardware()
    for name in arguments.cases:
        cases, modes = [CASES[name]], [arguments.videos] if arguments.videos else ["off", "default"]
        if CASES[name].suite_flags:
            policies = [arguments.policy] if arguments.policy else SUITE_POLICIES
            cases, modes = [with_policy(CASES[name], each, arguments.chunk) for each in policies], ["off"]
        for case in cases:
            with tempfile.TemporaryDirectory() as checkpoint:
                write_checkpoint(case, checkpoint)
                for videos in modes:
                    compare(name, case, checkpoint, videos == "default", arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
