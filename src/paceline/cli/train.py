"""`paceline train`"""

from paceline.cli.flags import parse_train
from paceline.engine.interpreter import calm_garbage_collector
from paceline.engine.run import train


def run(argv: list[str]) -> None:
    calm_garbage_collector()
    train(parse_train(argv))
