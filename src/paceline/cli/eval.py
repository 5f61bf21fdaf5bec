"""`paceline eval`: score checkpoints in a simulator, or on held-out episodes."""

from paceline.cli.flags import parse_eval


def run(argv: list[str]) -> None:
    config = parse_eval(argv)
    from paceline.eval.run import evaluate  # after the flags, whose mistakes needn't wait for torch

    evaluate(config)
