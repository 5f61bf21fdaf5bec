"""Record, train on two ranks, score and report."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from paceline.checkpoint.folder import remove
from paceline.checkpoint.run_folder import rollouts_folder
from paceline.config.dataset import DatasetConfig
from paceline.config.evaluation import EnvConfig, EvalConfig
from paceline.config.fields.properties import flag
from paceline.config.fields.section import Section
from paceline.config.optimizer import OptimizerConfig, SchedulerConfig
from paceline.config.train import TrainConfig, ValidationConfig
from paceline.errors import UserError
from paceline.policies.act.config import ACTConfig
from paceline.tracking.console import console

logger = logging.getLogger(__name__)

DEMONSTRATIONS = 1000
ROLLOUTS = 50
_MARKER = ".paceline-demo"
_DATASET, _CACHE, _RUN, _REPORT = _PRODUCTS = "dataset", "cache", "run", "report.html"


@dataclass
class DemoConfig(Section, prefix=""):
    output_dir: str = "outputs/demo"
    """Where the dataset, the run and the report go. They replace an earlier demo's."""
    seed: int = flag(1000, min=0)
    """Decides the demonstrations and the training."""
    steps: int = flag(120, min=1)
    """Optimizer updates."""


def run_demo(config: DemoConfig) -> float:
    """Return the trained policy's success, in percent."""
    folder = _claim(Path(config.output_dir).expanduser())
    try:
        lock = FileLock(folder / f"{_MARKER}.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another demo is running in {folder}. Choose another --output_dir.") from None
    with lock:
        for product in filter(os.path.lexists, (folder / name for name in _PRODUCTS)):
            remove(product)
        return _run(config, folder)


def training_config(config: DemoConfig, folder: Path) -> TrainConfig:
    policy = ACTConfig(
        chunk_size=6,
        n_action_steps=4,
        dim_model=64,
        n_heads=4,
        dim_feedforward=128,
        n_encoder_layers=1,
        use_vae=False,
        pre_norm=True,
        dropout=0.0,
        pretrained_backbone_weights=None,
        optimizer_lr=1e-3,
        optimizer_lr_backbone=3e-4,
        device="cpu",
    )
    return TrainConfig(
        policy=policy,
        dataset=DatasetConfig(
            root=str(folder / _DATASET),
            cache_dir=str(folder / _CACHE),
            eval_split=0.02,
            use_imagenet_stats=False,
        ),
        output_dir=str(folder / _RUN),
        job_name="demo",
        seed=config.seed,
        steps=config.steps,
        nproc=2,
        batch_size=16,
        # These stages hold 94% of the backbone's weights, and a 32-pixel image leaves them little to do.
        optimizer=OptimizerConfig(freeze=["backbone.stages.2.*", "backbone.stages.3.*"]),
        scheduler=SchedulerConfig(type="diffuser", name="cosine", num_warmup_steps=config.steps // 20),
        num_workers=0,
        log_freq=max(1, config.steps // 20),
        env=EnvConfig("demo"),
        eval=EvalConfig(n_episodes=ROLLOUTS),
        env_eval_freq=max(1, config.steps // 4),
        eval_steps=max(1, config.steps // 4),
        validation=ValidationConfig(at_start=True),
    )


def _run(config: DemoConfig, folder: Path) -> float:
    from paceline.demo.record import record_demonstrations
    from paceline.tracking.report.page import write_report
    from paceline.training.run import train

    # `paceline eval` with this seed scores the seeds from it on, so the demonstrations take those that follow.
    first = config.seed + ROLLOUTS
    with console(rank=0):
        logger.info("Recording %d scripted demonstrations to %s", DEMONSTRATIONS, folder / _DATASET)
        record_demonstrations(folder / _DATASET, EnvConfig("demo"), range(first, first + DEMONSTRATIONS))
    train(training_config(config, folder))
    untrained, trained = (_success(folder / _RUN, step) for step in (0, config.steps))
    with console(rank=0):
        write_report([folder / _RUN], folder / _REPORT)
        logger.info("Report: %s", folder / _REPORT)
        logger.info("On %d scenes that no demonstration had, untrained: %.0f%%", ROLLOUTS, untrained)
    return trained


def _success(run_dir: Path, step: int) -> float:
    info = json.loads((rollouts_folder(run_dir, step) / "eval_info.json").read_bytes())
    return info["overall"]["pc_success"]


def _claim(folder: Path) -> Path:
    """Take a folder that is new, empty or an earlier demo's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _MARKER).exists():
            raise UserError(f"{folder} holds files that no demo wrote. Choose another --output_dir.")
        (folder / _MARKER).write_text(f"Each `paceline demo` here replaces: {', '.join(_PRODUCTS)}\n")
    except OSError as error:
        raise UserError(f"Can't write to {folder}: {error.strerror}. Choose another --output_dir.") from error
    return folder
