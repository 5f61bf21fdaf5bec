"""What a run shows: rank 0's messages on the screen, every rank's in a file, and a progress bar."""

import contextlib
import logging
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path

from paceline.metrics import STANDING_STILL

_LOGGERS = ("paceline", "py.warnings")
_SCORES = ("val/loss", "val/action_error", "eval/pc_success", "eval/avg_max_reward")


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        # The streams are looked up each time, since the progress bar swaps them. A closed pipe or a lost
        # terminal is no reason to lose the run.
        with contextlib.suppress(OSError):
            text = f"{'Warning: ' if warning else ''}{record.getMessage().rstrip()}"
            stream = sys.stderr if warning else sys.stdout
            print(_wrapped(text) if stream.isatty() else text, file=stream, flush=True)


def _wrapped(text: str) -> str:
    """Broken between words, with a table's rows in their column. Commands and paths stay whole, to be copied."""
    wrapper = textwrap.TextWrapper(_columns(), break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in text.splitlines():
        heading = re.match(r"[\w-]+ {2,}", line)
        wrapper.subsequent_indent = " " * (heading.end() if heading else 2)
        is_command = line.startswith(" ")
        broken = wrapper.wrap(line)
        lines += [line] if is_command or any(len(each) > wrapper.width for each in broken) else broken or [""]
    return "\n".join(lines)


def _columns() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


class LogFile(logging.Handler):
    """Holds its lines back until the run has a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []

    def open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        # On a full disk the lines wait; the next checkpoint or metric reports the cause.
        if self._path is not None:
            with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.writelines(self._lines)
                self._lines.clear()


@contextlib.contextmanager
def console(rank: int) -> Iterator[LogFile]:
    """Route Paceline's messages and Python's warnings for as long as a command runs."""
    log_file = LogFile()
    handlers: list[logging.Handler] = [log_file, _Screen(logging.INFO)] if rank == 0 else [log_file]
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    before = [(logger.handlers, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = list(handlers), False
        logger.setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    try:
        yield log_file
    finally:
        logging.captureWarnings(False)
        for logger, (old_handlers, level, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = old_handlers, propagate
            logger.setLevel(level)


@contextlib.contextmanager
def progress_bar(done: int, total: int, show: bool, unit: str = "step") -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. Only a terminal gets a bar."""
    if not (show and sys.stdout.isatty()):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(unit),
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=30),  # on a full line, the echo of Ctrl-C would leave the bar behind
        progress.TimeElapsedColumn(),
        progress.TextColumn("ETA"),
        progress.TimeRemainingColumn(),
    )
    screen = Console(soft_wrap=True)  # or it would break paths that are printed above the bar
    with progress.Progress(
        *columns, console=screen, refresh_per_second=2, speed_estimate_period=300, transient=True
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


def step_line(metrics: Mapping[str, float], total_steps: int) -> str:
    """One logged step, for people, with its scores on a line of their own."""
    step = f"step {int(metrics['step'])}/{total_steps}"
    scores = {name: f"{name} {metrics[name]:.4g}" for name in _SCORES if name in metrics}
    if STANDING_STILL in metrics and "val/action_error" in scores:
        scores["val/action_error"] += f" (standing still {metrics[STANDING_STILL]:.4g})"
    lines = [_training_line(step, metrics, total_steps)] if "loss" in metrics else []
    return "\n".join(lines + (["  ".join([step, *scores.values()])] if scores or not lines else []))


def _training_line(step: str, metrics: Mapping[str, float], total_steps: int) -> str:
    remaining = timedelta(seconds=round((total_steps - metrics["step"]) * metrics["step_s"]))
    data_wait = metrics["time/data_s_max"] / metrics["step_s"]
    parts = {
        "step": step,
        "loss": f"loss {metrics['loss']:.4g}",
        "grad": f"grad {metrics['grad_norm']:.3g}",
        "lr": f"lr {metrics['lr']:.2e}",
        "samples": f"samples {metrics['samples']:,}",
        "epochs": f"epochs {metrics['epochs']:.2f}",
        "speed": f"{metrics['samples_per_s']:,.1f} samples/s",
        "wait": f"data wait {data_wait:.0%}",
        **({"mfu": f"MFU {metrics['mfu']:.0%}"} if "mfu" in metrics else {}),
        "eta": f"ETA {remaining}",
    }
    # A narrow terminal gets fewer parts, the ETA among the first to go since the bar has it.
    idle = ["wait"] if data_wait < 0.05 else []
    for name in ("samples", "eta", *idle, "epochs", "mfu", "lr"):
        if len("  ".join(parts.values())) > _columns():
            parts.pop(name, None)
    return "  ".join(parts.values())
