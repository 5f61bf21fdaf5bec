"""The `paceline` command: picks the subcommand, and turns errors into a message and an exit code."""

import difflib
import importlib
import sys
import time

from paceline.cli.output import FlagError, is_first_rank, show_help
from paceline.launch.processes import errors_as_exits

COMMANDS = {
    "train": "Train a policy, on one process or many. Takes lerobot-train's flags.",
    "tune": "Find the fastest way to run a training here. Takes train's flags.",
    "eval": "Score or compare policies. Takes lerobot-eval's flags.",
    "record": "Record a simulator's scripted expert as a dataset.",
    "check": "Find a dataset's faults and its bad demonstrations.",
    "cache": "List or clear what Paceline keeps on disk between runs.",
    "report": "Compare runs on one HTML page.",
    "serve": "Answer robots with a policy, in openpi's or LeRobot's protocol.",
    "export": "Write a policy as one ONNX file, from raw observations to actions.",
    "slurm": "Write or submit a batch script that trains and requeues itself.",
    "demo": "Record demonstrations, train and evaluate, with no download.",
}

# A launcher kills every rank as soon as one has failed, which could silence the one that is explaining why.
GRACE_S = 2.0


def main(argv: list[str] | None = None) -> None:
    with errors_as_exits():
        try:
            _dispatch(sys.argv[1:] if argv is None else argv)
        except FlagError as error:
            if is_first_rank():
                raise
            time.sleep(GRACE_S)
            sys.exit(error.exit_code)


def _dispatch(argv: list[str]) -> None:
    # torch.distributed.launch puts this first; the same number is in LOCAL_RANK.
    argv = [word for word in argv if not word.startswith(("--local-rank=", "--local_rank="))]
    command, *rest = argv or ["--help"]
    if command in ("-h", "--help", "help"):
        show_help(_overview())
    elif command in ("-V", "--version"):
        from importlib.metadata import version

        print(f"paceline {version('paceline')}")
    elif command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = (
            f"Did you mean `paceline {close[0]}`?" if close else f"Start with one of: {', '.join(COMMANDS)}."
        )
        raise FlagError(f"{command} is not a command. {hint}")
    elif command in ("train", "eval") and {"-h", "--help"} & {word.partition("=")[0] for word in rest}:
        from paceline.cli.help import command_help  # here, because the command's own module may load torch

        show_help(command_help(command, rest))
    else:
        importlib.import_module(f"paceline.cli.{command}").run(rest)


def _overview() -> str:
    commands = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    return (
        f"Usage: paceline COMMAND [--flag=value …]\n\n{commands}\n\n"
        "`paceline COMMAND --help` lists its flags. `--version` names the release."
    )
