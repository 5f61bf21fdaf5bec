"""Milliseconds from a raw observation to one chunk of actions, in fp32 on the CPU: exported, and in both libraries.

    python -m benchmarks.inference [--cases act diffusion small_diffusion] [--rounds=3] [--compiled]

All three include normalization. LeRobot runs under inference_mode, and with --compiled its model is compiled too.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import evaluation, harness

_PUSHT = evaluation.CASES["pusht"]
CASES = {
    "act": replace(evaluation.CASES["aloha"], title="Full ACT, one 480×640 camera"),
    "diffusion": replace(
        _PUSHT,
        title="Full Diffusion, one 96×96 camera, 10 DDIM steps",
        fields={"noise_scheduler_type": "DDIM", "num_inference_steps": 10},
    ),
    "small_diffusion": replace(
        _PUSHT,
        title="Small Diffusion, one 96×96 camera, 100 DDPM steps",
        fields=_PUSHT.fields | {"noise_scheduler_type": "DDPM", "num_inference_steps": 100},
    ),
}
SECONDS = 2.0
Act = Callable[[dict[str, np.ndarray]], object]


def exported(folder: Path) -> tuple[Callable[[], None], Act]:
    agent = runpy.run_path(str(harness.ROOT / "examples/onnx_agent.py"))["OnnxAgent"](folder / "policy.onnx")
    return agent.reset, agent.act


def paceline(folder: Path) -> tuple[Callable[[], None], Act]:
    from paceline import load_policy

    agent = load_policy(folder / "checkpoint", device="cpu")
    return agent.reset, agent.act


def lerobot(folder: Path, compiled: bool = False) -> tuple[Callable[[], None], Act]:
    import torch
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors
    from lerobot.policies.utils import prepare_observation_for_inference

    path = str(folder / "checkpoint")
    config = PreTrainedConfig.from_pretrained(path)
    policy = get_policy_class(config.type).from_pretrained(path).eval()
    before, after = make_pre_post_processors(config, path)
    if compiled:
        (policy.model if config.type == "act" else policy.diffusion.unet).compile()

    @torch.inference_mode()
    def act(observation: dict[str, np.ndarray]) -> object:
        return after(
            policy.select_action(before(prepare_observation_for_inference(observation, torch.device("cpu"))))
        )

    return policy.reset, act


SIDES = {
    "lerobot": lerobot,
    "lerobot compiled": partial(lerobot, compiled=True),
    "paceline": paceline,
    "exported": exported,
}


def time_chunks(side: str, name: str, folder: str) -> None:
    """Runs in the side's own process."""
    case, random = CASES[name], np.random.default_rng(0)
    observation = {
        "observation.state": random.random(case.joints, np.float32),
        case.cameras[0]: random.integers(256, size=(*case.image[1:], 3), dtype=np.uint8),
    }
    reset, act = SIDES[side](Path(folder))
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds[1:]) < SECONDS:
        reset()
        start = time.perf_counter()
        act(dict(observation))
        seconds.append(time.perf_counter() - start)
    harness.report(chunk_ms=1000 * statistics.median(seconds[1:]))


def measure(side: str, name: str, folder: str) -> harness.Figures:
    script = "import sys; from benchmarks.inference import time_chunks; time_chunks(*sys.argv[1:])"
    return harness.run(
        "lerobot" if "lerobot" in side else "paceline", "-c", script, side, name, folder
    ).figures


def compare(name: str, rounds: int, sides: list[str]) -> str:
    print(CASES[name].title, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        evaluation.write_checkpoint(CASES[name], Path(folder, "checkpoint"))
        command = ("-m", "paceline", "export", f"{folder}/checkpoint", f"--output={folder}/policy.onnx")
        export = harness.run("paceline", *command)
        print(export.output, end="")
        results = harness.alternate({side: partial(measure, side, name, folder) for side in sides}, rounds)
    times = {side: harness.median(figures, "chunk_ms") for side, figures in results.items()}
    best = min((side for side in sides if "lerobot" in side), key=times.__getitem__)
    ratios = {side: harness.median_ratio(results[best], results[side], "chunk_ms") for side in sides}
    shown = "; ".join(f"{side} {times[side]:.0f} ms, {ratios[side]:.2f}×" for side in sides)
    return f"{CASES[name].title}: {shown}; the export took {export.seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    harness.print_hardware()
    sides = [side for side in SIDES if options.compiled or "compiled" not in side]
    print("", *[compare(name, options.rounds, sides) for name in options.cases], sep="\n")


if __name__ == "__main__":
    main()
