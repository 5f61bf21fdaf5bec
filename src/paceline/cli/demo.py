"""`paceline demo`: from nothing to a working policy, with no download."""

from paceline.cli.flags import parse
from paceline.demo.run import DemoConfig, run_demo


def run(argv: list[str]) -> None:
    print(f"success: {run_demo(parse(DemoConfig, argv)):.0f}%")
