"""`paceline serve`: answers robots and benchmark clients with a checkpoint's policy."""

from dataclasses import dataclass

from paceline.cli.checkpoint import CheckpointFlags, parse_with_checkpoint
from paceline.deploy.serve.config import ServeConfig


@dataclass
class ServeFlags(CheckpointFlags, ServeConfig, prefix=""):
    """Usage: paceline serve CHECKPOINT [--port=8000] [--flag=value …]

    CHECKPOINT is a checkpoint, a run folder or a Hub id. --policy.* flags
    replace its settings, as in --policy.device=cuda --policy.n_action_steps=10."""


def run(argv: list[str]) -> None:
    config, checkpoint = parse_with_checkpoint(ServeFlags, "serve", argv)
    from paceline.deploy.serve.server import check, serve_with

    access = check(config)
    serve_with(checkpoint.load(), config, access)
