"""`paceline train`"""

from paceline.cli.flags import parse_train
from paceline.engine.run import train


def run(argv: list[str]) -> None:
    train(parse_train(argv))
