"""`paceline train`"""

from paceline.cli.flags import parse_train
from paceline.launch.processes import calm_garbage_collector
from paceline.training.run import train


def run(argv: list[str]) -> None:
    calm_garbage_collector()
    train(parse_train(argv))
